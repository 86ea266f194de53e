"""`LatticeAttention`, and the core that it shares with the drop-in for torch's layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lattice_attn.attention import lattice_attention, lattice_attention_with_weights
from lattice_attn.backends.choice import BACKENDS
from lattice_attn.checks import check_choice, check_rate
from lattice_attn.initialising import Initialised
from lattice_attn.layout import POSITIONS, Layout, check_layout
from lattice_attn.positions import RelativePositions


class SelfAttention(Initialised):
    """Projections under `nn.MultiheadAttention`'s names, around `lattice_attention`."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        position: str | None = "absmin",
        *,
        bias: bool = True,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(
                f"embed_dim must be a positive multiple of num_heads, got {embed_dim} "
                f"and {num_heads}"
            )
        check_rate("dropout", dropout)
        check_choice("position", position, (*POSITIONS, None))
        check_choice("backend", backend, BACKENDS)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.backend = dropout, backend
        weight = torch.empty(3 * embed_dim, embed_dim, device=device, dtype=dtype)
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(weight))
        self.in_proj_bias = nn.Parameter(weight.new_zeros(3 * embed_dim)) if bias else None
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)
        if bias:
            nn.init.zeros_(self.out_proj.bias)
        self.positions = (
            RelativePositions(embed_dim, num_heads, position, device, dtype) if position else None
        )

    def starting_values(self) -> dict[str, Tensor]:
        values = {"in_proj_weight": nn.init.xavier_uniform_(torch.empty_like(self.in_proj_weight))}
        if self.in_proj_bias is not None:
            values["in_proj_bias"] = torch.zeros_like(self.in_proj_bias)
        return values

    def attend(
        self, x: Tensor, layout: Layout, need_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """`x` is `[tokens, embed_dim]`, or `[batch, n, embed_dim]` for a padded layout."""
        self._check(x, layout)
        rows = x.reshape(-1, self.embed_dim)
        padding = layout.padding[:, None] if layout.has_padding else None
        if padding is not None:  # NaN there would reach the projections' gradients
            rows = rows.masked_fill(padding, 0)
        projected = F.linear(rows, self.in_proj_weight, self.in_proj_bias)
        out, weights = self.mix(projected, layout, need_weights)
        out = self.out_proj(out)
        return (out if padding is None else out.masked_fill(padding, 0)).view(x.shape), weights

    def mix(
        self, projected: Tensor, layout: Layout, need_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """What lies between the projections: `[tokens, 3 * embed_dim]` to `[tokens, embed_dim]`."""
        q, k, v = projected.unflatten(1, (3, self.num_heads, self.head_dim)).unbind(1)
        table = content_bias = position_bias = weights = None
        if self.positions is not None:
            table = self.positions(layout)
            content_bias, position_bias = self.positions.content_bias, self.positions.position_bias
        arguments = (
            q,
            k,
            v,
            table,
            layout,
            content_bias,
            position_bias,
            self.dropout * self.training,
        )
        if need_weights:
            out, weights = lattice_attention_with_weights(*arguments)
        else:
            out = lattice_attention(*arguments, backend=self.backend)
        return out.flatten(1), weights

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"

    def _check(self, x: Tensor, layout: Layout) -> None:
        check_layout(layout)
        shapes = [[layout.tokens, self.embed_dim]]
        if layout.shape is not None:
            shapes.append([*layout.shape, self.embed_dim])
        if x.ndim - 1 not in (1, len(shapes)) or list(x.shape) != shapes[x.ndim - 2]:
            raise ValueError(f"x has shape {list(x.shape)} but this layout takes {shapes[-1]}")
        if layout.device != x.device:
            raise ValueError(
                f"layout is on {layout.device} but x is on {x.device}; call layout.to()"
            )


class LatticeAttention(SelfAttention):
    """Multi-head self-attention over a lattice.

    Args:
        embed_dim: the width of input and output.
        num_heads: any divisor of `embed_dim`.
        dropout: the rate of dropout on the attention weights, in training.
        position: "absmin", "fourpos", or None for no position term.
        bias: whether the input and output projections have biases.
        backend: as in `lattice_attention`.
    """

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """`x`: `[tokens, embed_dim]`, or `[batch, n, embed_dim]` for a padded layout.

        The output has the shape of `x`, and is zero at padding.
        """
        return self.attend(x, layout)[0]

    def forward_with_weights(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The output and the attention weights, as `lattice_attention_with_weights` gives them."""
        out, weights = self.attend(x, layout, need_weights=True)
        assert weights is not None
        return out, weights
