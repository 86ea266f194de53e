"""The position table: the sinusoid, projected once per distance and never per pair."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lattice_attn.checks import check_choice
from lattice_attn.layout import POSITIONS, Layout


def sinusoid(positions: Tensor, dim: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The Transformer's interleaved sines and cosines: `[...]` to `[..., dim]`."""
    exact = torch.promote_types(dtype, torch.float32)
    rates = 10000.0 ** (-torch.arange(0, dim, 2, dtype=exact, device=positions.device) / dim)
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :dim].to(dtype)


class RelativePositions(nn.Module):
    """All that lattice attention adds to an attention layer: `W_kR ReLU(W_r PE)`, u and v."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        position: str = "absmin",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("position", position, POSITIONS)
        self.position = position
        distances = 4 if position == "fourpos" else 1
        self.fuse = nn.Linear(distances * embed_dim, embed_dim, device=device, dtype=dtype)
        # A bias here would add the same to all scores of a query, so it could never learn.
        self.project = nn.Linear(embed_dim, embed_dim, bias=False, device=device, dtype=dtype)
        zeros = torch.zeros(num_heads, embed_dim // num_heads, device=device, dtype=dtype)
        self.content_bias, self.position_bias = nn.Parameter(zeros), nn.Parameter(zeros.clone())

    def forward(self, layout: Layout) -> Tensor:
        """The table that `lattice_attention` takes for `layout`."""
        if layout.position != self.position:
            raise ValueError(
                f"layout was built with position={layout.position!r} but this module has "
                f"position={self.position!r}"
            )
        if self.position == "absmin":
            table = self.project(self.fuse(self._encoded(layout.radius)).relu())
        else:
            table = self._fourpos(layout.radius, layout.widths)
        return table.unflatten(-1, self.content_bias.shape)

    def _encoded(self, radius: int) -> Tensor:
        weight = self.fuse.weight
        distances = torch.arange(-radius, radius + 1, device=weight.device)
        return sinusoid(distances, weight.shape[0], weight.dtype)

    def _fourpos(self, radius: int, widths: Tensor) -> Tensor:
        # W cat(a, b, c, d) is a sum of four products, each of which depends on one distance.
        # No width exceeds radius + 1, so those distances lie within twice the radius.
        encoded = self._encoded(2 * radius)
        head_head, head_tail, tail_head, tail_tail = (
            F.linear(encoded, weight) for weight in self.fuse.weight.chunk(4, 1)
        )
        rows = torch.arange(radius, 3 * radius + 1, device=widths.device)
        extents = (widths - 1)[:, None]
        by_key = head_head[rows] + self.fuse.bias + head_tail[rows - extents]  # [widths, rows, dim]
        return torch.stack(
            [
                self.project(
                    (by_key + tail_head[rows + own] + tail_tail[rows + own - extents]).relu()
                )
                for own in extents.unbind()
            ]
        )
