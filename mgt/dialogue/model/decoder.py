"""The decoder, which writes term, status, term, status, ..., end."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lattice_attn.positions import sinusoid_rows
from mgt.dialogue.model.decoder_inputs import ROW, MemoryPages, Targets
from mgt.dialogue.model.encoder import AddNorm, FeedForward, Runner
from mgt.dialogue.settings import DialogueSettings
from mgt.nn.devices import in_compute_dtype
from mgt.nn.layers import Dropout, Linear

SelfAttend = Callable[[Tensor], Tensor]  # [rows, n, 3, heads, dim] to [rows, n, heads, dim]


class Memory(NamedTuple):
    """One layer's keys and values, a page for each item, and the row of queries that reads it."""

    keys: Tensor  # [items, heads, PAGE, dim]
    values: Tensor
    blank: Tensor  # [items, PAGE]
    row: Tensor  # [items]

    def select(self, items: Tensor, row: Tensor) -> "Memory":
        keys, values, blank = (x.index_select(0, items) for x in self[:3])
        return Memory(keys, values, blank, row)


def read_pages(q: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
    """One softmax over all the pages of each row. `q`: `[rows, heads, n, dim]`.

    Returns the output, shaped like `q`, and the weights `[items, heads, n, PAGE]`.
    """
    row = memory.row
    scores = (q.index_select(0, row) @ memory.keys.mT).float() * q.shape[-1] ** -0.5
    scores = scores.masked_fill(memory.blank[:, None, None], -torch.inf)
    page_peak = scores.detach().amax(-1)
    peak = page_peak.new_full(q.shape[:3], -torch.inf)
    peak.scatter_reduce_(0, row[:, None, None].expand_as(page_peak), page_peak, "amax")
    weights = (scores - peak[row, ..., None]).exp()
    total = torch.zeros_like(peak).index_add(0, row, weights.sum(-1))
    weights = weights / total.index_select(0, row)[..., None]
    return peak.new_zeros(q.shape).index_add(0, row, (weights @ memory.values).float()), weights


class DecoderLayer(nn.Module):
    def __init__(self, settings: DialogueSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.own_projection, self.own_output = Linear(width, 3 * width), Linear(width, width)
        self.query, self.key_value = Linear(width, width), Linear(width, 2 * width)
        self.memory_output = Linear(width, width)
        self.own_norm, self.memory_norm = AddNorm(settings), AddNorm(settings)
        self.feed_forward = FeedForward(settings)

    def forward(self, x: Tensor, self_attend: SelfAttend, memory: Memory) -> tuple[Tensor, Tensor]:
        own = self_attend(self.own_projection(x).unflatten(2, (3, self.heads, -1)))
        x = self.own_norm(x, self.own_output(own.flatten(2)))
        read, weights = read_pages(
            self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2), memory
        )
        x = self.memory_norm(x, self.memory_output(read.transpose(1, 2).flatten(2)))
        return self.feed_forward(x), weights


class Decoder(nn.Module):
    def __init__(self, settings: DialogueSettings, terms: int, statuses: int) -> None:
        super().__init__()
        self.settings, self.terms, self.statuses = settings, terms, statuses
        # Two tables, so that new terms and new statuses both join at the end of their own.
        self.term_embedding = nn.Parameter(
            torch.randn(1 + terms, settings.width) / settings.width**0.5
        )
        self.status_embedding = nn.Parameter(
            torch.randn(statuses, settings.width) / settings.width**0.5
        )
        self.term_output = Linear(settings.width, 1 + terms)
        self.status_output = Linear(settings.width, statuses)
        self.dropout = Dropout(settings.dropout)
        self.layers = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.decoder_layers))

    def encoded_places(self, start: int, stop: int) -> Tensor:
        return sinusoid_rows(
            start, stop, self.settings.width, torch.float32, self.term_embedding.device
        )

    def remember(self, states: Tensor, pages: MemoryPages) -> list[Memory]:
        """Each layer's memory, with a row for each window. A state is projected once for all."""
        read = states.index_select(0, pages.read)
        turns = self.encoded_places(0, pages.turns)
        memories = []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            both = F.embedding(pages.state, layer.key_value(read))
            if self.settings.turn_encoding:
                by_turn = F.linear(
                    turns, layer.key_value.weight
                ).float()  # its gradient is a long sum
                both = both + F.embedding(pages.turn, by_turn).to(both.dtype)
            keys, values = (
                both.unflatten(2, (2, layer.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
            )
            memories.append(Memory(keys, values, pages.blank, pages.window))
        return memories

    def decode(
        self,
        tokens: Tensor,
        places: Tensor,
        attends: list[SelfAttend],
        memories: list[Memory],
        run: Runner = operator.call,
    ) -> tuple[Tensor, Tensor]:
        """The states after `tokens[rows, n]`, and the last layer's weights on the memory."""
        width = self.settings.width
        x = (
            F.embedding(tokens, torch.cat([self.term_embedding, self.status_embedding]))
            * width**0.5
        )
        x = self.dropout(in_compute_dtype(x + places))
        for layer, self_attend, memory in zip(self.layers, attends, memories, strict=True):
            x, weights = run(layer, x, self_attend, memory)
        return x, weights

    def forward(
        self, targets: Targets, memories: list[Memory], run: Runner = operator.call
    ) -> tuple[Tensor, Tensor]:
        """Whole sequences at once: `[rows, ROW, width]`, and the weights by item."""
        attend = partial(_attend_causally, targets=targets)
        memories = [memory.select(targets.item_page, targets.item_row) for memory in memories]
        places = F.embedding(targets.steps, self.encoded_places(0, targets.grid.shape[1] * ROW))
        return self.decode(targets.inputs, places, [attend] * len(memories), memories, run)

    def loss(self, states: Tensor, answers: Tensor, unjudged: Tensor | None = None) -> Tensor:
        """`unjudged[rows, 1 + terms]` marks terms to leave out of the softmax."""
        # Even steps write a term or the end, and odd ones a status.
        statuses = answers[:, 1::2].flatten()
        statuses = torch.where(statuses < 0, statuses, statuses - 1 - self.terms)
        term_logits = self.term_output(states[:, ::2]).float()
        if unjudged is not None:
            term_logits = term_logits.masked_fill(unjudged[:, None], -torch.inf)
        status_logits = self.status_output(states[:, 1::2]).flatten(0, 1).float()
        term_loss = F.cross_entropy(
            term_logits.flatten(0, 1), answers[:, ::2].flatten(), reduction="sum"
        )
        return term_loss + F.cross_entropy(status_logits, statuses, reduction="sum")


def _attend_causally(projected: Tensor, targets: Targets) -> Tensor:
    # A short sequence is filled up with its last row, which nothing before it can see.
    rows = projected.float().index_select(0, targets.grid.flatten())
    q, k, v = rows.unflatten(0, targets.grid.shape).flatten(1, 2).permute(2, 0, 3, 1, 4)
    with torch.autocast(projected.device.type, enabled=False):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    out = out.transpose(1, 2).reshape(-1, projected.shape[1], *projected.shape[3:])
    return out.index_select(0, targets.places)
