"""Allocates the outputs and orders the kernels. Nothing here waits for the GPU or autotunes."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lattice_attn import dropout
from lattice_attn.call import Call, Gradients, Saved
from lattice_attn.fused import links, operands
from lattice_attn.fused.backward import key_kernel, query_kernel, single_kernel
from lattice_attn.fused.forward import forward_kernel
from lattice_attn.fused.launcher import Launcher
from lattice_attn.layout import TILE

# By bytes per element, the widest chunk of a head that fits 101,376 bytes of shared memory.
# The second is the query kernel's, which holds more operands.
WIDEST = {2: (128, 64), 4: (32, 32)}
MOST_COPIES = 8
COPIED_ELEMENTS = 1 << 22  # a larger table gets fewer copies of its gradient
FIXED_POINT_RANGE = 2.0**61


def allocate(call: Call) -> Saved:
    """The output, each row's log-sum-exp, and what rounding took from the split tiles' output.

    Without the last, an offset that the values share would bias a row's score gradients.
    """
    q = call.q
    residual = q.new_empty(call.split * TILE if _keeps_residual(call) else 0, *q.shape[1:])
    return Saved(q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32), residual)


def forward(call: Call) -> Saved:
    saved, sizes, (tiled, _, linked) = allocate(call), _sizes(call), _shapes(call)
    queries, step, programs = _links(call, call.plan.query_links, "adjacent")
    run = Launcher((_operands(call, saved),), queries[0], call.mask).run
    with _on_device_of(call.q):
        run(forward_kernel, call.plan.tiles.shape[0], tiled, *sizes)
        run(links.forward_kernel, programs, linked, *queries, *sizes, step)
    return saved


def backward(call: Call, saved: Saved, d_out: Tensor) -> Gradients:
    gradients = _gradient_buffers(call, d_out)
    sums, sizes, (tiled, narrow, linked) = gradients.parameters, _sizes(call), _shapes(call)
    queries, step, programs = _links(call, call.plan.query_links, "adjacent")
    keys, key_step, key_programs = _links(call, call.plan.key_links, "interlace")
    run = Launcher((_operands(call, saved), gradients), queries[0], keys[0], call.mask).run
    with _on_device_of(call.q):
        run(links.share_kernel, programs, linked, *queries, *sizes, step)
        sizes += sums.shape[:2]
        run(query_kernel, call.split, narrow, *sizes)
        run(key_kernel, call.split, tiled, *sizes)
        run(single_kernel, call.plan.tiles.shape[0] - call.split, tiled, *sizes)
        arguments = *queries, *keys, *sizes, step, key_step
        run(links.backward_kernel, programs + key_programs, linked, *arguments)
    total = sums.sum(0) if len(sums) > 1 else sums[0]
    if gradients.fixed_scale is not None:
        total = total / gradients.fixed_scale
    parameters = call.table, call.content_bias, call.position_bias
    d_parameters = (
        None if x is None else rows.view(x.shape).to(x.dtype, copy=True)
        for x, rows in zip(parameters, (total[2:], total[0], total[1]), strict=True)
    )
    return Gradients(gradients.q, gradients.k, gradients.v, *d_parameters)


def _operands(call: Call, saved: Saved) -> operands.Operands:
    plan = call.plan
    (q, q_stride), (k, k_stride), (v, v_stride) = map(_by_rows, call[:3])
    parameters = (
        None if x is None else x.contiguous()
        for x in (call.table, call.content_bias, call.position_bias, call.noise)
    )
    residual = saved.extra if _keeps_residual(call) else None
    return operands.Operands._make(
        (
            *(q, k, v, q_stride, k_stride, v_stride, *parameters),
            *(dropout.threshold(call.dropout_p), dropout.gain(call.dropout_p), float(call.scale)),
            *(saved.out, saved.by_row, residual),
            *(plan.tiles, plan.slots, plan.spans, plan.members, plan.width_class),
        )
    )


def _keeps_residual(call: Call) -> bool:
    return call.for_backward and call.q.dtype != torch.float32


def _by_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` with a token's heads side by side, and its stride. Fused QKV needs no copy."""
    _, heads, dim = x.shape
    if x.is_contiguous() or x.stride()[1:] != (dim, 1):
        return x.contiguous(), heads * dim
    return x, x.stride(0)


def _sizes(call: Call) -> tuple[int, ...]:
    if call.table is None:
        return 0, 0, call.split
    return call.table.shape[-3] // 2, call.table.shape[0], call.split


def _shapes(call: Call) -> tuple[operands.Shape, ...]:
    q = call.q
    exact = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    fourpos = call.table is not None and call.table.ndim == 5
    return _cached_shapes(*q.shape[1:], q.element_size(), fourpos, "ieee" if exact else "tf32")


@cache
def _cached_shapes(
    heads: int, dim: int, element_size: int, fourpos: bool, precision: str
) -> tuple[operands.Shape, ...]:
    """For the tile kernels, the query kernel, and the link kernels, which take a head whole."""
    whole = max(triton.next_power_of_2(dim), 16)
    widths = [min(whole, widest) for widest in WIDEST[element_size]]
    if whole > WIDEST[element_size][0]:  # the other chunks' operands need room too
        widths = [min(widths)] * 2
    return tuple(
        operands.Shape._make(
            map(tl.constexpr, (heads, dim, width, -(-dim // width), fourpos, precision))
        )
        for width in (*widths, whole)
    )


def _links(
    call: Call, records: Tensor, mask_with_long_lists: str
) -> tuple[tuple[Tensor, int], int, int]:
    """The records with their count, the partners that one step takes, and the programs needed."""
    step = 16 if call.mask == mask_with_long_lists else 2
    count = records.shape[0]
    return (records, count), step, -(-count * step // links.PAIRS.value)


def _gradient_buffers(call: Call, d_out: Tensor) -> operands.Gradients:
    q, (tokens, heads, dim) = call.q, call.q.shape
    rows = 2 + (0 if call.table is None else call.table.numel() // (heads * dim))
    copies = min(max(COPIED_ELEMENTS // (rows * heads * dim), 1), MOST_COPIES)
    fixed = torch.are_deterministic_algorithms_enabled()
    return operands.Gradients(
        *_by_rows(d_out),
        q=q.new_empty(q.shape),
        k=q.new_empty(q.shape),
        v=q.new_empty(q.shape),
        delta=q.new_empty(tokens, heads, 2, dtype=torch.float32),
        parameters=q.new_zeros(
            copies, rows, heads, dim, dtype=torch.int64 if fixed else torch.float32
        ),
        fixed_scale=_fixed_scale(call, d_out) if fixed else None,
    )


def _fixed_scale(call: Call, d_out: Tensor) -> Tensor:
    """A scale under which no parameter's gradient can overflow 64 bits.

    A row's score gradients add up, in magnitude, to at most twice its largest `d_out . v`.
    """
    padding = call.plan.spans[:, 2:3] < 0

    def largest(x: Tensor | None) -> Tensor | float:
        if x is None or not x.numel():
            return 0.0
        norms = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
        return (
            norms.masked_fill(padding, 0) if any(x is y for y in (*call[:3], d_out)) else norms
        ).amax()

    factor = sum(map(largest, (call.q, call.k, call.table, call.position_bias)))
    row = 2 * abs(call.scale) * dropout.gain(call.dropout_p) * largest(d_out) * largest(call.v)
    bound = torch.as_tensor(len(d_out) * row * factor, device=d_out.device)
    # An infinite bound must give NaN gradients, which a loss scaler looks for.
    return (FIXED_POINT_RANGE / bound.clamp(min=2.0**-60) + (bound - bound)).float()


def _on_device_of(x: Tensor) -> Any:
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()
