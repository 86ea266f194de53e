"""What a backend is given, and what it must do."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lattice_attn.masks import Mask
from lattice_attn.plans import TilePlan


class Inputs(NamedTuple):
    """The tensors that have gradients, or those gradients."""

    q: Tensor  # [tokens, heads, dim]
    k: Tensor
    v: Tensor
    table: Tensor | None
    content_bias: Tensor | None
    position_bias: Tensor | None


class Call(NamedTuple):
    """A call with checked arguments. Under `mask.clips` the table ends where distances do."""

    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor | None
    content_bias: Tensor | None
    position_bias: Tensor | None
    noise: Tensor | None  # of dropout
    spans: Tensor
    tiles: TilePlan | None  # for the `triton` backend
    mask: Mask
    fourpos: bool
    dropout_p: float
    scale: float  # never negative
    for_backward: bool

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.q, self.k, self.v, self.table, self.content_bias, self.position_bias)

    @property
    def exact_dtype(self) -> torch.dtype:
        """The type that sums are kept in."""
        return torch.promote_types(self.q.dtype, torch.float32)


class Saved(NamedTuple):
    """What the forward pass leaves for the backward one, in a backend's own terms."""

    out: Tensor
    by_row: Tensor  # [tokens, heads]
    extra: Tensor


class Backend(Protocol):
    """Each fast backend is a module with these functions. None of them waits for the device."""

    def allocate(self, call: Call) -> Saved:
        """What `forward` returns, unfilled. It reads only shapes, so compilers can call it."""

    def forward(self, call: Call) -> Saved:
        """The output is zero at padding, whatever the inputs hold there."""

    def backward(self, call: Call, saved: Saved, d_out: Tensor) -> Inputs:
        """The gradients, in any floating-point type."""
