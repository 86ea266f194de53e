"""Lattice attention in a model that was built from torch's encoder layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from lattice_attn.layout import Layout
from lattice_attn.multihead import Binding, LatticeMultiheadAttention

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, position: str | None = "absmin", backend: str = "auto") -> Model:
    """Swap the self-attention of every `nn.TransformerEncoderLayer` in `model`, in place.

    The layers keep their weights and key names, and gain a position term that starts at zero.
    Convert before making the optimiser or wrapping in DDP, so that they see the new parameters.
    """
    layers = [m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer)]
    if not layers:
        raise ValueError(f"model ({type(model).__name__}) has no nn.TransformerEncoderLayer")
    # All are built before any is swapped, so that a refusal leaves the model as it was.
    replacements = {
        layer.self_attn: _converted(layer.self_attn, position, backend) for layer in layers
    }
    for layer in layers:
        layer.self_attn = replacements[layer.self_attn]  # type: ignore[assignment]
    for stack in model.modules():
        if isinstance(stack, nn.TransformerEncoder):
            stack.enable_nested_tensor = stack.use_nested_tensor = False
    return model


@contextmanager
def use_layout(model: nn.Module, layout: Layout) -> Iterator[None]:
    """Give `layout` to every `LatticeMultiheadAttention` in `model` while the block runs.

    Activation checkpointing runs the layers again in `backward()`, which must then be in the block.
    """
    binding = Binding(layout)
    before = {m: m.binding for m in model.modules() if isinstance(m, LatticeMultiheadAttention)}
    if not before:
        raise ValueError("model has no lattice attention; call lattice_attn.convert(model) first")
    for module in before:
        module.binding = binding
    try:
        yield
    finally:
        for module, earlier in before.items():
            module.binding = earlier


def _converted(old: nn.Module, position: str | None, backend: str) -> nn.Module:
    if isinstance(old, LatticeMultiheadAttention):
        return old
    if type(old) is not nn.MultiheadAttention:
        raise ValueError(
            f"model has a self_attn of type {type(old).__name__}, which cannot be converted"
        )
    weight = old.out_proj.weight
    new = LatticeMultiheadAttention(
        old.embed_dim,
        old.num_heads,
        old.dropout,
        old.in_proj_bias is not None,
        old.bias_k is not None,
        old.add_zero_attn,
        old.kdim,
        old.vdim,
        old.batch_first,
        weight.device,
        weight.dtype,
        position=position,
        backend=backend,
    )
    new.in_proj_weight, new.in_proj_bias = old.in_proj_weight, old.in_proj_bias
    new.out_proj = old.out_proj
    new.zero_position_term()
    return new.train(old.training)
