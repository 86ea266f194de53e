"""Which backend runs a call."""

import importlib.util
import os
import warnings
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from lattice_attn.backends.blocked import passes as blocked
from lattice_attn.backends.contract import Backend
from lattice_attn.torch_private import constant_when_compiled

BACKENDS = ("auto", "triton", "torch", "reference")
TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
HAS_TRITON = importlib.util.find_spec("triton") is not None


def choose(backend: str, q: Tensor) -> str:
    """The backend that "auto" stands for, or the named one if it can run."""
    if backend == "auto":
        return "triton" if q.is_cuda and not _why_not_triton(q) else "torch"
    if backend == "triton" and (reason := _why_not_triton(q)):
        raise RuntimeError(f'backend "triton" cannot run: {reason}')
    return backend


@cache
def backend_named(name: str) -> Backend:
    if name == "torch":
        return blocked
    from lattice_attn.backends.fused import (
        passes as fused,  # Triton may be absent, and is slow to import
    )

    return fused


def _why_not_triton(q: Tensor) -> str:
    if not HAS_TRITON:
        return "the triton package is not installed"
    if q.dtype not in TRITON_DTYPES:
        return f"it takes float16, bfloat16 and float32, and q is {q.dtype}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "Triton's interpreter gets bfloat16 wrong" if q.dtype == torch.bfloat16 else ""
    return _why_not_on(q.device)


@constant_when_compiled
def _why_not_on(device: torch.device) -> str:
    if device.type == "cuda":
        return _why_not_on_gpu(device)
    import triton

    with suppress(RuntimeError):  # there is no driver
        if triton.runtime.driver.active.get_active_torch_device() == device:
            return ""
    return f"q is on {device}; move it to a GPU, or set TRITON_INTERPRET=1 before starting"


@cache
def _why_not_on_gpu(device: torch.device) -> str:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    import triton

    try:
        triton.runtime.driver.active.get_current_target()  # its first use builds a C module
    except Exception as error:
        reason = f"Triton needs a C compiler and Python's headers, and could not start: {error}"
        warnings.warn(f"{reason}. Lattice attention is much slower without it", stacklevel=2)
        return reason
    return ""
