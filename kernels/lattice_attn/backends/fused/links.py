"""Kernels for the pairs that no tile pair holds: those across turns, and those with a wide span.

These pairs are few, so each fetches its own row of the table. A program is one warp with a few
lanes, and each lane takes one pair at a step. Short links get a lane each. A long link fills all
the lanes of its program, which share its partners out and add up their results at the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lattice_attn import _planner
from lattice_attn.backends.fused.operands import (
    LOG2E,
    UNSPECIALISED,
    Buffers,
    Operands,
    Sizes,
    accumulate,
    addresses,
    centre_row,
    clip,
    copy_for,
    head_index,
    in_reach,
    kept,
    load_out,
    load_queries,
    load_rows,
    nearer_end,
    store_out,
    store_rows,
    within,
)
from lattice_attn.backends.fused.tiles import TILE

LANES = tl.constexpr(_planner.LINK_LANES)
LINK_FIELDS = tl.constexpr(7)
BOTH_SIDES, NEITHER_SIDE = tl.constexpr(1), tl.constexpr(2)


class Links(NamedTuple):
    """A program's records `Link` of csrc/links.h, each field `[1, LANES]`."""

    tokens: Any  # -1 in an idle lane
    slots: Any
    across_start: Any
    across: Any
    within_start: Any
    partners: Any
    duty: Any
    is_long: Any  # a scalar
    leads: Any  # the lane that reads and writes its token's rows


class Place(NamedTuple):
    """Where tokens lie, each field `[1, LANES]`."""

    tokens: Any
    head: Any
    tail: Any
    width_class: Any


class LinkedQueries(NamedTuple):
    place: Any
    content: Any  # [heads, LANES, dim]
    position: Any


class LinkedKeys(NamedTuple):
    place: Any
    k: Any  # [heads, LANES, dim]
    v: Any


class Pairs(NamedTuple):
    scores: Any  # [heads, LANES] in base 2, -inf where there is no pair
    gain: Any  # of dropout
    rows: Any  # [1, LANES] of the table, -1 where there is no pair
    table: Any  # [heads, LANES, dim]


@triton.jit(do_not_specialize=["count", *UNSPECIALISED])
def forward_kernel(
    X: Operands,
    records: tl.tensor,
    count: int,
    radius: int,
    widths: int,
    split: int,
    before: int,
    after: int,
    S: tl.constexpr,
) -> None:
    """Merge each link's partners into the output that the tiles left, by log-sum-exp."""
    Z = Sizes(radius, widths, split, before, after)
    index, h = _program(S)
    links, columns = _load_links(records, count, index), tl.arange(0, S.width)
    queries, owned = _queries(X, links.tokens, h, S), tl.where(links.leads, links.tokens, -1)
    slots = tl.where(links.leads & (links.slots // TILE < split), links.slots, -1)
    at = X.lse + head_index(links.tokens, h, S)
    peak = tl.load(at, links.tokens >= 0, 0.0)  # [heads, LANES]
    total = tl.broadcast_to(tl.where(links.leads | (links.tokens < 0), 1.0, 0.0), peak.shape)
    any_split = tl.max(slots) >= 0
    if any_split:
        out = load_out(X, owned, slots, h, columns, S)  # [heads, LANES, dim]
    else:
        out = load_out(X, owned, None, h, columns, S)
    for step in range(_steps(links, links.partners)):
        keys = _keys(X, _partners(X, links, step), h, S)
        pairs = _pairs(X, Z, queries, keys, h, S)
        new_peak = tl.maximum(peak, pairs.scores)
        p, decay = tl.exp2(pairs.scores - new_peak), tl.exp2(peak - new_peak)
        total, peak = total * decay + p, new_peak
        out = out * decay[:, :, None] + (p * pairs.gain)[:, :, None] * keys.v
    if links.is_long:
        new_peak = tl.broadcast_to(tl.max(peak, 1, keep_dims=True), peak.shape)
        decay, peak = tl.exp2(peak - new_peak), new_peak
        total, out = _over_lanes(total * decay), _over_lanes(out * decay[:, :, None])
    tl.debug_barrier()  # several threads may hold an element, and all must have read it
    out *= (1 / total)[:, :, None]
    if any_split:
        store_out(X, owned, slots, h, columns, out, S)
    else:
        store_out(X, owned, None, h, columns, out, S)
    tl.store(at, peak + tl.log2(total), links.leads)


@triton.jit(do_not_specialize=["count", *UNSPECIALISED])
def share_kernel(
    X: Operands,
    G: Buffers,
    records: tl.tensor,
    count: int,
    radius: int,
    widths: int,
    split: int,
    before: int,
    after: int,
    S: tl.constexpr,
) -> None:
    """The links' share of each row's sum of p * dp, which its single tile then completes."""
    Z = Sizes(radius, widths, split, before, after)
    index, h = _program(S)
    links = _load_links(records, count, index)
    steps = _steps(links, tl.where(links.slots // TILE < split, 0, links.partners))
    if steps > 0:
        queries = _queries(X, links.tokens, h, S)
        d_out, lse, _ = _from_above(X, G, links.tokens, h, False, S)
        share = tl.zeros(lse.shape, tl.float32)
        for step in range(steps):
            keys = _keys(X, _partners(X, links, step), h, S)
            pairs = _pairs(X, Z, queries, keys, h, S)
            share += tl.exp2(pairs.scores - lse) * (tl.sum(d_out * keys.v, 2) * pairs.gain)
        if links.is_long:
            share = _over_lanes(share)
        tl.store(G.delta + 2 * head_index(links.tokens, h, S) + 1, share, links.leads)


@triton.jit(do_not_specialize=["query_count", "key_count", *UNSPECIALISED])
def backward_kernel(
    X: Operands,
    G: Buffers,
    query_records: tl.tensor,
    query_count: int,
    key_records: tl.tensor,
    key_count: int,
    radius: int,
    widths: int,
    split: int,
    before: int,
    after: int,
    copies: int,
    copy_rows: int,
    S: tl.constexpr,
) -> None:
    """Add the links' gradients to the tiles'. The first programs take keys, the rest queries."""
    Z = Sizes(radius, widths, split, before, after)
    index, h = _program(S)
    sums, key_programs = copy_for(G, index, copies, copy_rows, S), tl.cdiv(key_count, LANES)
    if index < key_programs:
        _gradients(X, Z, G, sums, _load_links(key_records, key_count, index), h, False, S)
    else:
        as_queries = _load_links(query_records, query_count, index - key_programs)
        _gradients(X, Z, G, sums, as_queries, h, True, S)


@triton.jit
def _gradients(
    X: Operands,
    Z: Sizes,
    G: Buffers,
    sums: tl.tensor,
    links: Links,
    h: tl.tensor,
    AS_QUERIES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Those of the links' own side, and of their partners' where nothing else writes to them."""
    tokens = tl.where(links.duty == NEITHER_SIDE, -1, links.tokens)
    steps = _steps(links, tl.where(tokens < 0, 0, links.partners))
    if steps > 0:
        columns, both_sides = tl.arange(0, S.width), tl.max(links.duty & BOTH_SIDES) != 0
        if AS_QUERIES:
            queries = _queries(X, tokens, h, S)
            d_out, lse, delta = _from_above(X, G, tokens, h, True, S)
        else:
            keys = _keys(X, tokens, h, S)
        zeros = tl.zeros([S.program_heads, LANES, S.width], tl.float32)
        d_content, d_position, dk, dv = zeros, zeros, zeros, zeros
        for step in range(steps):
            partners = _partners(X, links, step)
            if AS_QUERIES:
                keys = _keys(X, partners, h, S)
            else:
                queries = _queries(X, partners, h, S)
                d_out, lse, delta = _from_above(X, G, partners, h, True, S)
            pairs = _pairs(X, Z, queries, keys, h, S)
            p, dp = tl.exp2(pairs.scores - lse), tl.sum(d_out * keys.v, 2) * pairs.gain
            ds, dropped = (p * (dp - delta) * X.scale)[:, :, None], (p * pairs.gain)[:, :, None]
            if AS_QUERIES or both_sides:
                d_content += ds * keys.k
                d_position += ds * pairs.table
                if X.table is not None:
                    at = addresses(sums, S.heads * S.dim, 2 + pairs.rows, h, columns, S)
                    accumulate(G, at, ds * queries.position, within(pairs.rows >= 0, columns, S))
            if not AS_QUERIES:
                dk += ds * queries.content
                dv += dropped * d_out
            if both_sides:
                if AS_QUERIES:
                    _add_to_rows(G.k, partners, h, ds * queries.content, S)
                    _add_to_rows(G.v, partners, h, dropped * d_out, S)
                else:
                    _add_to_rows(G.q, partners, h, ds * (keys.k + pairs.table), S)
        if AS_QUERIES:
            _add_to_own_rows(G.q, links, tokens, h, d_content + d_position, S)
        else:
            _add_to_own_rows(G.k, links, tokens, h, dk, S)
            _add_to_own_rows(G.v, links, tokens, h, dv, S)
        if AS_QUERIES or both_sides:
            at = sums + h * S.dim + columns  # [heads, dim]
            if X.content_bias is not None:
                accumulate(G, at, tl.sum(d_content, 1), columns[None, :] < S.dim)
            if X.position_bias is not None:
                accumulate(G, at + S.heads * S.dim, tl.sum(d_position, 1), columns[None, :] < S.dim)


@triton.jit
def _program(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's links, and its heads as `[heads, 1]`. A thread holds a pair's every head."""
    groups: tl.constexpr = S.heads // S.program_heads
    first = tl.program_id(0) % groups * S.program_heads
    return tl.program_id(0) // groups, first + tl.arange(0, S.program_heads)[:, None]


@triton.jit
def _load_links(records: tl.tensor, count: tl.tensor, index: tl.tensor) -> Links:
    first, lane = records + index.to(tl.int64) * (LANES * LINK_FIELDS), tl.arange(0, LANES)[None, :]
    at, live = first + lane * LINK_FIELDS, lane < count - index * LANES
    tokens, across = tl.load(at, live, -1), tl.load(at + 3, live, 0)
    is_long = tl.load(first + 3) + tl.load(first + 5) > LANES
    return Links(
        tokens,
        tl.load(at + 1, live, 0),
        tl.load(at + 2, live, 0),
        across,
        tl.load(at + 4, live, 0),
        across + tl.load(at + 5, live, 0),
        tl.load(at + 6, live, 0),
        is_long,
        (tokens >= 0) & (lane < tl.where(is_long, 1, LANES)),
    )


@triton.jit
def _steps(links: Links, partners: tl.tensor) -> tl.tensor:
    most = tl.max(tl.max(partners, 1), 0)
    return tl.where(links.is_long, tl.cdiv(most, LANES), most)


@triton.jit
def _partners(X: Operands, links: Links, step: tl.tensor) -> tl.tensor:
    """`[1, LANES]` tokens, with -1 past a link's last partner."""
    number = tl.where(links.is_long, step * LANES + tl.arange(0, LANES)[None, :], step)
    first = tl.where(number < links.across, links.across_start, links.within_start - links.across)
    return tl.load(X.members + (first + number), number < links.partners, -1)


@triton.jit
def _place(X: Operands, tokens: tl.tensor, S: tl.constexpr) -> Place:
    token = tl.maximum(tokens, 0)
    span = X.spans + 4 * token
    return Place(
        tokens, tl.load(span), tl.load(span + 1), tl.load(X.width_class + token) if S.fourpos else 0
    )


@triton.jit
def _queries(X: Operands, tokens: tl.tensor, h: tl.tensor, S: tl.constexpr) -> LinkedQueries:
    content, position = load_queries(X, tokens, h, tl.arange(0, S.width), S)
    return LinkedQueries(_place(X, tokens, S), content.to(tl.float32), position.to(tl.float32))


@triton.jit
def _keys(X: Operands, tokens: tl.tensor, h: tl.tensor, S: tl.constexpr) -> LinkedKeys:
    k = load_rows(X.k, X.k_stride, tokens, h, tl.arange(0, S.width), S)
    v = load_rows(X.v, X.v_stride, tokens, h, tl.arange(0, S.width), S)
    return LinkedKeys(_place(X, tokens, S), k.to(tl.float32), v.to(tl.float32))


@triton.jit
def _from_above(
    X: Operands,
    G: Buffers,
    tokens: tl.tensor,
    h: tl.tensor,
    WITH_DELTA: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For queries: the output's gradient, the log-sum-exp, and the row's sum of p * dp."""
    d_out = load_rows(G.out, G.out_stride, tokens, h, tl.arange(0, S.width), S).to(tl.float32)
    at, live = head_index(tokens, h, S), tokens >= 0
    delta = tl.load(G.delta + 2 * at, live, 0.0) if WITH_DELTA else 0.0
    return d_out, tl.load(X.lse + at, live, 0.0), delta


@triton.jit
def _pairs(
    X: Operands, Z: Sizes, queries: LinkedQueries, keys: LinkedKeys, h: tl.tensor, S: tl.constexpr
) -> Pairs:
    query, key = queries.place, keys.place
    live = (
        (query.tokens >= 0)
        & (key.tokens >= 0)
        & in_reach(Z, query.head, query.tail, key.head, key.tail, S)
    )
    products, rows, table = queries.content * keys.k, -1, 0.0
    if X.table is not None:
        rows = tl.where(live, _table_rows(Z, query, key, S), -1)
        table = load_rows(X.table, S.heads * S.dim, rows, h, tl.arange(0, S.width), S)
        table = table.to(tl.float32)
        products += queries.position * table
    scores = tl.where(live, tl.sum(products, 2) * (X.scale * LOG2E), float("-inf"))
    gain = 1.0
    if X.noise is not None:
        gain = tl.where(kept(X, query.tokens, key.tokens, h, S), X.gain, 0.0)
    return Pairs(scores, gain, rows, table)


@triton.jit
def _table_rows(Z: Sizes, query: Place, key: Place, S: tl.constexpr) -> tl.tensor:
    if S.fourpos:
        distance = query.head - key.head
    else:
        nearer = nearer_end(query.head, query.tail, key.head, key.tail)[0]
        distance = (
            nearer - tl.where(nearer < 0, query.head - query.tail, query.tail - query.head)
        ) >> 1
    centre = centre_row(Z, query.width_class, key.width_class, S)
    return centre + (clip(Z, distance) if S.clipped else distance)


@triton.jit
def _over_lanes(x: tl.tensor) -> tl.tensor:
    return tl.broadcast_to(tl.sum(x, 1, keep_dims=True), x.shape)


@triton.jit
def _add_to_own_rows(
    base: tl.tensor,
    links: Links,
    tokens: tl.tensor,
    h: tl.tensor,
    values: tl.tensor,
    S: tl.constexpr,
) -> None:
    if links.is_long:
        values = _over_lanes(values)
    _add_to_rows(base, tl.where(links.leads, tokens, -1), h, values, S)


@triton.jit
def _add_to_rows(
    base: tl.tensor, tokens: tl.tensor, h: tl.tensor, values: tl.tensor, S: tl.constexpr
) -> None:
    columns = tl.arange(0, S.width)
    total = load_rows(base, S.heads * S.dim, tokens, h, columns, S) + values
    tl.debug_barrier()  # as in the forward kernel
    store_rows(base, tokens, h, columns, total, S)
