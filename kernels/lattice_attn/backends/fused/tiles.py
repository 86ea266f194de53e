"""Tiles, and where two of them lie with respect to each other."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lattice_attn import _planner
from lattice_attn.backends.fused.operands import Operands, Sizes, in_reach, nearer_end

TILE = tl.constexpr(_planner.TILE)
TILE_FIELDS = tl.constexpr(8)
# The bytes of a slot. Positions count from the tile's `low`, and an empty slot is in segment 0.
HEAD, TAIL, SEGMENT, HAS_LINKS = map(tl.constexpr, range(4))


class Tile(NamedTuple):
    """The record `Tile` of csrc/tiles.h, and its tokens."""

    index: Any
    tokens: Any  # [TILE], -1 in an empty slot
    records: Any  # [TILE] pointers to its `Slot` records, which are read where they are needed
    full: Any
    first_keys: Any  # the run of tiles that it sees, itself among them
    keys: Any
    first_queries: Any  # the run of tiles that see it
    queries: Any
    low: Any
    high: Any
    extent: Any
    width_class: Any


@triton.jit
def program(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile, head and chunk. One grid axis holds all: only the first can be long."""
    index = tl.program_id(0)
    return index // (S.heads * S.chunks), index // S.chunks % S.heads, index % S.chunks


@triton.jit
def load_tile(X: Operands, index: tl.tensor) -> Tile:
    record = X.tiles + index * TILE_FIELDS
    first_slot = X.slots + tl.cast(index, tl.int64) * (2 * TILE)
    records = first_slot + 2 * tl.arange(0, TILE)
    return Tile(
        index,
        tl.load(records),
        records,
        tl.load(first_slot + 2 * (TILE - 1)) >= 0,
        index + tl.load(record),
        tl.load(record + 1),
        index + tl.load(record + 2),
        tl.load(record + 3),
        tl.load(record + 4),
        tl.load(record + 5),
        tl.load(record + 6),
        tl.load(record + 7),
    )


@triton.jit
def slots_of(tile: Tile) -> tl.tensor:
    return tile.index * TILE + tl.arange(0, TILE)


@triton.jit
def field_of(tile: Tile, byte: tl.tensor) -> tl.tensor:
    """`[TILE]`: HEAD, TAIL, SEGMENT or HAS_LINKS of each slot."""
    return (tl.load(tile.records + 1) >> (8 * byte)) & 255


@triton.jit
def apart(queries: Tile, keys: Tile) -> tl.tensor:
    """Whether one tile starts no earlier than the other ends, as nearly any two different do."""
    return (queries.low >= keys.high) | (keys.low >= queries.high)


@triton.jit
def facing_ends(queries: Tile, keys: Tile) -> tuple[tl.tensor, tl.tensor]:
    """For tiles that lie apart, the ends of their spans between which AbsMin measures."""
    after = (queries.low >= keys.high).to(tl.int32)
    return field_of(queries, 1 - after), field_of(keys, after)


@triton.jit
def nearer_ends(queries: Tile, keys: Tile) -> tuple[tl.tensor, tl.tensor]:
    """`nearer_end` for tiles that overlap. In floats its absolute values are free."""
    shift = queries.low - keys.low
    return nearer_end(
        (field_of(queries, HEAD) + shift).to(tl.float32)[:, None],
        (field_of(queries, TAIL) + shift).to(tl.float32)[:, None],
        field_of(keys, HEAD).to(tl.float32)[None, :],
        field_of(keys, TAIL).to(tl.float32)[None, :],
    )


@triton.jit
def visible(Z: Sizes, queries: Tile, keys: Tile, S: tl.constexpr) -> tl.tensor:
    """`[queries, keys]`."""
    seen = field_of(queries, SEGMENT)[:, None] == field_of(keys, SEGMENT)[None, :]
    if S.causal or S.windowed:
        shift = queries.low - keys.low
        q_head, q_tail = field_of(queries, HEAD) + shift, field_of(queries, TAIL) + shift
        if S.fourpos:  # whose slots hold heads alone
            q_tail += queries.extent - keys.extent
        k_head, k_tail = field_of(keys, HEAD)[None, :], field_of(keys, TAIL)[None, :]
        seen &= in_reach(Z, q_head[:, None], q_tail[:, None], k_head, k_tail, S)
    return seen


@triton.jit
def on_edge(Z: Sizes, queries: Tile, keys: Tile, S: tl.constexpr) -> tl.tensor:
    """Whether the mask may hide a pair of these two tiles of one segment."""
    latest = in_reach(Z, queries.low, queries.low, keys.high, keys.high, S)
    return not (latest & in_reach(Z, queries.high, queries.high, keys.low, keys.low, S))


@triton.jit
def ones_in_column(column: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The narrowest operand by which a product adds up each row, into that column."""
    return tl.broadcast_to((tl.arange(0, 16) == column)[None, :], [TILE, 16]).to(dtype)
