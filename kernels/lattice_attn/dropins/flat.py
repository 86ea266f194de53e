"""Runs a FLAT encoder (Li et al., 2020; V0 to V2) on lattice attention, with its own weights.

FLAT's fusion module makes R for every pair. Patched, it is asked only for one pair of spans at each
head distance and pair of widths, which fills a FourPos table in any of its fusion modes.
"""

import inspect
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lattice_attn.attention import lattice_attention
from lattice_attn.backends.choice import BACKENDS
from lattice_attn.checks import check_choice
from lattice_attn.layout import Layout
from lattice_attn.torch_private import running_node_number

Encoder = TypeVar("Encoder", bound=nn.Module)

PAIRS_AT_ONCE = 1 << 13  # that the fusion module is asked for
ATTENTION_FIELDS = (
    "u",
    "v",
    "num_heads",
    "scaled",
    "dropout",
    "q_proj",
    "k_proj",
    "v_proj",
    "r_proj",
)


def patch(encoder: Encoder, backend: str = "auto") -> Encoder:
    """Patch `encoder` in place. Its parameters and state dict stay exactly as they are."""
    check_choice("backend", backend, BACKENDS)
    layers = [
        _field(encoder, f"layer_{i}", "encoder")
        for i in range(_field(encoder, "num_layers", "encoder"))
    ]
    attentions = [_field(layer, "attn", "encoder's layer") for layer in layers]
    for attention in attentions:
        for name in ATTENTION_FIELDS:
            _field(attention, name, "encoder's attention")
        if "rel_pos_embedding" not in inspect.signature(type(attention).forward).parameters:
            raise ValueError(
                f"encoder's attention ({type(attention).__name__}) takes no rel_pos_embedding; "
                "FLAT with lattice=False is not supported"
            )
    owners = (encoder, *layers)
    fusions = [f for owner in owners if (f := getattr(owner, "four_pos_fusion_embedding", None))]
    if not fusions:
        raise ValueError("encoder has no four_pos_fusion_embedding, so it is no FLAT encoder")
    spans = torch.zeros(1, 1, dtype=torch.long, device=attentions[0].u.device)
    if type(fusions[0]).forward(fusions[0], spans, spans).shape != (
        1,
        1,
        1,
        attentions[0].u.numel(),
    ):
        raise ValueError(
            "encoder's fusion module gives no vector for each pair; FLAT V3, whose positions are a "
            "bias for each head, is not supported"
        )
    layouts = LayoutCache()
    encoder.register_forward_pre_hook(layouts.clear)
    for fusion in fusions:
        fusion.forward = FusionForward(fusion)
    for attention in attentions:
        attention.forward = AttentionForward(attention, layouts, backend)
    return encoder


@dataclass
class Positions:
    """Travels through FLAT's layers in place of R. The first to need the table fills it."""

    fusion: nn.Module
    pos_s: Tensor
    pos_e: Tensor
    _kept: tuple[bool, Tensor] | None = None

    def table(self, layout: Layout) -> Tensor:
        """A layer that activation checkpointing runs again needs a graph of its own, and must save
        the same tensors whether or not it was the one that filled the table."""
        learns = torch.is_grad_enabled()
        if self._kept is None or self._kept[0] != learns or running_node_number() is not None:
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                self._kept = learns, fill_table(self.fusion, layout)
        return self._kept[1]


class LayoutCache:
    """One layout for all the layers of a forward pass, since building it waits for the GPU."""

    def __init__(self) -> None:
        self.clear()

    def clear(self, *_: object) -> None:
        self._kept: tuple[tuple[object, ...], Layout] | None = (
            None  # one value, as threads share it
        )

    def get(self, positions: Positions, seq_len: Tensor, lex_num: Tensor | int) -> Layout:
        head, tail = positions.pos_s, positions.pos_e
        sources, kept = (head, tail, seq_len, lex_num), self._kept
        if kept is None or any(a is not b for a, b in zip(sources, kept[0], strict=True)):
            lengths = torch.as_tensor(seq_len + lex_num, device=head.device)
            padding = torch.arange(head.shape[1], device=head.device) >= lengths[:, None]
            self._kept = kept = sources, Layout.from_padded(head, tail, padding, position="fourpos")
        return kept[1]


@dataclass
class FusionForward:
    fusion: nn.Module

    def __call__(self, pos_s: Tensor, pos_e: Tensor) -> Positions:
        return Positions(self.fusion, pos_s, pos_e)


@dataclass
class AttentionForward:
    attention: Any
    layouts: LayoutCache
    backend: str

    def __call__(
        self,
        key: Tensor,
        query: Tensor,
        value: Tensor,
        seq_len: Tensor,
        lex_num: Tensor | int = 0,
        pos_s: Tensor | None = None,
        pos_e: Tensor | None = None,
        rel_pos_embedding: Positions | None = None,
    ) -> Tensor:
        attention, positions = self.attention, rel_pos_embedding
        if not isinstance(positions, Positions):
            raise TypeError(
                "rel_pos_embedding must come from this encoder's four_pos_fusion_embedding"
            )
        layout = self.layouts.get(positions, seq_len, lex_num)
        padding = layout.padding[:, None]

        def project(name: str, x: Tensor) -> Tensor:
            x = getattr(attention, f"w_{name}")(x) if getattr(attention, f"{name}_proj") else x
            return x.unflatten(-1, (attention.num_heads, -1))

        q, k, v = (
            project(name, x.flatten(0, 1).masked_fill(padding, 0))
            for name, x in zip("qkv", (query, key, value), strict=True)
        )
        out = lattice_attention(
            q,
            k,
            v,
            project("r", positions.table(layout)),
            layout,
            attention.u,
            attention.v,
            attention.dropout.p * attention.training,
            None if attention.scaled else 1.0,
            self.backend,
        ).flatten(1)
        if (final := getattr(attention, "ff_final", None)) is not None:
            out = final(out).masked_fill(padding, 0)
        return out.unflatten(0, query.shape[:2])


def fill_table(fusion: nn.Module, layout: Layout) -> Tensor:
    """`[widths, widths, 2 * radius + 1, hidden]`, from the module's own forward."""
    radius, extents = layout.radius, layout.widths - 1
    count = len(extents)
    longest = getattr(fusion, "max_seq_len", radius)
    if radius > longest:
        raise ValueError(
            f"pos_s and pos_e reach {radius} positions apart but max_seq_len is {longest}"
        )
    # A row has a span of each width at one distance, then one of each at 0. No real pair reaches
    # past the radius, so a span that would is moved back, which keeps FLAT's lookups in range.
    distance = torch.arange(radius + 1, device=layout.device)[:, None]
    heads = torch.cat(
        [torch.minimum(distance, radius - extents), (distance * 0).expand(-1, count)], 1
    )

    def ahead_and_behind(heads: Tensor) -> Tensor:
        R = type(fusion).forward(fusion, heads, heads + extents.repeat(2))
        return torch.stack([R[:, :count, count:], R[:, count:, :count]])

    chunks = heads.split(max(PAIRS_AT_ONCE // (2 * count) ** 2, 1))
    ahead, behind = torch.cat(
        [checkpoint(ahead_and_behind, c, use_reentrant=False) for c in chunks], 1
    )
    return torch.cat([behind[1:].flip(0).movedim(0, 2), ahead.movedim(0, 2)], 2)


def _field(owner: object, name: str, what: str) -> Any:
    if not hasattr(owner, name):
        raise ValueError(f"{what} ({type(owner).__name__}) has no {name}, so it is no FLAT encoder")
    return getattr(owner, name)
