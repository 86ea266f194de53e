"""Choices that depend on the machine."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lattice_attn.backends.blocked import cpu
from mgt.errors import InputError

log = logging.getLogger(__name__)

BATCHES_AT_ONCE = 4  # of prediction, which are read ahead and planned together
# Left to itself, torch prefers cuDNN's attention on new GPUs, which plans anew for every shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else the GPU if it works, or else the CPU."""
    if name is None and not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        # A GPU that this build of torch has no code for fails only when a kernel runs.
        return torch.zeros(1, device="cuda" if name is None else name).add_(1).device
    except (RuntimeError, AssertionError) as error:
        problem = f"device {name or 'cuda'} cannot be used: {str(error).splitlines()[0]}"
    if name is not None:
        raise InputError(problem)
    log.warning("%s; running on the CPU", problem)
    return torch.device("cpu")


@contextmanager
def computing_on(device: torch.device, precision: str) -> Iterator[None]:
    """In bf16 where that is asked for, and under "auto" where the hardware multiplies in it."""
    if precision != "auto":
        enabled = precision == "bf16"
    elif device.type == "cuda":
        enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        enabled = device.type == "cpu" and cpu.has_bf16()
    with (
        torch.autocast(device.type, torch.bfloat16, enabled),
        sdpa_kernel(ATTENTION_BACKENDS) if device.type == "cuda" else nullcontext(),
    ):
        yield


@contextmanager
def predicting_on(device: torch.device, precision: str) -> Iterator[None]:
    """In 16 bits on a GPU, where the attention uses the tensor cores only so."""
    on_gpu = device.type == "cuda"
    with torch.no_grad(), computing_on(device, precision) if on_gpu else nullcontext():
        yield


def prediction_tokens(device: torch.device) -> int:
    """The size of a batch: what a CPU's cache holds, or what fills a GPU."""
    return 8192 if device.type == "cpu" else 131_072


def release_free_memory() -> None:
    """On a CPU, the kernels that oneDNN keeps for each shape lie between the freed tensors.

    glibc's heap then cannot shrink by itself, and BERT's grew past 15 GB in one epoch.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def in_compute_dtype(x: Tensor) -> Tensor:
    """`x` as autocast's matrix products take it, which spares a cast at every residual sum."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
