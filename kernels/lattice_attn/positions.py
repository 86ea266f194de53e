"""The position table: the sinusoid, projected once per distance and never per pair."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lattice_attn.checks import check_choice
from lattice_attn.initialising import Initialised
from lattice_attn.layout import POSITIONS, Layout

KEPT_RADIUS = 1024
MOST_TABLE_ELEMENTS = 1 << 30


def sinusoid(positions: Tensor, dim: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The Transformer's interleaved sines and cosines: `[...]` to `[..., dim]`."""
    exact = torch.promote_types(dtype, torch.float32)
    rates = 10000.0 ** (-torch.arange(0, dim, 2, dtype=exact, device=positions.device) / dim)
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :dim].to(dtype)


def sinusoid_rows(
    start: int, stop: int, dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`sinusoid(arange(start, stop))`. Working it out would be a tenth of a layer's launches."""
    is_recorded = torch.compiler.is_compiling() or (
        device.type == "cuda"
        and torch.cuda.is_current_stream_capturing()  # a graph keeps nothing alive
    )
    if is_recorded or max(-start, stop) > KEPT_RADIUS or type(torch.empty(0)) is not Tensor:
        return sinusoid(torch.arange(start, stop, device=device), dim, dtype)
    return _kept_rows(dim, dtype, device)[KEPT_RADIUS + start : KEPT_RADIUS + stop]


@lru_cache(8)
@torch.inference_mode(False)
def _kept_rows(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return sinusoid(torch.arange(-KEPT_RADIUS, KEPT_RADIUS, device="cpu"), dim, dtype).to(device)


class RelativePositions(Initialised):
    """All that lattice attention adds to an attention layer: `W_kR ReLU(W_r PE)`, u and v."""

    starts_at_zero = False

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

    def starting_values(self) -> dict[str, Tensor]:
        names = "content_bias", "position_bias", *["project.weight"] * self.starts_at_zero
        return {name: torch.zeros_like(self.get_parameter(name)) for name in names}

    def start_at_zero(self) -> "RelativePositions":
        """Add nothing to the scores for now. `W_r` stays random, so the term still learns."""
        self.starts_at_zero = True
        self.reset_parameters()
        return self

    def state_at_zero(self, like: Tensor) -> dict[str, Tensor]:
        """A state dict that adds nothing to the scores, even where this module holds no values."""
        heads, dim = self.content_bias.shape
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # so that all processes of a run agree
            fresh = RelativePositions(heads * dim, heads, self.position, "cpu").start_at_zero()
        return fresh.to(like).state_dict()

    def forward(self, layout: Layout) -> Tensor:
        """The table that `lattice_attention` takes for `layout`."""
        if layout.position != self.position:
            raise ValueError(
                f"layout was built with position={layout.position!r} but this module has "
                f"position={self.position!r}"
            )
        if not torch.compiler.is_compiling():
            self._check_size(layout.radius)
        if self.position == "absmin":
            table = self.project(self.fuse(self._encoded(layout.radius)).relu())
        else:
            table = self._fourpos(layout.radius, layout.widest, layout.widths)
        return table.unflatten(-1, self.content_bias.shape)

    def _check_size(self, radius: int) -> None:
        if (2 * radius + 1) * self.content_bias.numel() > MOST_TABLE_ELEMENTS:
            raise ValueError(
                f"two tokens that see each other lie {radius:,} positions apart, and a table with "
                "a row for each distance would not fit in memory. Build the layout with "
                "max_distance, or close the gap"
            )

    def _encoded(self, radius: int) -> Tensor:
        like = self.content_bias
        return sinusoid_rows(-radius, radius + 1, like.numel(), like.dtype, like.device)

    def _fourpos(self, radius: int, widest: int, widths: Tensor) -> Tensor:
        # W cat(a, b, c, d) is a sum of four products, each of which depends on one distance.
        # `fuse` gives each when the other three are zero, and its bias when all are.
        encoded = self._encoded(radius + widest)
        fused = self.fuse(F.pad(torch.block_diag(*[encoded] * 4), (0, 0, 0, 1)))
        bias = fused[-1]
        head_head, head_tail, tail_head, tail_tail = (fused[:-1] - bias).chunk(4)
        rows = torch.arange(widest, widest + 2 * radius + 1, device=widths.device)
        extents = (widths - 1)[:, None]
        by_key = head_head[rows] + bias + head_tail[rows - extents]  # [widths, rows, dim]
        return torch.stack(
            [
                self.project(
                    (by_key + tail_head[rows + own] + tail_tail[rows + own - extents]).relu()
                )
                for own in extents.unbind()
            ]
        )
