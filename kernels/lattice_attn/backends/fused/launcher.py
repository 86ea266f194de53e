"""Starts kernels at little cost to the host, which is what a small batch waits for."""

from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from lattice_attn.backends.fused.operands import Buffers, Operands
from lattice_attn.backends.fused.tuning import Setting

_compiled: dict[tuple[Any, ...], dict[tuple[Any, int], Any]] = {}


class Launcher:
    """For the kernels of one pass, which all lead with the same arguments.

    Triton would inspect those anew at each launch to choose a compiled variant. Here that is done
    once, and Triton is asked only about arguments of a kind that it has not seen.
    """

    def __init__(self, leading: tuple[Operands] | tuple[Operands, Buffers], *others: Any) -> None:
        """`others` has every further argument that a kernel is specialised on."""
        self._leading = leading
        kinds = (_kind(value) for group in (*leading, others) for value in group)
        self._variants = _compiled.setdefault((leading[0].q.device, *kinds), {})

    def run(self, kernel: Any, units: int, setting: Setting, *rest: Any) -> None:
        """Launch the programs that cover every head of each tile or group of links."""
        if not units:
            return
        shape = setting.shape
        grid = units * shape.heads.value // shape.program_heads.value * shape.chunks.value, 1, 1
        key = kernel, id(setting)  # settings are made once and kept, and are slow to hash
        if (variant := self._variants.get(key)) is not None:
            variant[grid](*self._leading, *rest, shape)
        else:  # Triton's interpreter returns None, and so always comes here
            self._variants[key] = kernel[grid](*self._leading, *rest, shape, **setting.options)


def capability_of(device: torch.device) -> int:
    """What Triton compiles for: such as 90, or 0 in its interpreter."""
    if triton.knobs.runtime.interpret:
        return 0
    if device.type == "cuda":
        return _gpu_capability(device)
    return int(triton.runtime.driver.active.get_current_target().arch)


@cache
def _gpu_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _kind(value: Any) -> Any:
    """All that Triton specialises on."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    if isinstance(value, int):
        return value == 1, value % 16, value >> 31
    return float if isinstance(value, float) else value
