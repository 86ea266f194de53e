"""Starts kernels at little cost to the host, which is what a small batch waits for."""

from typing import Any

import torch
from torch import Tensor

from lattice_attn.fused.forward import forward_kernel
from lattice_attn.fused.operands import Gradients, Operands, Shape

ROOMY_GENERATIONS = (9, 10)  # with 228 KiB of shared memory

_compiled: dict[tuple[Any, ...], dict[tuple[Any, int], Any]] = {}


class Launcher:
    """For the kernels of one pass, which all lead with the same arguments.

    Triton would inspect those anew at each launch to choose a compiled variant. Here that is done
    once, and Triton is asked only about arguments of a kind that it has not seen.
    """

    def __init__(self, leading: tuple[Operands] | tuple[Operands, Gradients], *others: Any) -> None:
        """`others` has every further argument that a kernel is specialised on."""
        self._leading, self._device = leading, leading[0].q.device
        kinds = (_kind(value) for group in (*leading, others) for value in group)
        self._variants = _compiled.setdefault((self._device, *kinds), {})

    def run(self, kernel: Any, units: int, shape: Shape, *rest: Any) -> None:
        """Launch a program for each head and chunk of each tile or group of links."""
        if not units:
            return
        grid = units * shape.heads.value * shape.chunks.value, 1, 1
        key = kernel, id(shape)  # shapes are made once and kept, and are slow to hash
        if (variant := self._variants.get(key)) is not None:
            variant[grid](*self._leading, *rest, shape)
        else:  # Triton's interpreter returns None, and so always comes here
            settings = options(kernel, shape, _generation(self._device))
            self._variants[key] = kernel[grid](*self._leading, *rest, shape, **settings)


def options(kernel: Any, shape: Shape, generation: int) -> dict[str, int]:
    if shape.width.value > 64 or shape.precision.value == "ieee":
        return {"num_stages": 1, "num_warps": 8}
    # With this cap three forward programs share a multiprocessor, if its shared memory holds three.
    # The other kernels would spill too much.
    capped = kernel is forward_kernel and generation in ROOMY_GENERATIONS
    return {"num_stages": 1, "num_warps": 4} | ({"maxnreg": 168} if capped else {})


def _kind(value: Any) -> Any:
    """All that Triton specialises on."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    if isinstance(value, int):
        return value == 1, value % 16, value >> 31
    return float if isinstance(value, float) else value


def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
