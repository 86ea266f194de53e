"""The arguments of one attention call, as the backends take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from lattice_attn.layout import Plan


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor | None
    content_bias: Tensor | None
    position_bias: Tensor | None
    noise: Tensor | None
    plan: Plan
    split: int
    mask: str
    dropout_p: float
    scale: float
    for_backward: bool

    @property
    def exact_dtype(self) -> torch.dtype:
        """The type that sums are kept in."""
        return torch.promote_types(self.q.dtype, torch.float32)


class Saved(NamedTuple):
    """What the forward pass leaves for the backward one, in a backend's own terms."""

    out: Tensor
    by_row: Tensor  # [tokens, heads]
    extra: Tensor


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor | None
    content_bias: Tensor | None
    position_bias: Tensor | None
