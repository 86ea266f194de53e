"""Layers that are faster than torch's own on a CPU. benchmarks/test_layers.py shows by how much."""

from collections.abc import Iterator
from functools import cache
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lattice_attn.backends.blocked.cpu import has_bf16

ONEDNN_ROWS = 32  # it compiles for each shape, so it takes rows in multiples of this

Layer = TypeVar("Layer", bound=nn.Module)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, through oneDNN for fp32 inference where MKL, torch's choice, is half as fast."""
    plain = torch.is_grad_enabled() or not x.is_cpu or torch.is_autocast_enabled("cpu")
    rows = x.shape[:-1].numel()
    if plain or x.dtype != torch.float32 or rows < ONEDNN_ROWS or not _mkl_ignores_avx512():
        return F.linear(x, weight, bias)
    x_rows = x.reshape(rows, -1)
    if rows < ONEDNN_ROWS**2:
        x_rows = F.pad(x_rows, (0, 0, 0, -rows % ONEDNN_ROWS))
    out = torch.ops.mkldnn._linear_pointwise(x_rows, weight, bias, "none", [], "")
    return out[:rows].view(*x.shape[:-1], -1)


@cache
def _mkl_ignores_avx512() -> bool:
    """MKL uses AVX-512 on Intel's processors alone. oneDNN does on all, by a private operator."""
    facts = torch.cpu.get_capabilities()
    is_intel = "Intel" in facts.get("cpu_name", "Intel")
    return _has_onednn() and bool(facts.get("avx512_f")) and not is_intel


def _has_onednn() -> bool:
    operators = ("_linear_pointwise", "_reorder_linear_weight")
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.mkldnn, name) for name in operators
    )


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class PackedLinear(nn.Module):
    """For prediction in bf16 on a CPU. Its weight is laid out for oneDNN once, not at each call."""

    def __init__(self, plain: nn.Linear, with_gelu: bool = False) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach().bfloat16())
        self._bias = None if plain.bias is None else plain.bias.detach().bfloat16()
        self._after, self._approximation = ("gelu", "none") if with_gelu else ("none", "")

    def forward(self, x: Tensor) -> Tensor:
        operands = x.bfloat16(), self._weight, self._bias
        return torch.ops.mkldnn._linear_pointwise(*operands, self._after, [], self._approximation)


class Dropout(nn.Dropout):
    """Dropout that draws four masks from each random number on the CPU.

    There torch draws one element at a time on one core, which takes a fifth of a training step.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and 0 < self.p < 1) or torch.compiler.is_compiling():
            return super().forward(input)
        bits = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        noise = bits.view(torch.int16)[: input.numel()].view(input.shape)
        # Clamping gives 0 or 1 without the slow pass over booleans.
        edge = min(round(self.p * 2**16) - 2**15, 2**15 - 1)
        keep = noise.clamp_(edge - 1, edge).sub_(edge - 1).to(input.dtype)
        return (input * keep).mul_(1 / (1 - self.p))


def replace_dropout(model: nn.Module) -> None:
    """Put `Dropout` in the place of torch's throughout `model`."""
    for parent, name, child in _children(model, nn.Dropout):
        setattr(parent, name, Dropout(child.p).train(child.training))


def replace_linear(model: nn.Module) -> None:
    """Put `Linear` in the place of torch's throughout `model`, with the same weights."""
    for parent, name, child in _children(model, nn.Linear):
        own = Linear(child.in_features, child.out_features, device="meta")
        own.weight, own.bias = child.weight, child.bias
        setattr(parent, name, own)


def pack_linear(encoder: nn.Module) -> None:
    """Give a Hugging Face encoder `PackedLinear`s. It can then only predict."""
    if not (_has_onednn() and has_bf16()):
        return
    for parent, name, child in _children(encoder, Linear):
        with_gelu = type(getattr(parent, "intermediate_act_fn", None)).__name__ == "GELUActivation"
        setattr(parent, name, PackedLinear(child, with_gelu))
        if with_gelu:
            parent.intermediate_act_fn = nn.Identity()


def _children(model: nn.Module, kind: type[Layer]) -> Iterator[tuple[nn.Module, str, Layer]]:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is kind:
                yield parent, name, child
