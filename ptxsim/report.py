"""What a launch did: its faults and its counters."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from ptxsim.parse import Instruction

# In the order of Kind in csrc/machine.h.
FAULTS = {
    "global-bounds": "an access outside the tensor that the pointer came from",
    "shared-bounds": "an access outside the program's shared memory",
    "misaligned": "an address that is no multiple of the access's size",
    "shared-race": "two warps meet in shared memory with no barrier between",
    "async-race": "shared memory is used while a cp.async or wgmma on it is not waited for",
    "proxy-fence": "wgmma reads a store with no fence.proxy.async between",
    "warp-race": "two warps of a program meet in global memory with no barrier between",
    "program-race": "two programs meet in global memory, and one writes without an atomic",
    "undefined": "unwritten shared memory or registers reach a result, an address or a guard",
    "stuck": "a warp is split between barriers, or the program passed its step limit",
}
# Each class of instruction, by the first pattern that matches, and what else it counts.
CLASSES = [
    (r"mov|cvta|ld\.param|createpolicy", "move", None),
    (r"bra|ret|exit", "branch", None),
    (r"bar(rier)?\.(?!warp)", "barrier", None),
    (r"bar\.|fence|(cp\.async|wgmma)\.(commit|wait|fence)", "wait", None),
    (r"mma|wgmma", "mma", "mma_flops"),
    (r"ld\..*global|cp\.", "global_load", "global_load_sectors"),
    (r"st\..*global", "global_store", "global_store_sectors"),
    (r"(atom|red)\..*global", "atomic", "atomic_sectors"),
    (r"ld", "shared_load", "shared_load_wavefronts"),
    (r"st|atom|red\.", "shared_store", "shared_store_wavefronts"),
    (r"shfl|redux", "shuffle", None),
    (r"ex2|lg2|rcp|r?sqrt|sin|cos|tanh|div\..*f\d\d", "special", None),
    (r"cvt.*f\d\d", "convert", None),
    (r".*f(16|32|64)", "float", None),
    (r"", "int", None),
]


@cache
def _class_of(opcode: str) -> tuple[str, str | None]:
    return next((name, unit) for pattern, name, unit in CLASSES if re.match(pattern, opcode))


def _quote(instruction: Instruction) -> str:
    text = instruction.text if len(instruction.text) < 100 else instruction.text[:96] + " ..."
    return f"`{text}` at {' < '.join(instruction.stack) or '?'}"


@dataclass
class Fault:
    """The first of `count` faults of one kind at one instruction."""

    kind: str
    instruction: Instruction
    other: Instruction | None  # in a race, the latest earlier access
    program: int
    warp: int
    place: str
    count: int

    def __str__(self) -> str:
        lines = [f"{self.kind}: {FAULTS[self.kind]}", _quote(self.instruction)]
        lines += [f"after {_quote(self.other)}"] if self.other else []
        lines += [f"program {self.program}, warp {self.warp}{self.place}; {self.count} in all"]
        return "\n    ".join(lines)


@dataclass
class Launch:
    name: str
    grid: tuple[int, int, int]
    faults: list[Fault]
    # Each instruction, how often a warp issued it, and its sectors, wavefronts or flops.
    profile: list[tuple[Instruction, int, int]] = field(repr=False)

    def counters(self, where: Callable[[Instruction], bool] = lambda _: True) -> Counter[str]:
        """Warp instructions by class, their total, and their traffic."""
        counts: Counter[str] = Counter()
        for instruction, runs, units in self.profile:
            if runs and where(instruction):
                name, unit = _class_of(instruction.opcode)
                counts[name] += runs
                counts["instructions"] += runs
                if unit:
                    counts[unit] += units
        return counts


class KernelFault(AssertionError):
    def __init__(self, launch: Launch) -> None:
        shown = "\n".join(map(str, launch.faults[:5]))
        super().__init__(f"{len(launch.faults)} fault(s) in {launch.name}{launch.grid}\n{shown}")
        self.launch = launch

    def __reduce__(self) -> tuple[type["KernelFault"], tuple[Launch]]:
        return KernelFault, (self.launch,)
