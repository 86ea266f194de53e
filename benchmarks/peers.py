"""Other ways to compute lattice attention with links, u and v, tuned as a skilled user would.

A builder does once, untimed, all that depends only on the spans. It returns a function of
(q, k, v, table, content_bias, position_bias).
"""

from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lattice_attn import lattice_attention
from lattice_attn.backends.blocked.cpu import has_bf16
from lattice_attn.backends.reference import absmin

BUCKET_EDGES = {"cuda": [32, 64, 128, 256, 1024], "cpu": [16, 32, 48, 64, 96, 128, 256, 1024]}
# FlexAttention's default tiles run out of shared memory on this score_mod.
FLEX_TILES = {
    "BLOCK_M": 64,
    "BLOCK_N": 64,
    "BLOCK_M1": 32,
    "BLOCK_N1": 64,
    "BLOCK_M2": 64,
    "BLOCK_N2": 32,
    "num_stages": 1,
    "num_warps": 4,
}


def ours(spans, layout, dropout_p, backend="auto"):
    def attend(q, k, v, table, *biases):
        return lattice_attention(q, k, v, table, layout, *biases, dropout_p, backend=backend)

    return attend


published = partial(ours, backend="reference")


def bucketed(spans, layout, dropout_p, compiled=False):
    """Turns padded in buckets by length, position scores gathered, links merged by log-sum-exp."""
    on_device = partial(torch.as_tensor, device=layout.device)
    head, tail = on_device(spans.head), on_device(spans.tail)
    measure, width = _distances(head, tail, layout)
    bounds = _segment_bounds(spans, layout.mask.name)
    lengths = np.diff(bounds)
    bucket_of = np.searchsorted(BUCKET_EDGES[layout.device.type], lengths)
    buckets = []
    for chosen in (bucket_of == bucket for bucket in np.unique(bucket_of)):
        slots = on_device(np.arange(-(-lengths[chosen].max() // 8) * 8))
        live = slots < on_device(lengths[chosen])[:, None]
        rows = on_device(bounds[:-1][chosen])[:, None] + slots * live
        distance = measure(rows[:, :, None], rows[:, None])
        reach = int(distance.abs().max())
        column = distance + reach + width[rows][:, None] * (2 * reach + 1)
        buckets.append((rows, live, column, reach, _by_width(width[rows].flatten(), layout)))
    padded, kept = (torch.cat([bucket[i].flatten() for bucket in buckets]) for i in (0, 1))
    kept = kept.nonzero()[:, 0]
    restore = kept[padded[kept].argsort()]

    i, j = map(on_device, _links(spans, bounds, layout.mask.name))
    linked, owner = i.unique(return_inverse=True)
    part = width[i] * len(layout.widths) + width[j]
    link_rows = part * (2 * layout.radius + 1) + layout.radius + measure(i, j)
    # Only a turn's first token, its role, needs its log-sum-exp, unless all tokens have links.
    lse_rows = slice(None if layout.mask.name == "interlace" else 1)
    lse_tokens = torch.cat([rows[:, lse_rows].flatten() for rows, *_ in buckets])
    lse_place = torch.zeros_like(head).scatter_(
        0, lse_tokens, on_device(np.arange(len(lse_tokens)))
    )
    block, merge = (_compiled(f) if compiled else f for f in (_block, _merge))

    def attend(q, k, v, table, *biases):
        sizes = [bucket[0].numel() for bucket in buckets]
        parts = zip(*(x.index_select(0, padded).split(sizes) for x in (q, k, v)), strict=True)
        outs, lses = [], []
        for qkv, (rows, live, column, reach, groups) in zip(parts, buckets, strict=True):
            window = table[..., layout.radius - reach : layout.radius + reach + 1, :, :]
            qkv = (x.unflatten(0, rows.shape) for x in qkv)
            out, lse = block(*qkv, window, groups, *biases, column, live, lse_rows, dropout_p)
            outs.append(out)
            lses.append(lse)
        out = torch.cat(outs).index_select(0, restore)
        if not len(linked):
            return out
        own = out.index_select(0, linked), torch.cat(lses).index_select(0, lse_place[linked])
        sources = (q, i), (k, j), (v, j), (table.flatten(0, -3), link_rows)
        operands = (x.index_select(0, at) for x, at in sources)
        return out.index_copy_(0, linked, merge(*operands, *biases, *own, owner, dropout_p))

    def at_best_precision(*inputs):
        dtype = inputs[0].dtype
        if inputs[0].is_cpu and not (dtype == torch.bfloat16 and has_bf16()):
            return attend(*(x.float() for x in inputs)).to(dtype)  # 16 bits would be emulated
        return attend(*inputs)

    return at_best_precision


def _distances(head, tail, layout):
    """A function of two tokens, and each token's FourPos width class."""
    if layout.position == "absmin":
        return lambda i, j: absmin(head[i], tail[i], head[j], tail[j]), head * 0
    return lambda i, j: head[i] - head[j], torch.searchsorted(layout.widths, tail - head + 1)


def _by_width(width, layout):
    """For FourPos: the queries sorted by width, the way back, and how many each width has."""
    if layout.position == "absmin":
        return None
    order = width.argsort(stable=True)
    return order, order.argsort(), width.bincount(minlength=len(layout.widths)).tolist()


def _by_distance(q, window, groups):
    """`[heads, queries, rows]`. Under FourPos the queries come out sorted by width."""
    if groups is None:
        return torch.einsum("nhd,phd->hnp", q, window)
    parts = zip(q.index_select(0, groups[0]).split(groups[2]), window.flatten(1, 2), strict=True)
    return torch.cat([_by_distance(some, rows, None) for some, rows in parts if len(some)], 1)


def _block(q, k, v, window, groups, content_bias, position_bias, column, live, lse_rows, dropout_p):
    scale = q.shape[-1] ** -0.5
    by_distance = _by_distance((q + position_bias).flatten(0, 1), window * scale, groups)
    column = column.flatten(0, 1) if groups is None else column.flatten(0, 1)[groups[0]]
    scores = by_distance.gather(2, column.expand(q.shape[2], -1, -1))
    scores = scores if groups is None else scores.index_select(1, groups[1])
    scores = scores.unflatten(1, q.shape[:2]).transpose(0, 1)
    scores = scores + ((q + content_bias) * scale).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    scores = scores + torch.where(live[:, None, None], 0.0, -torch.inf).to(q.dtype)
    out = F.dropout(scores.softmax(-1), dropout_p) @ v.transpose(1, 2)
    lse = scores[:, :, lse_rows].float().logsumexp(-1)
    return out.transpose(1, 2).flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)


def _merge(q, k, v, rows, content_bias, position_bias, out, lse, owner, dropout_p):
    scores = ((q + content_bias) * k + (q + position_bias) * rows).sum(-1).float() * q.shape[
        -1
    ] ** -0.5
    peak = lse.detach().scatter_reduce(0, owner[:, None].expand_as(scores), scores.detach(), "amax")
    own, p = (lse - peak).exp(), (scores - peak[owner]).exp()
    mixed = (out * own[..., None]).index_add(0, owner, v * F.dropout(p, dropout_p)[..., None])
    return (mixed / own.index_add(0, owner, p)[..., None]).to(out.dtype)


@cache
def _compiled(function):
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    return torch.compile(function, dynamic=False)


def flex(spans, layout, dropout_p):
    """FlexAttention under a block mask, with the position scores gathered in its score_mod."""
    head, tail, sample, turn, is_role = (torch.as_tensor(x, device=layout.device) for x in spans)
    radius, tokens = layout.radius, len(head)

    def sees(batch, h, i, j):
        back, same = turn[i] - turn[j], sample[i] == sample[j]
        if layout.mask.name == "hierarchical":
            return same & ((back == 0) | (is_role[i] & is_role[j] & (back.abs() == 1)))
        if layout.mask.name == "full":
            return same
        return same & (
            (back == 0) | (is_role[i if layout.mask.name == "adjacent" else j] & (back == 1))
        )

    build = _compiled(create_block_mask) if head.is_cuda else create_block_mask
    mask = build(sees, None, None, tokens, tokens, layout.device)

    measure, width = _distances(head, tail, layout)
    groups, centre = _by_width(width, layout), radius + width * (2 * radius + 1)

    def attend(q, k, v, table, content_bias, position_bias):
        by_distance = _by_distance(q + position_bias, table * q.shape[-1] ** -0.5, groups)

        def add_position(score, batch, h, i, j):
            distance = measure(i, j).clamp(-radius, radius)
            if groups is None:
                return score + by_distance[h, i, radius + distance]
            return score + by_distance[h, groups[1][i], centre[j] + distance]

        q, k, v = (x.transpose(0, 1)[None] for x in (q + content_bias, k, v))
        options = FLEX_TILES if q.is_cuda else None
        return _compiled(flex_attention)(q, k, v, add_position, mask, kernel_options=options)[
            0
        ].transpose(0, 1)

    return attend


def flash_without_positions(spans, layout, dropout_p):
    """Not our function: no position term and no links. It shows what those cost."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = _segment_bounds(spans, layout.mask.name)
    offsets, longest = (
        torch.as_tensor(bounds, device=layout.device).int(),
        int(np.diff(bounds).max()),
    )
    return lambda q, k, v, *_: varlen_attn(q, k, v, offsets, offsets, longest, longest)


def padded_layer(attention, x, column, hidden, table, form):
    """`attention`'s weights on `x[batch, n, width]`, in the form "gathered" or "nxnxd"."""
    projected = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
    q, k, v = projected.unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    positions, table = attention.positions, table * attention.head_dim**-0.5
    position_q = q + positions.position_bias.to(q.dtype)
    if form == "gathered":
        by_distance = torch.einsum("bihd,phd->bhip", position_q, table)
        bias = by_distance.gather(3, column[:, None].expand(-1, attention.num_heads, -1, -1))
    else:
        R = F.embedding(column, table.flatten(1)).unflatten(3, table.shape[1:])
        bias = torch.einsum("bihd,bijhd->bhij", position_q, R)
    q, k, v = (t.transpose(1, 2) for t in (q + positions.content_bias.to(q.dtype), k, v))
    bias = bias.masked_fill(hidden[:, None], -torch.inf)
    out = F.scaled_dot_product_attention(q, k, v, bias, attention.dropout * attention.training)
    return attention.out_proj(out.transpose(1, 2).flatten(2))


def _segment_bounds(spans, mask):
    changes = (np.diff(spans.sample) != 0) | ((np.diff(spans.turn) != 0) & (mask != "full"))
    return np.flatnonzero(np.r_[True, changes, True])


def _links(spans, bounds, mask):
    """The queries and the keys of the visible pairs that cross turns."""
    pairs = []
    for before, role, after in zip(bounds, bounds[1:], bounds[2:], strict=False):
        if spans.sample[before] == spans.sample[role]:
            if mask == "hierarchical":
                pairs += [(before, role), (role, before)]
            elif mask == "adjacent":
                pairs += [(role, key) for key in range(before, role)]
            else:
                pairs += [(query, before) for query in range(role, after)]
    return np.array(pairs, np.int64).reshape(-1, 2).T.copy()
