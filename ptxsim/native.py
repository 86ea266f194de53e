"""Builds csrc/ on first use, and runs one launch through it."""

import ctypes
import hashlib
import os
import platform
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ptxsim.parse import SPECIAL, Unsupported, parse
from ptxsim.report import FAULTS, Fault, Launch

SOURCES = Path(__file__).parent / "csrc"
FLAGS = (
    *("-std=c++20", "-O3", "-march=native", "-fopenmp-simd", "-shared", "-fPIC"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
)
TAG_SHIFT, CELL_BYTES = 48, 48  # as in csrc/machine.h
STEP_LIMIT = 50_000_000  # warp instructions in one program


@cache
def _library() -> ctypes.CDLL:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    key = hashlib.sha256(sources + repr((FLAGS, platform.node())).encode()).hexdigest()[:16]
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ptxsim", f"{key}.so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = [
            os.environ.get("CXX", "c++"),
            *FLAGS,
            "-o",
            str(partial),
            str(SOURCES / "run.cpp"),
        ]
        subprocess.run(command, check=True)
        partial.replace(path)
    library = ctypes.PyDLL(str(path))  # it is not reentrant, so it keeps the GIL
    library.ptxsim_run.argtypes, library.ptxsim_run.restype = [ctypes.c_void_p], ctypes.c_char_p
    return library


@cache
def _decode(opcode: str) -> int:
    return int(_library().ptxsim_decode(opcode.encode()))


class Kernel:
    """Parsed and decoded PTX. Anything not modelled fails here, whether or not it would run."""

    def __init__(self, name: str, ptx: str, warps: int, shared: int) -> None:
        self.name, self.warps, self.shared = name, warps, shared
        self.program = program = parse(ptx)
        if unknown := sorted({i.opcode for i in program.instructions if _decode(i.opcode) < 0}):
            raise Unsupported(f"{name} uses {', '.join(unknown)}, which is not modelled")
        code, operands = [], list[int]()
        for i in program.instructions:
            guard = program.registers[i.guard] if i.guard else -1
            sizes = len(operands), len(i.targets), len(i.sources)
            code.append((_decode(i.opcode), guard, i.negated, *sizes))
            operands += (program.registers[name] for name in i.targets + i.sources)
        self._code, self._operands = np.array(code, np.int32), np.array(operands, np.int32)

    def launch(
        self,
        grid: tuple[int, int, int],
        arguments: Sequence[tuple[str, Tensor | int]],
        allocations: Sequence[Tensor] = (),
    ) -> Launch:
        """Each argument is a name, with a tensor or a scalar's bits. Missing ones are zero."""
        program, count = self.program, len(self._code)
        initial: NDArray[np.uint64] = np.array(program.initial, np.uint64)
        tensors: list[tuple[str, Tensor]] = []
        for index, (name, value) in enumerate(arguments, len(SPECIAL)):
            if isinstance(value, Tensor):
                tensors.append((name, value))
                value = len(tensors) << TAG_SHIFT | value.data_ptr()
            initial[index] = value % 2**64
        regions, _kept_alive = _regions([*(x for _, x in tensors), *allocations])
        runs, units = np.zeros_like(initial, shape=count), np.zeros_like(initial, shape=count)
        faults: NDArray[np.uint64] = np.zeros((count, len(FAULTS), 5), np.uint64)
        arrays = self._code, self._operands, initial, regions, runs, units, faults
        sizes = count, len(program.registers), len(initial), len(regions), self.warps, self.shared
        record = np.array([*(x.ctypes.data for x in arrays), *sizes, STEP_LIMIT, *grid], np.uint64)
        if error := _library().ptxsim_run(record.ctypes.data):
            raise Unsupported(f"{self.name}: {error.decode()}")
        found = []
        for at, kind in np.argwhere(faults[..., 0]):
            times, other, number, warp, address = faults[at, kind].tolist()
            pair = program.instructions[at], program.instructions[other] if other < count else None
            found.append(
                Fault([*FAULTS][kind], *pair, number, warp, _place(address, tensors), times)
            )
        profile = zip(program.instructions, runs.tolist(), units.tolist(), strict=True)
        return Launch(self.name, grid, found, list(profile))


def _regions(tensors: Sequence[Tensor]) -> tuple[NDArray[np.uint64], list[object]]:
    """The records `Region` of csrc/machine.h, and the arrays that they point to."""
    rows, masks, cells = [], [], {}
    for x in tensors:
        if not x.is_cpu:
            raise ValueError(f"kernels take CPU tensors here, but one is on {x.device}")
        storage, size = x.untyped_storage(), x.element_size()
        base = storage.data_ptr()
        grain = min(y.element_size() for y in tensors if y.untyped_storage().data_ptr() == base)
        if base not in cells:  # pages that are never touched cost nothing
            cells[base] = np.zeros(storage.nbytes() // grain * CELL_BYTES, np.uint8)
        extent = x.numel() and 1 + sum(
            (n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)
        )
        owned = 0
        if not x.is_contiguous():
            masks.append(torch.zeros(extent, size, dtype=torch.uint8))
            masks[-1].as_strided((*x.shape, size), (*(s * size for s in x.stride()), 1)).fill_(1)
            owned = masks[-1].data_ptr()
        bounds = x.data_ptr(), x.data_ptr() + extent * size
        rows.append((*bounds, owned, cells[base].ctypes.data, base, grain.bit_length() - 1))
    return np.array(rows, np.uint64), [masks, cells]


def _place(address: int, tensors: Sequence[tuple[str, Tensor]]) -> str:
    tag, at = divmod(address, 1 << TAG_SHIFT)
    if 0 < tag <= len(tensors):
        name, x = tensors[tag - 1]
        return f", element {(at - x.data_ptr()) // x.element_size()} of {name}{list(x.shape)}"
    return f", address {address:#x}" if address else ""
