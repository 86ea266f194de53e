"""The backward kernels.

A tile's scores against itself are worked out once, for all its gradients. That is all there is to a
single tile. A split tile meets its other partners twice: as queries, and then as keys.
"""

import triton
import triton.language as tl

from lattice_attn.backends.fused.far import (
    end_backward,
    end_scores,
    far_scores,
    held_by_rows,
    is_behind,
    is_far,
)
from lattice_attn.backends.fused.operands import (
    UNSPECIALISED,
    Buffers,
    Operands,
    Sizes,
    accumulate,
    addresses,
    columns_of,
    copy_for,
    head_index,
    kept,
    load_out,
    load_queries,
    load_rows,
    store_rows,
    within,
)
from lattice_attn.backends.fused.own_pairs import load_own_pairs
from lattice_attn.backends.fused.position_gradient import position_backward
from lattice_attn.backends.fused.scores import Pair, Queries, pair_of, scores
from lattice_attn.backends.fused.tiles import (
    HAS_LINKS,
    TILE,
    Tile,
    field_of,
    load_tile,
    ones_in_column,
    program,
    slots_of,
)


@triton.jit(do_not_specialize=UNSPECIALISED)
def single_kernel(
    X: Operands,
    G: Buffers,
    radius: int,
    widths: int,
    split: int,
    before: int,
    after: int,
    copies: int,
    copy_rows: int,
    S: tl.constexpr,
) -> None:
    Z = Sizes(radius, widths, split, before, after)
    index, h, chunk = program(S)
    columns = columns_of(chunk, S)
    tile = load_tile(X, split + index)
    zeros = tl.zeros([TILE, S.width], tl.float32)
    if tile.keys == 0:  # padding, or spans that only have links
        store_rows(G.q, tile.tokens, h, columns, zeros, S)
        store_rows(G.k, tile.tokens, h, columns, zeros, S)
        store_rows(G.v, tile.tokens, h, columns, zeros, S)
        at, has_links = G.delta + 2 * head_index(tile.tokens, h, S), field_of(tile, HAS_LINKS) != 0
        tl.store(at, tl.load(at + 1, has_links), has_links & (chunk == 0))
    else:
        q = Queries(*load_queries(X, tile.tokens, h, columns, S))
        d_out = load_rows(G.out, G.out_stride, tile.tokens, h, columns, S)
        sums = copy_for(G, index, copies, copy_rows, S)
        _with_itself(X, Z, G, sums, tile, q, d_out, None, zeros, zeros, h, chunk, S)


@triton.jit(do_not_specialize=UNSPECIALISED)
def query_kernel(
    X: Operands,
    G: Buffers,
    radius: int,
    widths: int,
    split: int,
    before: int,
    after: int,
    copies: int,
    copy_rows: int,
    S: tl.constexpr,
) -> None:
    Z = Sizes(radius, widths, split, before, after)
    index, h, chunk = program(S)
    columns = columns_of(chunk, S)
    queries = load_tile(X, index)
    q = Queries(*load_queries(X, queries.tokens, h, columns, S))
    d_out = load_rows(G.out, G.out_stride, queries.tokens, h, columns, S)  # [queries, width]
    lse, live = _load_lse(X, queries, h, S), queries.tokens >= 0
    delta = tl.zeros([TILE], tl.float32)
    for part in tl.static_range(S.chunks):
        some = columns_of(part, S)
        out = load_out(X, queries.tokens, tl.where(live, slots_of(queries), -1), h, some, S)
        delta += tl.sum(out * load_rows(G.out, G.out_stride, queries.tokens, h, some, S), 1)
    tl.store(G.delta + 2 * head_index(queries.tokens, h, S), delta, live & (chunk == 0))
    sums = copy_for(G, index, copies, copy_rows, S)
    d_content = tl.zeros([TILE, S.width], tl.float32)  # the gradients of q + u and of q + v
    d_position = tl.zeros([TILE, S.width], tl.float32)
    if S.far_pairs:
        ahead, behind = end_scores(X, Z, queries, h, S)
        tl.store(G.far + 2 * head_index(queries.tokens, h, S), ahead, live & (chunk == 0))
        tl.store(G.far + 2 * head_index(queries.tokens, h, S) + 1, behind, live & (chunk == 0))
        d_ahead, d_behind = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
        delta = held_by_rows(delta, q.content)
    for other in tl.range(
        queries.first_keys, queries.first_keys + queries.keys - 1, disable_licm=True
    ):
        keys = load_tile(X, other + (other >= index))
        k = load_rows(X.k, X.k_stride, keys.tokens, h, columns, S)  # [keys, width]
        v = load_rows(X.v, X.v_stride, keys.tokens, h, columns, S)
        if S.far_pairs and is_far(Z, queries, keys):
            less = lse - tl.where(is_behind(queries, keys), behind, ahead)
            p = tl.exp2(far_scores(X, Z, queries, keys, q.content, k, less, h, chunk, S))
            dp = _through_values(X, G, queries, keys, p, d_out, v, h, chunk, S)[1]
            ds = _score_gradients(X, p, dp, delta)
            d_content = tl.dot(ds.to(k.dtype), k, d_content, input_precision=S.precision)
            d_end = tl.sum(ds, 1)
            d_ahead += tl.where(is_behind(queries, keys), 0.0, d_end)
            d_behind += tl.where(is_behind(queries, keys), d_end, 0.0)
        else:
            pair = pair_of(X, Z, queries, keys, h, chunk, S)
            p = tl.exp2(scores(X, Z, pair, q, k, lse, None, h, chunk, False, S))  # [queries, keys]
            dp = _through_values(X, G, queries, keys, p, d_out, v, h, chunk, S)[1]
            ds = _score_gradients(X, p, dp, delta)
            d_content = tl.dot(ds.to(k.dtype), k, d_content, input_precision=S.precision)
            if X.table is not None:
                d_position = position_backward(
                    X, Z, G, sums, pair, None, ds, q.position, d_position, h, chunk, False, S
                )
    if S.far_pairs:
        d_position += end_backward(X, G, sums, 0, d_ahead, q.position, h, chunk, S)
        d_position += end_backward(X, G, sums, 2 * radius, d_behind, q.position, h, chunk, S)
    _with_itself(X, Z, G, sums, queries, q, d_out, delta, d_content, d_position, h, chunk, S)


@triton.jit(do_not_specialize=UNSPECIALISED)
def key_kernel(
    X: Operands,
    G: Buffers,
    radius: int,
    widths: int,
    split: int,
    before: int,
    after: int,
    copies: int,
    copy_rows: int,
    S: tl.constexpr,
) -> None:
    Z = Sizes(radius, widths, split, before, after)
    index, h, chunk = program(S)
    columns = columns_of(chunk, S)
    keys = load_tile(X, index)
    k = load_rows(X.k, X.k_stride, keys.tokens, h, columns, S)
    v = load_rows(X.v, X.v_stride, keys.tokens, h, columns, S)
    dk = load_rows(G.k, S.heads * S.dim, keys.tokens, h, columns, S).to(tl.float32)
    dv = load_rows(G.v, S.heads * S.dim, keys.tokens, h, columns, S).to(tl.float32)
    for other in tl.range(
        keys.first_queries, keys.first_queries + keys.queries - 1, disable_licm=True
    ):
        queries = load_tile(X, other + (other >= index))
        d_out = load_rows(G.out, G.out_stride, queries.tokens, h, columns, S)  # [queries, width]
        q = Queries(*load_queries(X, queries.tokens, h, columns, S))
        at, live = 2 * head_index(queries.tokens, h, S), queries.tokens >= 0
        lse = _load_lse(X, queries, h, S)
        delta = tl.load(G.delta + at, live, 0.0)
        if S.far_pairs and is_far(Z, queries, keys):
            less = lse - tl.load(G.far + at + is_behind(queries, keys), live, 0.0)
            s = far_scores(X, Z, queries, keys, q.content, k, less, h, chunk, S)
        else:
            s = scores(
                X, Z, pair_of(X, Z, queries, keys, h, chunk, S), q, k, lse, None, h, chunk, False, S
            )
        p = tl.exp2(s)  # [queries, keys]
        dropped, dp = _through_values(X, G, queries, keys, p, d_out, v, h, chunk, S)
        ds = _score_gradients(X, p, dp, delta)
        dk, dv = _transposed_dots(ds, q.content, dk, dropped, d_out, dv, S)
    store_rows(G.k, keys.tokens, h, columns, dk, S)
    store_rows(G.v, keys.tokens, h, columns, dv, S)


@triton.jit
def _with_itself(
    X: Operands,
    Z: Sizes,
    G: Buffers,
    sums: tl.tensor,
    tile: Tile,
    q: Queries,
    d_out: tl.tensor,
    delta: tl.tensor,
    d_content: tl.tensor,
    d_position: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Add the tile's pair with itself, and store all gradients. A single tile has no delta yet."""
    columns = columns_of(chunk, S)
    k = load_rows(X.k, X.k_stride, tile.tokens, h, columns, S)
    v = load_rows(X.v, X.v_stride, tile.tokens, h, columns, S)
    lse = _load_lse(X, tile, h, S)
    at = G.delta + 2 * head_index(tile.tokens, h, S)
    if delta is None:
        has_links = field_of(tile, HAS_LINKS) != 0
        links_share = tl.load(at + 1, has_links, 0.0)
    known = None if X.own_pairs is None else load_own_pairs(X, tile)
    own = pair_of(X, Z, tile, tile, h, chunk, S)
    p = tl.exp2(scores(X, Z, own, q, k, lse, known, h, chunk, True, S))  # [queries, keys]
    dropped, dp = _through_values(X, G, tile, tile, p, d_out, v, h, chunk, S)
    if delta is None:
        delta = links_share + tl.sum(p * dp, 1)
        tl.store(at, delta, has_links & (chunk == 0))
    ds = _score_gradients(X, p, dp, delta)
    dk, dv = _transposed_dots(ds, q.content, None, dropped, d_out, None, S)
    store_rows(G.k, tile.tokens, h, columns, dk, S)
    store_rows(G.v, tile.tokens, h, columns, dv, S)
    d_content = tl.dot(ds.to(k.dtype), k, d_content, input_precision=S.precision)
    if X.table is not None:
        # With a wide head, shared memory has had no room to keep this.
        position_q = load_queries(X, tile.tokens, h, columns, S)[1] if S.width > 64 else q.position
        tile = load_tile(X, tile.index)  # reading it again spills less than holding it
        own = Pair(tile, tile, own.centre, own.first, own.count, own.lower, own.upper)
        d_position = position_backward(
            X, Z, G, sums, own, known, ds, position_q, d_position, h, chunk, True, S
        )
    _finish_queries(X, G, sums, tile, h, columns, d_content, d_position, S)


@triton.jit
def _finish_queries(
    X: Operands,
    G: Buffers,
    sums: tl.tensor,
    queries: Tile,
    h: tl.tensor,
    columns: tl.tensor,
    d_content: tl.tensor,
    d_position: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Store q's gradient. Those of u and v are the column sums of its two parts."""
    store_rows(G.q, queries.tokens, h, columns, d_content + d_position, S)
    if X.content_bias is not None or X.position_bias is not None:
        # Products put each sum in its row of `sums`. `tl.sum` would take a hundred shuffles.
        dtype: tl.constexpr = X.q.dtype.element_ty
        rows = tl.arange(0, 16)
        first, second = ones_in_column(0, dtype), ones_in_column(1, dtype)
        du, dv = _transposed_dots(d_content, first, None, d_position, second, None, S)
        at = addresses(sums, S.heads * S.dim, rows, h, columns, S)
        accumulate(G, at, tl.trans(du + dv), within(rows < 2, columns, S))


@triton.jit
def _load_lse(X: Operands, queries: Tile, h: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(X.lse + head_index(queries.tokens, h, S), queries.tokens >= 0, float("inf"))


@triton.jit
def _through_values(
    X: Operands,
    G: Buffers,
    queries: Tile,
    keys: Tile,
    p: tl.tensor,
    d_out: tl.tensor,
    v: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights after dropout, and the gradient of the weights before it."""
    dp = tl.dot(d_out, tl.trans(v), input_precision=S.precision)
    if S.chunks > 1:
        for step in range(1, S.chunks):
            columns = columns_of((chunk + step) % S.chunks, S)
            other_d_out = load_rows(G.out, G.out_stride, queries.tokens, h, columns, S)
            other_v = load_rows(X.v, X.v_stride, keys.tokens, h, columns, S)
            dp = tl.dot(other_d_out, tl.trans(other_v), dp, input_precision=S.precision)
    if X.noise is not None:
        gain = tl.where(kept(X, queries.tokens[:, None], keys.tokens[None, :], h, S), X.gain, 0.0)
        p, dp = p * gain, dp * gain
    return p.to(v.dtype), dp


@triton.jit
def _score_gradients(X: Operands, p: tl.tensor, dp: tl.tensor, delta: tl.tensor) -> tl.tensor:
    return p * (dp * X.scale - (delta * X.scale)[:, None])


@triton.jit
def _transposed_dots(
    a: tl.tensor,
    a_by: tl.tensor,
    a_total: tl.tensor,
    b: tl.tensor,
    b_by: tl.tensor,
    b_total: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`a.T @ a_by + a_total`, and so for `b`. Transposed together, they share their barriers."""
    a, b = tl.trans(a.to(a_by.dtype)), tl.trans(b.to(b_by.dtype))
    a_total = tl.dot(a, a_by, a_total, input_precision=S.precision)
    return a_total, tl.dot(b, b_by, b_total, input_precision=S.precision)
