"""Allocates the outputs and orders the kernels. Nothing here waits for the GPU or autotunes."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lattice_attn._planner import TILE
from lattice_attn.backends import dropout
from lattice_attn.backends.contract import Call, Inputs, Saved
from lattice_attn.backends.fused import links, operands, tuning
from lattice_attn.backends.fused.backward import key_kernel, query_kernel, single_kernel
from lattice_attn.backends.fused.forward import forward_kernel
from lattice_attn.backends.fused.launcher import Launcher, capability_of
from lattice_attn.plans import TilePlan

FIXED_POINT_RANGE = 2.0**61


def allocate(call: Call) -> Saved:
    q = call.q
    extra = q.new_empty(sum(_extra_bytes(call)), dtype=torch.uint8)
    return Saved(q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32), extra)


def _extra_bytes(call: Call) -> tuple[int, int]:
    """For each tile's pairs with itself, and for what rounding took from the split tiles' output.

    Without the latter, an offset that the values share would bias a row's score gradients.
    """
    q, plan = call.q, _plan(call)
    row = q.shape[1] * q.shape[2] * q.element_size()
    return (
        plan.tiles.shape[0] * TILE * TILE if _keeps_pairs(call) else 0,
        plan.split * TILE * row if _keeps_residual(call) else 0,
    )


def forward(call: Call) -> Saved:
    saved, sizes, settings = allocate(call), _sizes(call), _settings(call)
    queries, programs = _links(_plan(call).query_links)
    run = Launcher((_operands(call, saved),), queries[0]).run
    with _on_device_of(call.q):
        run(forward_kernel, _plan(call).tiles.shape[0], settings.forward, *sizes)
        run(links.forward_kernel, programs, settings.links, *queries, *sizes)
    return saved


def backward(call: Call, saved: Saved, d_out: Tensor) -> Inputs:
    gradients = _gradient_buffers(call, d_out)
    sums, sizes, settings = gradients.parameters, _sizes(call), _settings(call)
    queries, programs = _links(_plan(call).query_links)
    keys, key_programs = _links(_plan(call).key_links)
    run = Launcher((_operands(call, saved), gradients), queries[0], keys[0]).run
    with _on_device_of(call.q):
        run(links.share_kernel, programs, settings.links, *queries, *sizes)
        sizes += sums.shape[:2]
        run(query_kernel, _plan(call).split, settings.query, *sizes)
        run(key_kernel, _plan(call).split, settings.key_or_single, *sizes)
        run(
            single_kernel,
            _plan(call).tiles.shape[0] - _plan(call).split,
            settings.key_or_single,
            *sizes,
        )
        run(links.backward_kernel, programs + key_programs, settings.links, *queries, *keys, *sizes)
    total = sums.sum(0) if len(sums) > 1 else sums[0]
    if gradients.fixed_scale is not None:
        total = total / gradients.fixed_scale
    parameters = call.table, call.content_bias, call.position_bias
    d_parameters = (
        None if x is None else rows.view(x.shape).to(x.dtype, copy=True)
        for x, rows in zip(parameters, (total[2:], total[0], total[1]), strict=True)
    )
    return Inputs(gradients.q, gradients.k, gradients.v, *d_parameters)


def _plan(call: Call) -> TilePlan:
    assert call.tiles is not None
    return call.tiles


def _operands(call: Call, saved: Saved) -> operands.Operands:
    plan = _plan(call)
    (q, q_stride), (k, k_stride), (v, v_stride) = map(_by_rows, (call.q, call.k, call.v))
    parameters = (
        None if x is None else x.contiguous()
        for x in (call.table, call.content_bias, call.position_bias, call.noise)
    )
    residual = None
    if _keeps_residual(call):
        residual = saved.extra[_extra_bytes(call)[0] :].view(q.dtype)
    return operands.Operands._make(
        (
            *(q, k, v, q_stride, k_stride, v_stride, *parameters),
            *(dropout.threshold(call.dropout_p), dropout.gain(call.dropout_p), float(call.scale)),
            *(saved.out, saved.by_row, residual, saved.extra if _keeps_pairs(call) else None),
            *(plan.tiles, plan.slots, call.spans, plan.members, plan.width_class),
        )
    )


def _keeps_pairs(call: Call) -> bool:
    return call.for_backward and call.table is not None and not call.fourpos


def _keeps_residual(call: Call) -> bool:
    return call.for_backward and call.q.dtype != torch.float32


def _by_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` with a token's heads side by side, and its stride. Fused QKV needs no copy."""
    _, heads, dim = x.shape
    if x.is_contiguous() or x.stride()[1:] != (dim, 1):
        return x.contiguous(), heads * dim
    return x, x.stride(0)


def _sizes(call: Call) -> tuple[int, ...]:
    radius, widths = (
        (0, 0) if call.table is None else (call.table.shape[-3] // 2, call.table.shape[0])
    )
    return radius, widths, _plan(call).split, call.mask.before, call.mask.after


def _settings(call: Call) -> tuning.Settings:
    q = call.q
    exact = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    mask, is_absmin = call.mask, call.table is not None and not call.fourpos
    variant = call.fourpos, bool(mask.causal), mask.has_window, mask.clips, mask.clips and is_absmin
    facts = q.element_size(), variant, exact, capability_of(q.device)
    return tuning.settings_for(q.shape[1], q.shape[2], *facts, tuning.CHOICES)


def _links(records: Tensor) -> tuple[tuple[Tensor, int], int]:
    """The records with their count, and the programs that they fill."""
    count = records.shape[0]
    return (records, count), -(-count // links.LANES.value)


def _gradient_buffers(call: Call, d_out: Tensor) -> operands.Buffers:
    q, (tokens, heads, dim) = call.q, call.q.shape
    rows = 2 + (0 if call.table is None else call.table.numel() // (heads * dim))
    copies = min(max(tuning.COPIED_ELEMENTS // (rows * heads * dim), 1), tuning.MOST_COPIES)
    fixed = torch.are_deterministic_algorithms_enabled()
    return operands.Buffers(
        *_by_rows(d_out),
        q=q.new_empty(q.shape),
        k=q.new_empty(q.shape),
        v=q.new_empty(q.shape),
        delta=q.new_empty(tokens, heads, 2, dtype=torch.float32),
        far=q.new_empty(tokens, heads, 2, dtype=torch.float32) if call.mask.clips else None,
        parameters=q.new_zeros(
            copies, rows, heads, dim, dtype=torch.int64 if fixed else torch.float32
        ),
        fixed_scale=_fixed_scale(call, d_out) if fixed else None,
    )


def _fixed_scale(call: Call, d_out: Tensor) -> Tensor:
    """A scale under which no parameter's gradient can overflow 64 bits.

    A row's score gradients add up, in magnitude, to at most twice its largest `d_out . v`.
    """
    padding = call.spans[:, 2:3] < 0

    def largest(x: Tensor | None) -> Tensor | float:
        if x is None or not x.numel():
            return 0.0
        norms = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
        return (
            norms.masked_fill(padding, 0)
            if any(x is y for y in (call.q, call.k, call.v, d_out))
            else norms
        ).amax()

    factor = sum(map(largest, (call.q, call.k, call.table, call.position_bias)))
    row = 2 * call.scale * dropout.gain(call.dropout_p) * largest(d_out) * largest(call.v)
    bound = torch.as_tensor(len(d_out) * row * factor, device=d_out.device)
    # An infinite bound must give NaN gradients, which a loss scaler looks for.
    return (FIXED_POINT_RANGE / bound.clamp(min=2.0**-60) + (bound - bound)).float()


def _on_device_of(x: Tensor) -> Any:
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()
