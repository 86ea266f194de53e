"""The backends under autograd, and as operators that torch.compile and torch.export take whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lattice_attn.backends.choice import backend_named
from lattice_attn.backends.contract import Call, Inputs, Saved
from lattice_attn.masks import Mask
from lattice_attn.plans import TilePlan

# The fields of `Call`, and then the backend's name.
CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? table, Tensor? content_bias, Tensor? position_bias, "
    "Tensor? noise, Tensor spans, Tensor[] tiles, SymInt[] mask, bool fourpos, float dropout_p, "
    "float scale, bool for_backward, str backend"
)


def attend(call: Call, backend: str) -> Tensor:
    if torch.compiler.is_compiling() or type(call.q) is not Tensor or call.q.is_meta:
        return forward_op(*for_operator(call), backend)[0]
    # The dispatcher would cost a small batch more time than its kernels take.
    if call.for_backward:
        return Eager.apply(call, backend, *call.inputs)
    return backend_named(backend).forward(call).out


def for_operator(call: Call) -> list[Any]:
    lists = {
        "tiles": list(call.tiles or ()),
        "mask": [int(x) if isinstance(x, bool) else x for x in call.mask],
    }
    return [lists.get(name, value) for name, value in zip(Call._fields, call, strict=True)]


def _from_operator(arguments: Sequence[Any]) -> tuple[Call, str]:
    *values, backend = arguments
    call = Call._make(values)
    tiles = TilePlan._make(call.tiles) if call.tiles else None
    return call._replace(tiles=tiles, mask=Mask._make(call.mask)), backend


def _backward(call: Call, backend: str, saved: Saved, d_out: Tensor) -> list[Tensor]:
    """A gradient for each input that is not None."""
    if not call.for_backward:  # as in a graph that was exported without gradients
        call = call._replace(for_backward=True)
        saved = backend_named(backend).forward(call)
    gradients = backend_named(backend).backward(call, saved, d_out)
    return [
        d.to(x.dtype)
        for d, x in zip(gradients, call.inputs, strict=True)
        if x is not None and d is not None
    ]


def _save(ctx: Any, call: Call, backend: str, saved: Sequence[Tensor]) -> None:
    """Tensors go through autograd, so that activation checkpointing can drop them."""
    ctx.tensor_fields = [
        name for name, x in zip(Call._fields, call, strict=True) if isinstance(x, Tensor)
    ]
    ctx.save_for_backward(
        *saved, *(getattr(call, name) for name in ctx.tensor_fields), *(call.tiles or ())
    )
    ctx.call, ctx.backend = call._replace(**dict.fromkeys([*ctx.tensor_fields, "tiles"])), backend  # type: ignore[arg-type]
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, d_out: Tensor | None, backward: Callable[[Call, str, Saved, Tensor], list[Tensor]]
) -> list[Tensor | None]:
    """One for each field of `Inputs`."""
    if d_out is None:
        return [None] * len(Inputs._fields)
    out, by_row, extra, *rest = ctx.saved_tensors
    tiles = rest[len(ctx.tensor_fields) :]
    tensors = dict(zip(ctx.tensor_fields, rest, strict=False))
    call = ctx.call._replace(**tensors, tiles=TilePlan._make(tiles) if tiles else None)
    found = iter(backward(call, ctx.backend, Saved(out, by_row, extra), d_out))
    return [None if x is None else next(found) for x in call.inputs]


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, backend: str, *_inputs: Tensor | None) -> Tensor:
        saved = backend_named(backend).forward(call)
        _save(ctx, call, backend, saved)
        return saved.out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, d_out, _backward)


@torch.library.custom_op(
    "lattice_attn::forward", mutates_args=(), schema=f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
def forward_op(*arguments: Any) -> tuple[Tensor, ...]:
    call, backend = _from_operator(arguments)
    return tuple(backend_named(backend).forward(call))


@forward_op.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call, backend = _from_operator(arguments)
    return tuple(backend_named(backend).allocate(call))


@torch.library.custom_op(
    "lattice_attn::backward",
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor[] saved, {CALL_SCHEMA}) -> Tensor[]",
)
def backward_op(d_out: Tensor, saved: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    return _backward(*_from_operator(arguments), Saved._make(saved), d_out)


@backward_op.register_fake
def _backward_shapes(d_out: Tensor, saved: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _from_operator(arguments)[0].inputs if x is not None]


def _set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, *_from_operator(inputs), output)
    ctx.mark_non_differentiable(*output[1:])
    # Autograd wants a list of gradients for a list of tensors, and takes an empty list for one.
    ctx.none_for_the_rest = [
        [None] * len(x) if isinstance(x, list) and all(map(torch.is_tensor, x)) else None
        for x in inputs[len(Inputs._fields) :]
    ]


def _differentiate(ctx: Any, d_out: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
    def backward(call: Call, backend: str, saved: Saved, d_out: Tensor) -> list[Tensor]:
        return backward_op(d_out, list(saved), *for_operator(call), backend)

    return *_gradients(ctx, d_out, backward), *ctx.none_for_the_rest


forward_op.register_autograd(_differentiate, setup_context=_set_up)
