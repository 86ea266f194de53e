"""From score gradients to the gradients of the table and of the position query, with no scatter.

A character and a word can lie at one distance from a query, so their gradients collide. They are
first summed by the key position that the distance was measured to, with one-hot products. Measured
from a given end of the query, each distance then has one position, which a gather fetches.
"""

import triton
import triton.language as tl

from lattice_attn.backends.fused import paired
from lattice_attn.backends.fused.gather import PITCH, query_starts, take
from lattice_attn.backends.fused.operands import (
    Buffers,
    Operands,
    Sizes,
    accumulate,
    columns_of,
    table_addresses,
    within,
)
from lattice_attn.backends.fused.own_pairs import TO_TAIL
from lattice_attn.backends.fused.scores import Pair, half_of
from lattice_attn.backends.fused.tiles import (
    HEAD,
    TAIL,
    TILE,
    apart,
    facing_ends,
    field_of,
    nearer_ends,
)

HALF = tl.constexpr(TILE // 2)
NOWHERE = tl.constexpr(TILE - 1)  # no tile spans this position, so its sums are zeros


@triton.jit
def position_backward(
    X: Operands,
    Z: Sizes,
    G: Buffers,
    sums: tl.tensor,
    pair: Pair,
    known: tl.tensor,
    ds: tl.tensor,
    position_q: tl.tensor,
    dq: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    OWN: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Add this pair's share to the table's gradient and to `dq`, TILE distances at a time."""
    dtype: tl.constexpr = position_q.dtype
    queries, keys, step = pair.queries, pair.keys, tl.arange(0, TILE)
    if S.fourpos or (not OWN and apart(queries, keys)):
        query_end, key_end = facing_ends(queries, keys)
        by_place = _sum_by(ds, key_end, None, dtype, S)
        # A query meets fewer than TILE distances, so one gather that wraps around fetches them all.
        last = (query_end + (keys.high - keys.low))[:, None]  # its last row of the window
        by_distance = _fetch(by_place, (last - step[None, :]) & (TILE - 1), dtype)
        wrapped = step[None, :] <= last - TILE
        lower, first, live = tl.where(wrapped, 0.0, by_distance), pair.first, step < pair.count
        dq = tl.dot(lower, half_of(X, Z, pair, 0, h, chunk, S), dq, input_precision=S.precision)
        _add_to_table(Z, G, sums, pair.centre, first, step, live, lower, position_q, h, chunk, S)
        if pair.count > TILE:
            upper, first, live = by_distance - lower, first + TILE, step < pair.count - TILE
            dq = tl.dot(
                upper, half_of(X, Z, pair, TILE, h, chunk, S), dq, input_precision=S.precision
            )
            _add_to_table(
                Z, G, sums, pair.centre, first, step, live, upper, position_q, h, chunk, S
            )
    else:
        to_tail = nearer_ends(queries, keys)[1] if known is None else known >= TO_TAIL
        by_place = _sum_by(tl.where(to_tail, 0.0, ds), field_of(keys, HEAD), None, dtype, S)
        by_place = _sum_by(tl.where(to_tail, ds, 0.0), field_of(keys, TAIL), by_place, dtype, S)
        # Positions up to the query's middle measure to its head, and the rest to its tail. Each
        # side takes half of a step, and walks outwards from the middle of the widest word.
        head = (field_of(queries, HEAD) + (queries.low - keys.low))[:, None]
        tail = (field_of(queries, TAIL) + (queries.low - keys.low))[:, None]
        before, after = queries.high - keys.low, keys.high - queries.low
        columns, to_head = columns_of(chunk, S), step < HALF
        for start in tl.range(
            -(queries.extent // 2), tl.maximum(before, after) + 1, HALF, disable_licm=True
        ):
            away = start + step % HALF
            place = tl.where(to_head, (head - start) - step % HALF, (tail + start) + step % HALF)
            place = tl.where((place <= (head + tail) >> 1) == to_head, place, NOWHERE)
            rows, live = tl.where(to_head, away, -away), away <= tl.where(to_head, before, after)
            at = table_addresses(X.table, Z, pair.centre, 0, rows, h, columns, S)
            table = tl.load(at, within(live, columns, S), 0.0)  # [distances, width]
            by_distance = _fetch(
                by_place, tl.minimum(place.to(tl.uint32), NOWHERE).to(tl.int32), dtype
            )
            dq = tl.dot(by_distance, table, dq, input_precision=S.precision)
            _add_to_table(
                Z, G, sums, pair.centre, 0, rows, live, by_distance, position_q, h, chunk, S
            )
    return dq


@triton.jit
def _held_like(x: tl.tensor, product: tl.tensor) -> tl.tensor:
    """`x`, spread over the threads as `product` is. The compiler drops the choice afterwards."""
    return tl.where(tl.arange(0, TILE) < TILE, x, product.to(x.dtype))


@triton.jit
def _sum_by(
    ds: tl.tensor, place: tl.tensor, total: tl.tensor, dtype: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`[places, queries]`: the sums over the keys at each place."""
    compared: tl.constexpr = dtype if S.paired else tl.int32
    places = tl.arange(0, TILE).to(compared)[:, None]
    one_hot = paired.equal(places, _held_like(place.to(compared)[None, :], ds), dtype, S)
    return tl.dot(one_hot, tl.trans(ds.to(dtype)), total, input_precision=S.precision)


@triton.jit
def _add_to_table(
    Z: Sizes,
    G: Buffers,
    sums: tl.tensor,
    centre: tl.tensor,
    origin: tl.tensor,
    steps: tl.tensor,
    live: tl.tensor,
    by_distance: tl.tensor,
    position_q: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`by_distance`: `[queries, steps]`, the sums of ds at the distances `origin + steps`."""
    d_rows = tl.dot(tl.trans(by_distance), position_q, input_precision=S.precision)
    if S.paired and G.fixed_scale is None:
        columns = chunk * S.width + 2 * tl.arange(0, S.width // 2)
        at = table_addresses(sums, Z, 2 + centre, origin, steps, h, columns, S)
        paired.atomic_add(at, d_rows, within(live, columns, S))
    else:
        columns = columns_of(chunk, S)
        at = table_addresses(sums, Z, 2 + centre, origin, steps, h, columns, S)
        accumulate(G, at, d_rows, within(live, columns, S))


@triton.jit
def _fetch(by_place: tl.tensor, place: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`out[i, j] = by_place[place[i, j], i]`."""
    index = query_starts(TILE)[:, None] + place * PITCH
    return take(by_place.to(dtype), _held_like(index, by_place))
