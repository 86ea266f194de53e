"""Instructions of sm90 that take two elements at once, and that Triton does not choose by itself.

Each has a plain twin, for other GPUs and for the interpreter, which cannot run assembly.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _instruction(pattern: str, dtype: tl.dtype) -> str:
    return pattern.format("bf16x2" if dtype == tl.bfloat16 else "f16x2") + " $0, $1, $2;"


@triton.jit
def add(x: tl.tensor, y: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`x + y`. Triton would move that past a copy to shared memory, and repeat it at each use."""
    if S.paired:
        code: tl.constexpr = _instruction("add.rn.{0}", x.dtype)
        return tl.inline_asm_elementwise(code, "=r,r,r", [x, y], x.dtype, is_pure=False, pack=2)
    else:
        return tl.sum(tl.join(x, y), -1)


@triton.jit
def equal(x: tl.tensor, y: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """1 where they are equal and 0 elsewhere. The instruction needs them in `dtype` already."""
    if S.paired:
        code: tl.constexpr = _instruction("set.eq.{0}.{0}", x.dtype)
        return tl.inline_asm_elementwise(code, "=r,r,r", [x, y], x.dtype, is_pure=True, pack=2)
    else:
        return tl.where(x == y, 1.0, 0.0).to(dtype)


@triton.jit
def atomic_add(at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Add float32 `values[rows, 2 * n]` two at a time, at `at[rows, n]`. Its twin is Triton's own.

    That one would first send a product through shared memory. But a thread holds neighbouring
    columns already, and four threads a whole sector. No two threads may hold the same element.
    """
    even, odd = tl.split(tl.reshape(values, [at.shape[0], at.shape[1], 2]))
    tl.inline_asm_elementwise(
        "@$4 red.relaxed.gpu.global.add.v2.f32 [$1], {$2, $3};",
        "=r,l,f,f,b",
        [at.to(tl.int64), even, odd, mask],
        tl.int32,
        is_pure=False,
        pack=1,
    )
