"""Choices that depend on the machine."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lattice_attn import cpu
from mgt.errors import InputError

ONEDNN_ROWS = 32  # it compiles for each shape, so it takes rows in multiples of this


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else the GPU where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name} cannot be used: {str(error).splitlines()[0]}") from None


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """bf16 where it is asked for, and under "auto" where the hardware multiplies in it."""
    if precision != "auto":
        enabled = precision == "bf16"
    elif device.type == "cuda":
        enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        enabled = device.type == "cpu" and cpu.has_bf16()
    return torch.autocast(device.type, torch.bfloat16, enabled)


def in_compute_dtype(x: Tensor) -> Tensor:
    """`x` as autocast's matrix products take it, which spares a cast at every residual sum."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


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
    facts = torch.cpu.get_capabilities()
    on_amd = "AMD" in facts.get("cpu_name", "")
    return on_amd and bool(facts.get("avx512_f")) and torch.backends.mkldnn.is_available()


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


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
