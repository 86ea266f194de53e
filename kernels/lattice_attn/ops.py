"""The attention as operators, which autograd, torch.compile and torch.export take whole."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lattice_attn import portable
from lattice_attn.call import Call, Saved
from lattice_attn.layout import Plan

TENSORS = 7  # q, k, v, table, the two biases and the noise lead every argument list
CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? table, Tensor? content_bias, Tensor? position_bias, "
    "Tensor? noise, Tensor[] plan, SymInt split, str mask, float dropout_p, float scale, "
    "bool for_backward, str backend"
)


def attend(call: Call, backend: str) -> Tensor:
    plan = list(call.plan)
    if backend == "triton":
        plan[-1] = call.plan.blocks  # a host tensor among the inputs would turn CUDA graphs off
    return forward_op(*call[:TENSORS], plan, *call[TENSORS + 1 :], backend)[0]


def _unpack(arguments: Sequence[Any]) -> tuple[ModuleType, Call]:
    *values, backend = arguments
    values[TENSORS] = Plan(*values[TENSORS])
    if backend == "torch":
        return portable, Call(*values)
    from lattice_attn.fused import launch  # Triton may be absent, and is slow to import

    return launch, Call(*values)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    backend, call = _unpack(arguments)
    with torch.autocast(call.q.device.type, enabled=False):
        out, by_row, extra = backend.forward(call)
    return out, by_row, extra


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    backend, call = _unpack(arguments)
    out, by_row, extra = backend.allocate(call)
    return out, by_row, extra


def _backward(
    d_out: Tensor, out: Tensor, by_row: Tensor, extra: Tensor, *arguments: Any
) -> list[Tensor]:
    backend, call = _unpack(arguments)
    with torch.autocast(call.q.device.type, enabled=False):
        saved = Saved(out, by_row, extra)
        if not call.for_backward:  # as in a graph that was exported without gradients
            call = call._replace(for_backward=True)
            saved = backend.forward(call)
        gradients = backend.backward(call, saved, d_out)
    return [d.to(x.dtype) for d, x in zip(gradients, arguments, strict=False) if x is not None]


def _backward_shapes(
    d_out: Tensor, out: Tensor, by_row: Tensor, extra: Tensor, *arguments: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[: TENSORS - 1] if x is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS], *inputs[TENSORS])
    ctx.options = inputs[TENSORS + 1 :]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
    out, by_row, extra, *rest = ctx.saved_tensors
    tensors, plan = rest[:TENSORS], rest[TENSORS:]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    found = iter(backward_op(d_out, out, by_row, extra, *tensors, plan, *ctx.options))
    gradients = [None if x is None else next(found) for x in tensors[:-1]]
    return *gradients, None, [None] * len(plan), *[None] * len(ctx.options)


forward_op = torch.library.custom_op(
    "lattice_attn::forward",
    _forward,
    mutates_args=(),
    schema=f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
backward_op = torch.library.custom_op(
    "lattice_attn::backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor out, Tensor by_row, Tensor extra, {CALL_SCHEMA}) -> Tensor[]",
)
forward_op.register_fake(_forward_shapes)
backward_op.register_fake(_backward_shapes)
forward_op.register_autograd(_differentiate, setup_context=_save)
