"""Every tuning choice of the Triton backend. Nothing autotunes, or depends on the batch."""

import math
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from lattice_attn.backends.fused.operands import Shape

# By bytes per element, the widest chunk of a head that fits the 101,376 bytes of shared memory of
# consumer GPUs. The second is the query kernel's, which holds more operands.
WIDEST = {2: (128, 64), 4: (32, 32)}
LINKED_COLUMNS = 128  # over all the heads that one program of a link kernel takes
MOST_COPIES = 8  # of the parameters' gradients, over which programs spread their atomics
COPIED_ELEMENTS = 1 << 22  # a larger table gets fewer


class Choices(NamedTuple):
    """Those that only times on a GPU can settle. benchmarks/test_tuning.py tries the others."""

    # Under this cap three forward programs share a multiprocessor, where its shared memory holds
    # three. The other kernels would spill too much.
    forward_registers: int | None = 168
    warps: int = 4
    exact_precision: str = "ieee"  # of float32 products; "tf32x3" would use the tensor cores


CHOICES = Choices()


class Setting(NamedTuple):
    """How one kernel is compiled."""

    shape: Shape
    options: dict[str, int]


class Settings(NamedTuple):
    forward: Setting
    query: Setting
    key_or_single: Setting
    links: Setting


@cache
def settings_for(
    heads: int,
    dim: int,
    element_size: int,
    variant: tuple[bool, ...],
    exact: bool,
    capability: int,
    choices: Choices,
) -> Settings:
    """`variant` has the flags from `fourpos` to `far_pairs` of `Shape`.

    `capability` is the GPU's, such as 90, or 0 in the interpreter.
    """
    whole = max(triton.next_power_of_2(dim), 16)
    wide, narrow = (min(whole, widest) for widest in WIDEST[element_size])
    if whole > WIDEST[element_size][0]:  # the other chunks' operands need room too
        wide = narrow
    precision = choices.exact_precision if exact else "tf32"

    def setting(width: int, warps: int, program_heads: int = 1, **options: int) -> Setting:
        # Only here has the simulator shown that no two threads hold one element of a product.
        paired = capability == 90 and element_size == 2 and dim % 2 == 0
        paired &= warps <= 4 and width >= 32
        sizes = heads, dim, width, -(-dim // width), program_heads
        shape = Shape._make(map(tl.constexpr, (*sizes, *variant, paired, precision)))
        return Setting(shape, {"num_stages": 1, "num_warps": warps, **options})

    def warps(width: int) -> int:
        return 8 if width > 64 or precision == "ieee" else choices.warps

    roomy = capability // 10 in (9, 10) and warps(wide) == 4  # with 228 KiB of shared memory
    cap = {"maxnreg": choices.forward_registers} if roomy and choices.forward_registers else {}
    return Settings(
        setting(wide, warps(wide), **cap),
        setting(narrow, warps(narrow)),
        setting(wide, warps(wide)),
        setting(whole, 1, math.gcd(heads, max(LINKED_COLUMNS // whole, 1))),
    )
