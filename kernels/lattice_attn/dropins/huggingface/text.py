"""Text encoders of the BERT family, through transformers' attention interface."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from lattice_attn.checks import require
from lattice_attn.dropins.binding import Binding
from lattice_attn.dropins.huggingface.calls import CallHook, attend, padding_of, plain_layout
from lattice_attn.initialising import LOADED
from lattice_attn.layout import Layout, check_layout
from lattice_attn.positions import RelativePositions

FAMILY = ("bert", "roberta", "xlm-roberta", "electra", "ernie", "distilbert")
IMPLEMENTATION = "lattice_attn.from_pretrained"  # which transformers quotes when it cannot load one
SETTINGS = "lattice_attn"  # in the configuration


def is_encoder(module: Any) -> bool:
    is_model = isinstance(module, transformers.PreTrainedModel) and module.base_model is module
    return is_model and module.config.model_type in FAMILY and hasattr(module, "embeddings")


def check(encoder: Any) -> None:
    for name, need in (("add_cross_attention", "cross-attention"), ("is_decoder", "a cache")):
        if getattr(encoder.config, name, False):
            raise ValueError(f"model has {name}=True, and {need} is not supported")


def convert(model: nn.Module, encoder: Any, position: str | None, backend: str) -> None:
    attentions = [m for m in encoder.modules() if type(m).__name__.endswith("SelfAttention")]
    if hasattr(attentions[0], "positions"):
        return
    _own_configuration(model, encoder.config, {"position": position, "backend": backend})
    config, like = encoder.config, encoder.get_input_embeddings().weight
    for attention in attentions:
        attention.positions = None
        if position:
            sizes, device = (
                (config.hidden_size, config.num_attention_heads),
                next(attention.parameters()).device,
            )
            attention.positions = RelativePositions(
                *sizes, position, device, like.dtype
            ).start_at_zero()
            for module in attention.positions.modules() if device.type != "meta" else ():
                setattr(module, LOADED, True)  # a model that is built around this one leaves it be
    TakesLayout(encoder)
    SkipsPadding(
        encoder.transformer if config.model_type == "distilbert" else encoder.encoder, config
    )


def _own_configuration(model: nn.Module, shared: Any, settings: dict[str, Any]) -> None:
    """Other models may have been built from the same object, and must stay as they are."""
    config = copy.deepcopy(shared)
    setattr(config, SETTINGS, settings)
    # The second is saved, so that a plain from_pretrained cannot quietly drop the position term.
    config._attn_implementation = config.attn_implementation = IMPLEMENTATION
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = config


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **named: Any,
) -> tuple[Tensor, Tensor | None]:
    """`[batch, heads, n, dim]` to `[batch, n, heads, dim]`, as the interface has it."""
    if not hasattr(module, "positions"):
        raise RuntimeError(
            "this model was saved with lattice attention: open it with lattice_attn.from_pretrained"
        )
    table, biases, positions = None, (None, None), module.positions
    if positions is not None and "layout" in named:
        table, biases = (
            positions(named["layout"]),
            (positions.content_bias, positions.position_bias),
        )
    qkv = tuple(x.transpose(1, 2) for x in (query, key, value))
    return attend(
        qkv, table, biases, dropout, scaling, getattr(module.config, SETTINGS)["backend"], named
    )


transformers.AttentionInterface.register(IMPLEMENTATION, attention)


class TakesLayout(CallHook):
    """Turns `attention_mask` and any `layout` into the one layout that all layers get."""

    def adjust(self, encoder: Any, named: dict[str, Any]) -> None:
        for name in ("encoder_hidden_states", "past_key_values", "cache", "position_bias"):
            if named.get(name) is not None:
                raise ValueError(
                    f"{name} is not supported: there is no cross-attention, cache or bias"
                )
        ids, layout = named.get("input_ids"), named.get("layout")
        given = named.get("inputs_embeds") if ids is None else ids
        if given is None:
            return  # which the model reports
        mask = named.pop("attention_mask", None)
        (batch, n), padding = given.shape[:2], padding_of(mask)
        if layout is None:
            position = getattr(encoder.config, SETTINGS)["position"] or "absmin"
            named["layout"] = plain_layout(batch, n, padding, given.device, position=position)
            return
        check_layout(layout)
        layout = layout.to(given.device)
        if (batch, n) != (layout.shape or (1, layout.tokens)):
            raise ValueError(
                f"the input has {batch} rows of {n} tokens, which does not fit {layout}"
            )
        named["layout"] = layout = Binding(layout).under(padding, encoder)
        if named.get("position_ids") is None:
            named["position_ids"] = _absolute_positions(encoder.embeddings, layout).view(batch, n)
        if ids is not None and layout.widest > 1:
            named["inputs_embeds"] = _with_words(encoder.get_input_embeddings(), ids, layout)
            named["input_ids"] = None


def _absolute_positions(embeddings: Any, layout: Layout) -> Tensor:
    """A word lies where its first subword does, and each packed sample starts anew."""
    first = getattr(embeddings, "padding_idx", -1) + 1  # RoBERTa counts from after its padding
    room, head = embeddings.position_embeddings.num_embeddings - first, layout.spans[:, 0].long()
    require(
        ((head >= 0) & (head < room)).all(),
        f"the layout's heads must lie from 0 to {room - 1}, where this encoder has absolute "
        "positions; for longer samples pass your own position_ids",
    )
    return head + first


def _with_words(embedding: nn.Module, ids: Tensor, layout: Layout) -> Tensor:
    """A token with a negative id gets the mean embedding of the others that start under it."""
    is_word = ids.flatten() < 0
    rows = embedding(ids.flatten().clamp(min=0))
    head, tail, sample, _ = layout.spans.long().unbind(1)
    places, order = (sample * 2**31 + head).masked_fill(is_word, -(2**62)).sort()
    start = torch.searchsorted(places, sample * 2**31 + head)
    stop = torch.searchsorted(places, sample * 2**31 + tail, right=True)
    # In float64, or a word's embedding would depend on what precedes it in the batch.
    sums = F.pad(rows[order].double().cumsum(0), (0, 0, 1, 0))
    means = (sums[stop] - sums[start]) / (stop - start).clamp(min=1)[:, None]
    return torch.where(is_word[:, None], means.to(rows.dtype), rows).unflatten(0, ids.shape)


class SkipsPadding(CallHook):
    """Packs the real tokens into one row, so that no layer of the stack works on padding."""

    def __init__(self, stack: nn.Module, config: Any) -> None:
        super().__init__(stack)
        self._config = config
        stack.register_forward_hook(self.spread, with_kwargs=True)

    def adjust(self, stack: Any, named: dict[str, Any]) -> None:
        layout, x, config = named.get("layout"), named["hidden_states"], self._config
        wanted = ("output_hidden_states", "output_attentions")  # which keep the batch's shape
        if (
            layout is None
            or not layout.has_padding
            or layout.is_refillable
            or torch.compiler.is_compiling()
            or config.chunk_size_feed_forward
            or any(named.get(name) or getattr(config, name, False) for name in wanted)
        ):
            return
        named["layout"], kept = layout.without_padding()
        named["hidden_states"] = x.flatten(0, 1).index_select(0, kept)[None]
        named["packed_from"] = Packing(kept, x.shape)

    def spread(self, stack: nn.Module, arguments: Any, named: dict[str, Any], output: Any) -> None:
        if (packing := named.get("packed_from")) is not None:
            packed = output.last_hidden_state[0]
            rows = packed.new_zeros(packing.shape).flatten(0, 1).index_copy(0, packing.kept, packed)
            output.last_hidden_state = rows.view(packing.shape)


@dataclass
class Packing:
    kept: Tensor
    shape: torch.Size
