"""What the text and the speech encoders share: their calls, on `[batch, n, ...]`."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from lattice_attn.attention import lattice_attention, lattice_attention_with_weights
from lattice_attn.layout import Layout
from lattice_attn.torch_private import is_exporting


class CallHook:
    """A forward pre-hook that sees every argument by name, and changes them in `adjust`."""

    def __init__(self, module: nn.Module) -> None:
        self._names = list(inspect.signature(module.forward).parameters)
        module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(
        self, module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        named = dict(zip(self._names, arguments, strict=False)) | named
        self.adjust(module, named)
        return (), named

    def adjust(self, module: Any, named: dict[str, Any]) -> None:
        raise NotImplementedError


def padding_of(attention_mask: Tensor | None) -> Tensor | None:
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}, and an extra bias is not "
            "supported: it may only mark padding, and the layout decides what a token sees"
        )
    return None if attention_mask is None else attention_mask == 0


@torch.compiler.disable
def plain_layout(
    batch: int, n: int, padding: Tensor | None, device: torch.device, **options: Any
) -> Layout:
    if is_exporting():
        raise RuntimeError("a layout cannot be planned while exporting; pass layout= as an input")
    return Layout.sequence(batch, n, padding, **options).to(device)


def attend(
    qkv: tuple[Tensor, ...],
    table: Tensor | None,
    biases: tuple[Tensor | None, Tensor | None],
    dropout_p: float,
    scale: float | None,
    backend: str,
    named: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """On `[batch, n, heads, dim]`. `named` has the layout, among what transformers passes down."""
    layout = named.get("layout")
    if layout is None:
        raise RuntimeError(
            "no layout reached the attention: call the model itself, not its forward or its layers"
        )
    q, k, v = (x.flatten(0, 1) for x in qkv)
    arguments = q, k, v, table, layout, *biases, dropout_p, scale
    if named.get("output_attentions"):
        out, weights = lattice_attention_with_weights(*arguments)
        return out.view(qkv[0].shape), weights if weights.ndim == 4 else weights[None]
    return lattice_attention(*arguments, backend).view(qkv[0].shape), None
