"""The lattice encoder: a post-norm Transformer on `LatticeAttention`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lattice_attn import LatticeAttention, Layout
from lattice_attn.positions import sinusoid
from mgt.dialogue.model.samples import EncoderInput
from mgt.dialogue.settings import DialogueSettings, EncoderSettings
from mgt.nn.devices import in_compute_dtype
from mgt.nn.layers import Dropout, Linear, linear

LARGE_BATCH_TOKENS = 100_000  # the activations of so many take about 6 GB

Runner = Callable[..., Any]


def layer_runner(settings: EncoderSettings, tokens: int) -> Runner:
    """Calls a layer, under activation checkpointing if that is set or the batch is very large."""
    wanted = settings.activation_checkpointing
    if torch.is_grad_enabled() and (tokens > LARGE_BATCH_TOKENS if wanted is None else wanted):
        return partial(checkpoint, use_reentrant=False)
    return operator.call


class AddNorm(nn.LayerNorm):
    """The end of a post-norm sublayer."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__(settings.width)
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:  # type: ignore[override]
        x = x + self.dropout(update)
        if not x.is_cuda or x.dtype == self.weight.dtype:
            return super().forward(x)
        # A GPU's autocast would give float32, which every layer that reads it must cast back.
        with torch.autocast("cuda", enabled=False):
            weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
            return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class FeedForward(nn.Module):
    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        self.up = Linear(settings.width, settings.feed_forward)
        self.down = Linear(settings.feed_forward, settings.width)
        self.norm = AddNorm(settings)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self.down(self.up(x).relu_()))


class EncoderLayer(nn.Module):
    def __init__(
        self, settings: EncoderSettings, attention_dropout: float, position: str | None = "absmin"
    ) -> None:
        super().__init__()
        self.attention = LatticeAttention(
            settings.width, settings.heads, attention_dropout, position
        )
        self.norm = AddNorm(settings)
        self.feed_forward = FeedForward(settings)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        if torch.is_grad_enabled() or layout.has_padding:
            return self.feed_forward(self.norm(x, self.attention(x, layout)))
        return self.finish(x, self.attention.mix(self.project(x), layout)[0])

    def project(self, x: Tensor) -> Tensor:
        """What comes before the attention, through the linear layer that predicts faster."""
        return linear(x, self.attention.in_proj_weight, self.attention.in_proj_bias)

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        """And what comes after it."""
        update = linear(mixed, self.attention.out_proj.weight, self.attention.out_proj.bias)
        return self.feed_forward(self.norm(x, update))


class Encoder(nn.Module):
    def __init__(self, settings: DialogueSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = nn.Embedding(vocabulary_size, settings.width)
        nn.init.normal_(self.embedding.weight, std=settings.width**-0.5)
        self.dropout = Dropout(settings.dropout)
        position = None if settings.position == "absolute" else settings.position
        self.layers = nn.ModuleList(
            EncoderLayer(settings, settings.dropout, position)
            for _ in range(settings.encoder_layers)
        )

    def forward(self, batch: EncoderInput) -> Tensor:
        """`[tokens, width]`."""
        x = self.embed(batch.ids, batch.places)
        run = layer_runner(self.settings, len(x))
        for layer, layout in zip(self.layers, self.layouts(batch), strict=True):
            x = run(layer, x, layout)
        return x

    def embed(self, ids: Tensor, places: Tensor) -> Tensor:
        x = self.embedding(ids) * self.settings.width**0.5
        if self.settings.position == "absolute":
            x = x + sinusoid(places, self.settings.width)
        return self.dropout(in_compute_dtype(x))

    def layouts(self, batch: EncoderInput) -> list[Layout]:
        return [*[batch.layout] * (len(self.layers) - 1), batch.last_layout or batch.layout]
