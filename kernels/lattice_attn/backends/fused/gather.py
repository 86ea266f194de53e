"""Picking one value for each pair of tokens, by way of shared memory."""

import triton
import triton.language as tl

from lattice_attn.backends.fused.tiles import TILE

PITCH = tl.constexpr(8)  # from one row to the next, in what `take` reads


@triton.jit
def take(source: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`out[i, j] = source[r, i]`, where `index[i, j] = query_starts(len(source))[i] + PITCH * r`.

    A 2-D gather compiles to hundreds of warp shuffles. A flat one goes through shared memory, and
    in this order the tensor cores' share of `source` is stored two at a time, to distinct banks.
    """
    grouped = tl.permute(tl.reshape(source, [source.shape[0], TILE // PITCH, PITCH]), 1, 0, 2)
    flat = tl.gather(tl.reshape(grouped, [source.numel]), tl.reshape(index, [index.numel]), 0)
    return tl.reshape(flat, index.shape)


@triton.jit
def query_starts(rows: tl.tensor) -> tl.tensor:
    query = tl.arange(0, TILE)
    return query // PITCH * (rows * PITCH) + query % PITCH


@triton.jit
def stacked(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """One above the other. Neighbouring columns are joined last, to be stored together."""
    top_even, top_odd = tl.split(tl.reshape(top, [TILE, TILE // 2, 2]))
    bottom_even, bottom_odd = tl.split(tl.reshape(bottom, [TILE, TILE // 2, 2]))
    both = tl.join(tl.join(top_even, bottom_even), tl.join(top_odd, bottom_odd))
    return tl.reshape(tl.permute(both, 2, 0, 1, 3), [2 * TILE, TILE])
