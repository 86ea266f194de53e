"""The backends under autograd, and as operators that torch.compile and torch.export take whole."""

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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
    if torch.compiler.is_compiling() or type(call.q) is not Tensor or call.q.is_meta:
        plan = list(call.plan)
        if backend == "triton":
            plan[-1] = call.plan.blocks  # a host tensor among the inputs would turn CUDA graphs off
        return forward_op(*call[:TENSORS], plan, *call[TENSORS + 1 :], backend)[0]
    # The dispatcher would cost a small batch more time than its kernels take.
    return (Eager.apply if call.for_backward else _forward)(*call, backend)[0]


@cache
def _module_of(backend: str) -> ModuleType:
    if backend == "torch":
        return portable
    from lattice_attn.fused import passes  # Triton may be absent, and is slow to import

    return passes


def _unpack(arguments: Sequence[Any]) -> tuple[ModuleType, Call]:
    *values, backend = arguments
    values[TENSORS] = Plan._make(values[TENSORS])
    return _module_of(backend), Call._make(values)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    backend, call = _unpack(arguments)
    return tuple(backend.forward(call))


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    backend, call = _unpack(arguments)
    return tuple(backend.allocate(call))


def _backward(
    d_out: Tensor, out: Tensor, by_row: Tensor, extra: Tensor, *arguments: Any
) -> list[Tensor]:
    backend, call = _unpack(arguments)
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


def _gradients(
    ctx: Any, d_out: Tensor | None, backward: Callable[..., list[Tensor]]
) -> list[Tensor | None]:
    """One for each of the leading tensors."""
    if d_out is None:
        return [None] * TENSORS
    out, by_row, extra, *rest = ctx.saved_tensors
    tensors, plan = rest[:TENSORS], rest[TENSORS:]
    found = iter(backward(d_out, out, by_row, extra, *tensors, plan, *ctx.options))
    return [*(None if x is None else next(found) for x in tensors[:-1]), None]


def _differentiate(ctx: Any, d_out: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
    plan = [None] * len(Plan._fields)
    return *_gradients(ctx, d_out, backward_op), plan, *[None] * len(ctx.options)


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        output = _forward(*arguments)
        _save(ctx, arguments, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
        return *_gradients(ctx, d_out, _backward), None, *[None] * len(ctx.options)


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
