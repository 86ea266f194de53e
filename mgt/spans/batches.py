"""Passages as an encoder's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lattice_attn import Layout
from mgt.nn.batching import Movable
from mgt.nn.span_heads import SpanTargets
from mgt.spans.passages import Frame

MAX_DISTANCE = 64  # beyond it, the encoder's absolute positions are enough
NO_WORDS = np.zeros((0, 4), np.int64)
PLACES = np.array([1, 1, 0, 0])  # the columns of a word that count tokens


class Tokens(NamedTuple):
    """Subwords, and the dictionary's words over them, as `Dictionary.words_in` gives them."""

    ids: NDArray[np.int64]
    words: NDArray[np.int64] = NO_WORDS

    def part(self, start: int, stop: int) -> "Tokens":
        first = self.words[:, 0]
        words = self.words[first.searchsorted(start) : first.searchsorted(stop)]
        return Tokens(self.ids[start:stop], words[words[:, 1] < stop] - start * PLACES)

    @classmethod
    def of(cls, ids: NDArray[np.int64], words: NDArray[np.int64]) -> "Tokens":
        return cls(ids, words[words[:, 0].argsort(kind="stable")])

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        starts = np.cumsum([0, *(len(part.ids) for part in parts[:-1])])
        words = [part.words + at * PLACES for part, at in zip(parts, starts, strict=True)]
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate(words))


@dataclass(frozen=True)
class PassageBatch(Movable):
    """A row for each passage: its frame around its subwords, then its words, then padding."""

    ids: Tensor  # [passages, length]
    types: Tensor
    visible: Tensor
    text_tokens: Tensor  # flat places of the passages' own subwords
    words: Tensor  # [words, 5]: flat places of its first and last subword, source, tag, own place
    layout: Layout | None
    counts: dict[str, int]
    spans: SpanTargets | None = None
    masked_ids: Tensor | None = None

    @classmethod
    def build(
        cls, passages: Sequence[tuple[Frame, Tokens]], pad: int, positions: int, on_lattice: bool
    ) -> "PassageBatch":
        """`positions` is a length that the encoder is known to read."""
        length = max(len(f.before) + len(t.ids) + len(f.after) + len(t.words) for f, t in passages)
        # Few distinct shapes keep the matrix libraries' kernel caches warm.
        length = max(length, min(-(-length // 8) * 8, positions))
        ids, types, visible, is_text, head, tail = np.zeros((6, len(passages), length), np.int64)
        ids[:], words = pad, []
        for row, (frame, text) in enumerate(passages):
            start = len(frame.before)
            stop = start + len(text.ids) + len(frame.after)
            end = stop + len(text.words)
            ids[row, :stop] = np.r_[frame.before, text.ids, frame.after]
            types[row, :start], types[row, start:end] = frame.before_types, frame.passage_type
            visible[row, :end] = is_text[row, start : start + len(text.ids)] = 1
            head[row, :stop] = tail[row, :stop] = np.arange(stop)
            head[row, stop:end], tail[row, stop:end] = text.words[:, :2].T + start
            shift = row * length + np.array([start, start, 0])
            places = np.c_[text.words[:, :2], stop:end] + shift
            words.append(np.c_[places[:, :2], text.words[:, 2:], places[:, 2]])
        layout = None
        if on_lattice:
            layout = Layout.from_padded(head, tail, visible == 0, max_distance=MAX_DISTANCE)
        tensor, text_tokens = torch.from_numpy, torch.from_numpy(np.flatnonzero(is_text))
        inputs = tensor(ids), tensor(types), tensor(visible)
        return cls(*inputs, text_tokens, tensor(np.concatenate(words)), layout, {})
