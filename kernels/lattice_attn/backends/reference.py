"""The equations as printed, with the n x n x d tensor R: what the other backends must match."""

import torch
from torch import Tensor

from lattice_attn.backends import dropout
from lattice_attn.backends.contract import Call
from lattice_attn.layout import Layout
from lattice_attn.masks import Mask, Spans


def absmin(query_head: Tensor, query_tail: Tensor, key_head: Tensor, key_tail: Tensor) -> Tensor:
    """Of the four distances between two spans, the first of least magnitude."""
    best = query_head - key_head
    for other in (query_head - key_tail, query_tail - key_head, query_tail - key_tail):
        best = torch.where(other.abs() < best.abs(), other, best)
    return best


def visible(spans: Tensor, mask: Mask) -> Tensor:
    """Whether token i sees token j: `[batch, n, 4]` to `[batch, n, n]`."""
    return mask.sees(Spans(*spans[:, :, None].unbind(3)), Spans(*spans[:, None].unbind(3)))


def weights(call: Call, layout: Layout, grid: Tensor) -> Tensor:
    """`[batch, heads, n, n]` among the tokens `grid[batch, n]`, where -1 is no token."""
    spans = layout.spans[grid].long()
    spans[..., 2].masked_fill_(grid < 0, -1)
    head, tail, absent = spans[..., 0], spans[..., 1], spans[..., 2] < 0
    q, k = (x[grid].masked_fill(absent[..., None, None], 0) for x in (call.q, call.k))

    def biased(bias: Tensor | None) -> Tensor:
        return q if bias is None else (q + bias).to(q.dtype)

    scores = torch.einsum("bihd,bjhd->bhij", biased(call.content_bias), k)
    seen = visible(spans, layout.mask)
    if (table := call.table) is not None:
        radius, limit = table.shape[-3] // 2, layout.mask.max_distance
        if layout.position == "absmin":
            distance = absmin(head[:, :, None], tail[:, :, None], head[:, None], tail[:, None])
            R = table[radius + distance.clamp(-limit, limit) * seen]
        else:
            width = torch.searchsorted(layout.widths, tail - head + 1)
            distance = head[:, :, None] - head[:, None]
            R = table[
                width[:, :, None], width[:, None], radius + distance.clamp(-limit, limit) * seen
            ]
        scores = scores + torch.einsum("bihd,bijhd->bhij", biased(call.position_bias), R)
    # Padding sees every place and is then zeroed, since a softmax over nothing is NaN.
    scores = (scores * call.scale).masked_fill(~(seen | absent[:, :, None])[:, None], -torch.inf)
    result = scores.softmax(-1).masked_fill(absent[:, None, :, None], 0)
    if call.noise is not None:
        query_noise, key_noise = call.noise[grid].permute(3, 0, 2, 1)
        keep = dropout.kept(query_noise, key_noise, call.dropout_p, result.dtype)
        result = result * keep * dropout.gain(call.dropout_p)
    return result


def mix(attention: Tensor, v: Tensor, layout: Layout, grid: Tensor) -> Tensor:
    """The values summed under `attention`, back in the layout's order: `[tokens, heads, dim]`."""
    padding = layout.padding[:, None, None]
    mixed = torch.einsum("bhij,bjhd->bihd", attention, v.masked_fill(padding, 0)[grid])
    out = v.new_zeros(v.shape).index_add(0, grid.flatten().clamp(min=0), mixed.flatten(0, 1))
    return out.masked_fill(padding, 0)


def sample_grid(layout: Layout) -> Tensor:
    """Each sample's tokens in a row, padded with -1."""
    if layout.shape is not None:
        return torch.arange(layout.tokens, device=layout.device).view(layout.shape)
    sample, order = layout.spans[:, 2].sort(stable=True)
    rows = order[sample >= 0].split(sample[sample >= 0].unique(return_counts=True)[1].tolist())
    return torch.nn.utils.rnn.pad_sequence(list(rows or [order[:0]]), True, -1)
