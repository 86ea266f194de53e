"""A pair of tiles: its window of the table, its distances, and its masked scores."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lattice_attn.backends.fused.gather import PITCH, query_starts, stacked, take
from lattice_attn.backends.fused.operands import (
    LOG2E,
    Operands,
    Sizes,
    centre_row,
    columns_of,
    load_queries,
    load_rows,
    table_addresses,
    within,
)
from lattice_attn.backends.fused.own_pairs import HIDDEN, TO_TAIL, store_own_pairs
from lattice_attn.backends.fused.tiles import (
    HEAD,
    SEGMENT,
    TAIL,
    TILE,
    Tile,
    apart,
    facing_ends,
    field_of,
    nearer_ends,
    on_edge,
    visible,
)

SIGN_BIT = tl.constexpr(-(2**31))


class Pair(NamedTuple):
    queries: Any
    keys: Any
    centre: Any  # the table's row for distance 0
    first: Any  # the window: the lowest distance that the pair can have, and how many
    count: Any  # under 2 * TILE
    lower: Any  # [TILE, width]: the window's two halves, which `half_of` hands out
    upper: Any


class Queries(NamedTuple):
    content: Any  # [TILE, width]: q + u, which meets the keys
    position: Any  # q + v, which meets the table


@triton.jit
def pair_of(
    X: Operands,
    Z: Sizes,
    queries: Tile,
    keys: Tile,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> Pair:
    centre, first = centre_row(Z, queries.width_class, keys.width_class, S), queries.low - keys.high
    count = (queries.high - queries.low) + (keys.high - keys.low) + 1
    pair = Pair(queries, keys, centre, first, count, 0, 0)
    if X.table is not None and S.width <= 64:  # read once and early, where shared memory has room
        lower, upper = (
            _load_half(X, Z, pair, 0, h, chunk, S),
            _load_half(X, Z, pair, TILE, h, chunk, S),
        )
        return Pair(queries, keys, centre, first, count, lower, upper)
    else:
        return pair


@triton.jit
def half_of(
    X: Operands,
    Z: Sizes,
    pair: Pair,
    START: tl.constexpr,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """`[TILE, width]`: the window's rows from START, which is 0 or TILE."""
    if S.width <= 64:
        return pair.lower if START == 0 else pair.upper
    else:
        return _load_half(X, Z, pair, START, h, chunk, S)


@triton.jit
def scores(
    X: Operands,
    Z: Sizes,
    pair: Pair,
    q: Queries,
    k: tl.tensor,
    lse: tl.tensor,
    known: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    OWN: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`[queries, keys]`, -inf where a pair is not visible.

    Given `lse`, these are the weights' logarithms in base 2. Without, they are not yet scaled.
    OWN says that the pair is a tile with itself, and `known` is then None or its `own_pairs`.
    """
    if X.table is None:
        total = tl.zeros([TILE, TILE], tl.float32)
    else:
        total = _position_scores(X, Z, pair, q.position, known, h, chunk, OWN, S)
    total = content_scores(X, pair.queries, pair.keys, q.content, k, total, lse, h, chunk, S)
    if known is not None:
        return tl.where(known != HIDDEN, total, float("-inf"))
    elif OWN or S.fourpos:
        return tl.where(visible(Z, pair.queries, pair.keys, S), total, float("-inf"))
    else:
        return masked_on_edge(Z, pair.queries, pair.keys, total, S)


@triton.jit
def content_scores(
    X: Operands,
    queries: Tile,
    keys: Tile,
    content_q: tl.tensor,
    k: tl.tensor,
    total: tl.tensor,
    lse: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Added to any `total`, and then as in `scores`. The operands are one chunk's."""
    total = tl.dot(content_q, tl.trans(k), total, input_precision=S.precision)
    if S.chunks > 1:  # a head too wide for shared memory is read a chunk at a time
        for step in range(1, S.chunks):
            columns = columns_of((chunk + step) % S.chunks, S)
            other_q, _ = load_queries(X, queries.tokens, h, columns, S)
            other_k = load_rows(X.k, X.k_stride, keys.tokens, h, columns, S)
            total = tl.dot(other_q, tl.trans(other_k), total, input_precision=S.precision)
    if lse is not None:
        total = total * (X.scale * LOG2E) - lse[:, None]
    return total


@triton.jit
def masked_on_edge(
    Z: Sizes, queries: Tile, keys: Tile, total: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """For two tiles of one segment. Most such pairs hide nothing, and pay nothing."""
    if S.causal or S.windowed:
        if on_edge(Z, queries, keys, S) | (not keys.full):
            total = tl.where(visible(Z, queries, keys, S), total, float("-inf"))
    elif not keys.full:
        total = tl.where((field_of(keys, SEGMENT) != 0)[None, :], total, float("-inf"))
    return total


@triton.jit
def _position_scores(
    X: Operands,
    Z: Sizes,
    pair: Pair,
    position_q: tl.tensor,
    known: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    OWN: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Score each query against the window, or just its first half, and pick each pair's row."""
    by_row = _by_row(X, Z, pair, position_q, 0, h, chunk, S)  # [rows, queries]
    rows = tl.where(pair.count > TILE, 2 * TILE, TILE)
    index = _window_index(X, Z, pair, known, rows, (h == 0) & (chunk == 0), OWN, S)
    if pair.count > TILE:
        picked = take(stacked(by_row, _by_row(X, Z, pair, position_q, TILE, h, chunk, S)), index)
    else:
        picked = take(by_row, index)
    return picked


@triton.jit
def _by_row(
    X: Operands,
    Z: Sizes,
    pair: Pair,
    position_q: tl.tensor,
    START: tl.constexpr,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    table = half_of(X, Z, pair, START, h, chunk, S)
    total = tl.dot(table, tl.trans(position_q), input_precision=S.precision)
    if S.chunks > 1:
        for step in range(1, S.chunks):
            other_chunk = (chunk + step) % S.chunks
            _, other_q = load_queries(X, pair.queries.tokens, h, columns_of(other_chunk, S), S)
            other = _load_half(X, Z, pair, START, h, other_chunk, S)
            total = tl.dot(other, tl.trans(other_q), total, input_precision=S.precision)
    return total


@triton.jit
def _window_index(
    X: Operands,
    Z: Sizes,
    pair: Pair,
    known: tl.tensor,
    rows: tl.tensor,
    is_first_program: tl.tensor,
    OWN: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`[queries, keys]`: where `take` finds each pair's row of the window."""
    queries, keys, starts = pair.queries, pair.keys, query_starts(rows)
    if known is not None:
        index = starts[:, None] + (known & (rows - 1)) * PITCH
    # Under FourPos a slot's head and tail are both the span's head.
    elif S.fourpos or (not OWN and apart(queries, keys)):
        query_end, key_end = facing_ends(queries, keys)
        query_end += keys.high - keys.low
        index = (starts + query_end * PITCH)[:, None] - (key_end * PITCH)[None, :]
    else:
        nearer, to_tail = nearer_ends(queries, keys)
        zero = _tiny(starts + (keys.high - queries.low) * PITCH)[:, None]
        extent = (field_of(queries, TAIL) - field_of(queries, HEAD)) * (PITCH // 2)
        signed = (nearer.to(tl.int32, bitcast=True) & SIGN_BIT) | extent[:, None]
        index = (nearer * _tiny(PITCH // 2) + zero - _tiny(signed)).to(tl.int32, bitcast=True)
        if (OWN and X.own_pairs is not None) and is_first_program:
            row = (index - starts[:, None]).to(tl.uint32) // PITCH
            found = tl.where(to_tail, row + TO_TAIL, row)
            store_own_pairs(X, queries, tl.where(visible(Z, queries, keys, S), found, HIDDEN))
    return index


@triton.jit
def _load_half(
    X: Operands,
    Z: Sizes,
    pair: Pair,
    START: tl.constexpr,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    steps, columns = tl.arange(0, TILE), columns_of(chunk, S)
    at = table_addresses(X.table, Z, pair.centre, pair.first + START, steps, h, columns, S)
    return tl.load(at, within(steps < pair.count - START, columns, S), 0.0)


@triton.jit
def _tiny(natural: tl.tensor) -> tl.tensor:
    """A small integer's bits are a subnormal float. Sums of these convert back at no cost."""
    return tl.cast(natural, tl.int32).to(tl.float32, bitcast=True)
