"""Choices that depend on the machine."""

import torch
from torch import Tensor, nn

from lattice_attn import cpu
from mgt.errors import InputError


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
