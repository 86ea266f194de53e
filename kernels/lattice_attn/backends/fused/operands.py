"""What every kernel is given, and how it reads and writes rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lattice_attn.backends.fused import paired

UNSPECIALISED = ["radius", "widths", "split", "before", "after", "copies", "copy_rows"]
LOG2E = tl.constexpr(1.4426950408889634)


class Shape(NamedTuple):
    """Fixed when a kernel compiles. Nothing here depends on the batch."""

    heads: tl.constexpr
    dim: tl.constexpr
    width: tl.constexpr  # how much of `dim` one program writes; a power of two
    chunks: tl.constexpr  # programs for each tile and head
    program_heads: tl.constexpr  # that one program takes
    fourpos: tl.constexpr
    causal: tl.constexpr
    windowed: tl.constexpr
    clipped: tl.constexpr  # whether distances past the ends of the table count as those ends
    far_pairs: tl.constexpr  # whether far.py takes the pairs of tiles that lie past those ends
    paired: tl.constexpr  # whether the instructions of paired.py can be used
    precision: tl.constexpr  # of float32 products


class Operands(NamedTuple):
    """An absent table, bias or noise is None, and its code is compiled out."""

    q: Any
    k: Any
    v: Any
    q_stride: Any
    k_stride: Any
    v_stride: Any
    table: Any
    content_bias: Any
    position_bias: Any
    noise: Any
    threshold: Any
    gain: Any
    scale: Any
    out: Any
    lse: Any  # in base 2
    residual: Any  # by slot, for the split tiles
    own_pairs: Any  # [tiles, TILE * TILE] bytes: what the forward pass found for a tile with itself
    tiles: Any
    slots: Any
    spans: Any
    members: Any
    width_class: Any


class Sizes(NamedTuple):
    """These change with the batch, so kernels take them unspecialised and group them inside."""

    radius: Any
    widths: Any
    split: Any
    before: Any  # the mask's window
    after: Any


class Buffers(NamedTuple):
    out: Any
    out_stride: Any
    q: Any
    k: Any
    v: Any
    delta: Any  # [tokens, heads, 2]: a row's sum of p * dp, and its links' share of that
    far: Any  # [tokens, heads, 2] under `far_pairs`: a row's scores against the ends of the table
    # [copies, 2 + table rows, heads, dim]: the two biases, then the table. Programs spread their
    # atomics over the copies.
    parameters: Any
    # With this, sums are whole multiples of 1 / *fixed_scale, so their order cannot matter.
    fixed_scale: Any


@triton.jit
def columns_of(chunk: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return chunk * S.width + tl.arange(0, S.width)


@triton.jit
def within(live: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The mask of a block of rows, with `columns` as its last axis."""
    mask = tl.expand_dims(live, -1)
    if S.dim != S.width * S.chunks:
        mask = mask & (columns < S.dim)
    return mask


@triton.jit
def addresses(
    base: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    h: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    if len(h.shape) > 0:  # several heads
        h = tl.expand_dims(h, -1)
    return (base + (h * S.dim + columns)) + tl.expand_dims(rows.to(tl.int64) * stride, -1)


@triton.jit
def _unsigned(x: tl.tensor) -> tl.tensor:
    """The product of two such numbers takes one instruction, where signed ones take four."""
    x = x + tl.zeros([], tl.int32)  # it may be a constant
    return x.to(tl.uint32) if x.dtype == tl.int32 else x


@triton.jit
def load_rows(
    base: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    h: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Head `h` of these rows, and zeros where a row is negative."""
    return tl.load(
        addresses(base, _unsigned(stride), _unsigned(rows), h, columns, S),
        within(rows >= 0, columns, S),
        0.0,
    )


@triton.jit
def store_rows(
    base: tl.tensor,
    rows: tl.tensor,
    h: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    S: tl.constexpr,
) -> None:
    at = addresses(base, S.heads * S.dim, rows, h, columns, S)
    tl.store(at, values, within(rows >= 0, columns, S))


@triton.jit
def head_index(tokens: tl.tensor, h: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Places in a `[tokens, heads]` tensor."""
    return tokens.to(tl.int64) * S.heads + h


@triton.jit
def load_queries(
    X: Operands, tokens: tl.tensor, h: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """q + u, which meets the keys, and q + v, which meets the table."""
    q = load_rows(X.q, X.q_stride, tokens, h, columns, S)
    return _biased(q, X.content_bias, h, columns, S), _biased(q, X.position_bias, h, columns, S)


@triton.jit
def _biased(
    q: tl.tensor, bias: tl.tensor, h: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        if len(h.shape) > 0:
            h = tl.expand_dims(h, -1)
        row = tl.load(bias + h * S.dim + columns, columns < S.dim, 0.0).to(q.dtype)
        q = paired.add(q, row, S)
    return q


@triton.jit
def load_out(
    X: Operands,
    tokens: tl.tensor,
    slots: tl.tensor,
    h: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The output in float32, with what rounding took from it wherever a slot is given."""
    out = load_rows(X.out, S.heads * S.dim, tokens, h, columns, S).to(tl.float32)
    if X.residual is not None and slots is not None:
        out += load_rows(X.residual, S.heads * S.dim, slots, h, columns, S).to(tl.float32)
    return out


@triton.jit
def store_out(
    X: Operands,
    tokens: tl.tensor,
    slots: tl.tensor,
    h: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
) -> None:
    rounded = out.to(X.out.dtype.element_ty)
    store_rows(X.out, tokens, h, columns, rounded, S)
    if X.residual is not None and slots is not None:
        store_rows(X.residual, slots, h, columns, out - rounded.to(tl.float32), S)


@triton.jit
def centre_row(
    Z: Sizes, query_class: tl.tensor, key_class: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The table's row for distance 0 between spans of these widths."""
    row = tl.cast(Z.radius, tl.int64)
    if S.fourpos:
        row = row + (query_class * Z.widths + key_class) * (2 * row + 1)
    return row


@triton.jit
def table_addresses(
    base: tl.tensor,
    Z: Sizes,
    centre: tl.tensor,
    origin: tl.tensor,
    steps: tl.tensor,
    h: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Of the distances `origin + steps`, in the table or in its gradient."""
    if S.clipped or S.windowed:  # a window's tiles also hold pairs that are too far apart to see
        origin, steps = 0, clip(Z, origin + steps)
    return addresses(
        base + (centre + origin) * (S.heads * S.dim), S.heads * S.dim, steps, h, columns, S
    )


@triton.jit
def clip(Z: Sizes, distance: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(distance, -Z.radius), Z.radius)


@triton.jit
def in_reach(
    Z: Sizes,
    q_head: tl.tensor,
    q_tail: tl.tensor,
    k_head: tl.tensor,
    k_tail: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """As `Mask.is_in_reach`."""
    seen = True
    if S.windowed:
        seen = (k_head >= q_head - Z.before) & (k_head <= q_head + Z.after)
    if S.causal:
        seen = seen & (k_tail <= q_tail)
    return seen


@triton.jit
def nearer_end(
    q_head: tl.tensor, q_tail: tl.tensor, k_head: tl.tensor, k_tail: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Twice the way from the key's nearer end to the query's middle, and whether that is its tail.

    The doubling keeps the middle whole. AbsMin measures from that end to the query's tail if the
    way is negative, and else to its head. Heads win ties.
    """
    middle, extent = q_head + q_tail, q_tail - q_head
    from_head, from_tail = k_head * -2 + middle, k_tail * -2 + middle
    to_tail = tl.abs(tl.abs(from_tail) - extent) < tl.abs(tl.abs(from_head) - extent)
    return tl.where(to_tail, from_tail, from_head), to_tail


@triton.jit
def kept(
    X: Operands, queries: tl.tensor, keys: tl.tensor, h: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Which pairs survive dropout, as in backends/dropout.py. The tokens must broadcast."""
    query_noise = tl.load(X.noise + 2 * head_index(queries, h, S), queries >= 0, 0)
    key_noise = tl.load(X.noise + 2 * head_index(keys, h, S) + 1, keys >= 0, 0)
    return tl.mul(query_noise, key_noise, sanitize_overflow=False) > X.threshold


@triton.jit
def accumulate(G: Buffers, at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Add to the parameters' gradients."""
    if G.fixed_scale is not None:
        values = (values * tl.load(G.fixed_scale)).to(tl.int64)
    tl.atomic_add(at, values, mask, sem="relaxed")


@triton.jit
def copy_for(
    G: Buffers, index: tl.tensor, copies: tl.tensor, copy_rows: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The copy of the parameters' gradients that this program adds to."""
    return G.parameters + tl.cast(index % copies * copy_rows, tl.int64) * (S.heads * S.dim)
