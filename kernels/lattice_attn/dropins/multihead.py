"""Lattice attention behind `nn.MultiheadAttention`'s calling convention."""

from typing import Any

import torch
from torch import Tensor

from lattice_attn.dropins.binding import Binding, Stays
from lattice_attn.layout import Layout
from lattice_attn.modules import SelfAttention


class LatticeMultiheadAttention(SelfAttention):
    """Self-attention that is built, called and saved like `nn.MultiheadAttention`.

    The spans come from `use_layout`, or from the `layout` argument of a call. This is no subclass,
    because torch's encoder layer skips the forward of one when it takes its fast path.
    """

    _qkv_same_embed_dim = False  # torch's encoder layer and stack read this to choose that path

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        position: str | None = "absmin",
        backend: str = "auto",
    ) -> None:
        unsupported = {
            "add_bias_kv": add_bias_kv,
            "add_zero_attn": add_zero_attn,
            "kdim": kdim not in (None, embed_dim),
            "vdim": vdim not in (None, embed_dim),
        }
        for name, is_set in unsupported.items():
            if is_set:
                raise ValueError(f"{name} is not supported: every key is one of the queries' spans")
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            position,
            bias=bias,
            backend=backend,
            device=device,
            dtype=dtype,
        )
        self.batch_first = batch_first
        self.stays = Stays()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"stays": Stays()} | state)  # version 0.1.0 pickled none

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        layout: Layout | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As in torch, `need_weights` is on by default. It takes the slow, quadratic path."""
        if query.is_nested:
            raise ValueError(
                "query is a nested tensor; call convert() on the whole TransformerEncoder"
            )
        if not (_is_same(query, key) and _is_same(query, value)):
            raise ValueError("cross-attention is not supported: key and value must be the query")
        if is_causal:
            raise ValueError("is_causal is not supported: the layout decides what a token sees")
        if attn_mask is not None:
            raise ValueError("attn_mask is not supported: the layout decides what a token sees")
        stay = self.stays.current() if layout is None else None
        binding = Binding(layout) if stay is None else stay.binding  # type: ignore[arg-type]
        swapped = query.ndim == 3 and not self.batch_first
        x = query.transpose(0, 1) if swapped else query
        _check_shapes(x, key_padding_mask, binding.layout)
        out, weights = self.attend(
            x.flatten(0, -2), binding.under(key_padding_mask, self), need_weights
        )
        if not torch.compiler.is_compiling() and out.grad_fn is not None:
            notes: Any = out.grad_fn.metadata
            notes["stay"] = stay  # which then lives as long as the graph
        out = out.view(x.shape)
        if weights is not None:
            weights = weights.view(*x.shape[:-2], *weights.shape[-3:])
            weights = weights.mean(-3) if average_attn_weights else weights
        return out.transpose(0, 1).contiguous() if swapped else out, weights

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A checkpoint of nn.MultiheadAttention is this module with a position term of zero.
        is_plain = not any(key.startswith(f"{prefix}positions.") for key in state_dict)
        if self.positions is not None and is_plain and f"{prefix}in_proj_weight" in state_dict:
            zero = self.positions.state_at_zero(state_dict[f"{prefix}in_proj_weight"])
            state_dict.update({f"{prefix}positions.{name}": x for name, x in zero.items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _is_same(query: Tensor, other: Tensor) -> bool:
    return query is other or (query.is_set_to(other) and query.requires_grad == other.requires_grad)


def _check_shapes(x: Tensor, mask: Tensor | None, layout: Layout) -> None:
    if x.ndim not in (2, 3):
        raise ValueError(f"query has shape {list(x.shape)} but must have two or three axes")
    batch, n = x.shape[0] if x.ndim == 3 else 1, x.shape[-2]
    if (batch, n) != (layout.shape or (1, layout.tokens)):
        raise ValueError(
            f"query has {batch} samples of {n} tokens, which does not fit {layout}. Check "
            "batch_first, and build the layout with Layout.from_padded or Layout.sequence"
        )
    if mask is not None and mask.shape != x.shape[:-1]:
        raise ValueError(
            f"key_padding_mask has shape {list(mask.shape)} but must be {list(x.shape[:-1])}"
        )
    if mask is not None and mask.device != layout.device:
        raise ValueError(f"layout is on {layout.device} but key_padding_mask is on {mask.device}")
