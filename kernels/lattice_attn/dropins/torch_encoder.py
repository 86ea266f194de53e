"""Lattice attention in a model that was built from torch's encoder layers."""

from collections.abc import Callable

from torch import nn

from lattice_attn.dropins.multihead import LatticeMultiheadAttention
from lattice_attn.torch_private import move_hooks


def prepare(model: nn.Module, position: str | None, backend: str) -> list[Callable[[], None]]:
    """The changes that convert `model`. Nothing has changed yet if one is refused."""
    layers = [m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer)]
    new = {layer.self_attn: _converted(layer.self_attn, position, backend) for layer in layers}

    def change() -> None:
        for layer in layers:
            layer.self_attn = new[layer.self_attn]  # type: ignore[assignment]
        for stack in model.modules():
            if isinstance(stack, nn.TransformerEncoder):
                stack.enable_nested_tensor = stack.use_nested_tensor = False

    return [change] if layers else []


def _converted(old: nn.Module, position: str | None, backend: str) -> nn.Module:
    if isinstance(old, LatticeMultiheadAttention):
        return old
    if not isinstance(getattr(old, "in_proj_weight", None), nn.Parameter | None):
        raise ValueError(
            "model has a self_attn whose in_proj_weight is pruned or reparametrised; convert the "
            "model first, and do that afterwards"
        )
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
    if new.positions is not None:
        new.positions.start_at_zero()
    move_hooks(old, new)
    return new.train(old.training)
