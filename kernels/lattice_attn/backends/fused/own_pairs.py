"""A byte for each pair of a tile with itself, which the forward pass leaves for the backward one.

It holds the pair's row of the window, and whether AbsMin measured to the key's tail. Working those
out is a quarter of a tile's instructions, and they are the same for every head.
"""

import triton
import triton.language as tl

from lattice_attn.backends.fused.operands import Operands
from lattice_attn.backends.fused.tiles import TILE, Tile

HIDDEN = tl.constexpr(127)  # no window has this row
TO_TAIL = tl.constexpr(128)


@triton.jit
def _pair_addresses(X: Operands, tile: Tile) -> tl.tensor:
    return X.own_pairs + tl.cast(tile.index, tl.int64) * (TILE * TILE) + tl.arange(0, TILE * TILE)


@triton.jit
def store_own_pairs(X: Operands, tile: Tile, pairs: tl.tensor) -> None:
    """In the order in which the tensor cores' threads hold them, so that no thread trades any."""
    by_thread = tl.permute(tl.reshape(pairs, [4, 2, 8, 2, 4, 4, 2]), 3, 0, 2, 5, 4, 1, 6)
    tl.store(_pair_addresses(X, tile), tl.reshape(by_thread, [TILE * TILE]))


@triton.jit
def load_own_pairs(X: Operands, tile: Tile) -> tl.tensor:
    """`[TILE, TILE]`, as `store_own_pairs` left them."""
    by_thread = tl.reshape(tl.load(_pair_addresses(X, tile)), [2, 4, 8, 4, 4, 2, 2])
    return tl.reshape(tl.permute(by_thread, 1, 5, 2, 0, 4, 3, 6), [TILE, TILE]).to(tl.int32)
