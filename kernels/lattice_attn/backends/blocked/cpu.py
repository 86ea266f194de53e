"""What the CPU's matrix libraries are good at.

oneDNN, which torch uses for bf16, compiles a kernel for each new shape and remembers about a
thousand. That costs more than a small product saves, so its shapes are rounded to a short ladder.
"""

from functools import cache

import torch

LADDER_DIGITS = 4


@cache
def has_bf16() -> bool:
    """Whether the processor multiplies in bfloat16 itself."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def on_ladder(size: int) -> int:
    """The least number from `size` up that has few significant binary digits."""
    rung = 1 << max(size.bit_length() - LADDER_DIGITS, 0)
    return -(-size // rung) * rung
