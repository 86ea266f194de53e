"""The forward kernel: a program takes one tile of queries and one head."""

import triton
import triton.language as tl

from lattice_attn.backends.fused.far import end_scores, far_scores, is_behind, is_far
from lattice_attn.backends.fused.operands import (
    LOG2E,
    UNSPECIALISED,
    Operands,
    Sizes,
    columns_of,
    head_index,
    kept,
    load_queries,
    load_rows,
    store_out,
)
from lattice_attn.backends.fused.scores import Queries, pair_of, scores
from lattice_attn.backends.fused.tiles import (
    TILE,
    Tile,
    load_tile,
    ones_in_column,
    program,
    slots_of,
)

NO_SCORE = tl.constexpr(-1e38)  # finite, so that a row that has seen no key yet stays free of NaN


@triton.jit(do_not_specialize=UNSPECIALISED)
def forward_kernel(
    X: Operands, radius: int, widths: int, split: int, before: int, after: int, S: tl.constexpr
) -> None:
    Z = Sizes(radius, widths, split, before, after)
    index, h, chunk = program(S)
    columns = columns_of(chunk, S)
    queries = load_tile(X, index)
    if queries.keys == 0:  # padding, or spans that only have links
        nothing, zeros = tl.zeros([TILE], tl.float32), tl.zeros([TILE, S.width], tl.float32)
        _finish(X, queries, None, h, chunk, nothing + NO_SCORE, nothing, zeros, S)
    else:
        q = Queries(*load_queries(X, queries.tokens, h, columns, S))
        k = load_rows(X.k, X.k_stride, queries.tokens, h, columns, S)  # [keys, width]
        v = load_rows(X.v, X.v_stride, queries.tokens, h, columns, S)
        own = pair_of(X, Z, queries, queries, h, chunk, S)
        s = scores(X, Z, own, q, k, None, None, h, chunk, True, S)  # [queries, keys]
        # Scaling waits for the subtraction, with which it fuses. The scale is never negative.
        to_base_2 = tl.maximum(X.scale * LOG2E, 1e-30)
        peak = tl.maximum(tl.max(s, 1) * to_base_2, NO_SCORE)  # [queries]
        p = tl.exp2(s * to_base_2 - peak[:, None])
        if index >= split:  # the tile is its own only partner
            out = _weigh(X, queries, queries, p, v, None, h, True, S)  # [queries, width]
            _finish(X, queries, None, h, chunk, peak, tl.sum(p, 1), out, S)
        else:
            # Under FourPos, split tiles hold several segments too.
            out = _weigh(X, queries, queries, p, v, None, h, S.fourpos, S)
            total = _sum_as_rounded(p, v.dtype, S)
            if S.far_pairs:
                ahead, behind = end_scores(X, Z, queries, h, S)
            # Hoisting out of a loop over partners would spill registers.
            for other in tl.range(
                queries.first_keys, queries.first_keys + queries.keys - 1, disable_licm=True
            ):
                keys = load_tile(X, other + (other >= index))
                k = load_rows(X.k, X.k_stride, keys.tokens, h, columns, S)
                v = load_rows(X.v, X.v_stride, keys.tokens, h, columns, S)
                end = tl.zeros([TILE], tl.float32)  # a far pair's position scores
                if S.far_pairs and is_far(Z, queries, keys):
                    end = tl.where(is_behind(queries, keys), behind, ahead)
                    s = far_scores(X, Z, queries, keys, q.content, k, None, h, chunk, S)
                else:
                    pair = pair_of(X, Z, queries, keys, h, chunk, S)
                    s = scores(X, Z, pair, q, k, None, None, h, chunk, False, S)
                new_peak = tl.maximum(peak, tl.max(s, 1) * to_base_2 + end)
                p = tl.exp2(s * to_base_2 - (new_peak - end)[:, None])
                decay, peak = tl.exp2(peak - new_peak), new_peak
                total = total * decay + _sum_as_rounded(p, v.dtype, S)
                out = _weigh(X, queries, keys, p, v, out * decay[:, None], h, S.fourpos, S)
            _finish(X, queries, slots_of(queries), h, chunk, peak, total, out, S)


@triton.jit
def _weigh(
    X: Operands,
    queries: Tile,
    keys: Tile,
    p: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    h: tl.tensor,
    SHARED: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`p @ v + out`, after dropout. SHARED says that the tiles may hold several samples."""
    if X.noise is not None:
        p = tl.where(kept(X, queries.tokens[:, None], keys.tokens[None, :], h, S), p, 0.0)
    weights = p.to(v.dtype)
    weighed = tl.dot(weights, v, out, input_precision=S.precision)
    if SHARED and tl.sum(weighed) * 0 != 0:  # a weight of 0 times one sample's infinity spoils all
        is_finite = v * 0 == 0
        weighed = tl.dot(weights, tl.where(is_finite, v, 0.0), out, input_precision=S.precision)
        met = tl.dot(weights, (~is_finite).to(v.dtype), input_precision=S.precision)
        weighed = tl.where(met > 0, float("nan"), weighed)
    return weighed


@triton.jit
def _sum_as_rounded(p: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The backward pass reads a split tile's output, whose weights must sum to 1 as they were
    rounded. Otherwise an offset that the values share would leak into the score gradients.
    """
    return tl.sum(tl.dot(p.to(dtype), ones_in_column(0, dtype), input_precision=S.precision), 1)


@triton.jit
def _finish(
    X: Operands,
    queries: Tile,
    slots: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
) -> None:
    total = tl.where(total == 0, 1.0, total)
    store_out(X, queries.tokens, slots, h, columns_of(chunk, S), out * (X.gain / total)[:, None], S)
    lse = peak + tl.log2(total)
    tl.store(X.lse + head_index(queries.tokens, h, S), lse, (queries.tokens >= 0) & (chunk == 0))
