"""Pairs of tiles so far apart that all their distances are clipped to one end of the table.

A query then has the same position score for every key, so the pair needs no window or gather.
"""

import triton
import triton.language as tl

from lattice_attn.backends.fused.operands import (
    LOG2E,
    Buffers,
    Operands,
    Sizes,
    accumulate,
    columns_of,
    load_queries,
)
from lattice_attn.backends.fused.scores import content_scores, masked_on_edge
from lattice_attn.backends.fused.tiles import TILE, Tile


@triton.jit
def is_far(Z: Sizes, queries: Tile, keys: Tile) -> tl.tensor:
    return (queries.low - keys.high >= Z.radius) | (keys.low - queries.high >= Z.radius)


@triton.jit
def is_behind(queries: Tile, keys: Tile) -> tl.tensor:
    """For a far pair, whether its distances are positive."""
    return queries.low >= keys.high


@triton.jit
def end_scores(
    X: Operands, Z: Sizes, queries: Tile, h: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`[queries]` in base 2: against the table's first row, and against its last."""
    first, last = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for chunk in tl.static_range(S.chunks):
        columns = columns_of(chunk, S)
        position_q = load_queries(X, queries.tokens, h, columns, S)[1].to(tl.float32)
        first += tl.sum(position_q * _load_row(X, 0, h, columns, S), 1)
        last += tl.sum(position_q * _load_row(X, 2 * Z.radius, h, columns, S), 1)
    return first * (X.scale * LOG2E), last * (X.scale * LOG2E)


@triton.jit
def far_scores(
    X: Operands,
    Z: Sizes,
    queries: Tile,
    keys: Tile,
    content_q: tl.tensor,
    k: tl.tensor,
    lse: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """As `scores`. The caller takes each query's position score off `lse`."""
    total = content_scores(X, queries, keys, content_q, k, None, lse, h, chunk, S)
    return masked_on_edge(Z, queries, keys, total, S)


@triton.jit
def end_backward(
    X: Operands,
    G: Buffers,
    sums: tl.tensor,
    row: tl.tensor,
    ds_sums: tl.tensor,
    position_q: tl.tensor,
    h: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Add to that row's gradient, from each query's sum of ds. Returns the position query's."""
    columns = columns_of(chunk, S)
    at = sums + (2 + tl.cast(row, tl.int64)) * (S.heads * S.dim) + h * S.dim + columns
    accumulate(G, at, tl.sum(ds_sums[:, None] * position_q, 0), columns < S.dim)
    return ds_sums[:, None] * _load_row(X, row, h, columns, S)


@triton.jit
def _load_row(
    X: Operands, row: tl.tensor, h: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    at = X.table + tl.cast(row, tl.int64) * (S.heads * S.dim) + h * S.dim + columns
    return tl.load(at, columns < S.dim, 0.0).to(tl.float32)[None, :]


@triton.jit
def held_by_rows(x: tl.tensor, operand: tl.tensor) -> tl.tensor:
    """`x[TILE]`, spread over the threads as a product's rows are. Inside a branch of a loop, Triton
    would move it there anew at every step."""
    zeros = tl.dot(tl.zeros([TILE, 16], operand.dtype), tl.zeros([16, 16], operand.dtype))
    return tl.max(zeros + x[:, None], 1)
