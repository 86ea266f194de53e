"""Lattices to measure on: a corpus's real turns, or seeded ones of the same lengths."""

from collections.abc import Iterator
from functools import cache
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lattice_attn import Layout, lattice_attention

# With these a turn's tokens have about the median (26) and 90th percentile (76) of Chunyu's.
MEDIAN_CHARACTERS, SPREAD = 15, 0.85
WORD_WIDTHS = [0.52, 0.41, 0.05, 0.02]
TURNS_IN_DIALOGUE = (8, 28)
SEED_STRIDE = 11  # each seed starts this many dialogues further into a corpus


class Spans(NamedTuple):
    """A row for each token, in the order of the text."""

    head: NDArray[np.int64]
    tail: NDArray[np.int64]
    sample: NDArray[np.int64]
    turn: NDArray[np.int64]
    is_role: NDArray[np.bool_]

    def layout(self, mask: str = "hierarchical", position: str = "absmin", **limits) -> Layout:
        return Layout.from_spans(*self, mask=mask, position=position, **limits)


def dialogues(tokens: int, corpus: str | None = None, seed: int = 0) -> Spans:
    """Whole dialogues, from the corpus over and over or else generated, cut off at `tokens`."""
    parts, total = [], 0
    real = islice(cycle(_read(corpus)), seed * SEED_STRIDE, None) if corpus else None
    for part in real or _generated(np.random.default_rng(seed)):
        parts.append(part)
        total += len(part)
        if total >= tokens:
            break
    return _joined(parts, tokens)


def fixed_samples(tokens: int, sample_tokens: int, corpus: str | None = None) -> Spans:
    """The same text, run together and cut into samples of one length, each a single turn."""
    spans = dialogues(tokens, corpus)
    ends = np.maximum.reduceat(spans.tail, np.flatnonzero(np.diff(spans.sample, prepend=-1))) + 1
    shift = (ends.cumsum() - ends)[spans.sample]
    sample = np.arange(tokens) // sample_tokens
    shift -= (spans.head + shift)[sample * sample_tokens]
    return Spans(spans.head + shift, spans.tail + shift, sample, sample * 0, sample < 0)


def with_long_turn(tokens: int, characters: int, corpus: str | None = None) -> Spans:
    """One very long turn among ordinary ones."""
    long = _joined([_dialogue([characters], np.random.default_rng(0))], None)
    rest = dialogues(tokens - len(long.head), corpus)
    return Spans(
        *map(np.concatenate, zip(long, rest._replace(sample=rest.sample + 1), strict=True))
    )


def flat(batch: int, characters: int) -> Spans:
    """FLAT's input: the characters, then overlapping lexicon words of two to six of them."""
    random, parts = np.random.default_rng(0), []
    for _ in range(batch):
        places = np.arange(characters)
        words = [
            (start, start + width - 1)
            for width, chance in zip(range(2, 7), [0.4, 0.1, 0.05, 0.02, 0.01], strict=True)
            for start in np.flatnonzero(random.random(characters - width + 1) < chance)
        ]
        spans = np.concatenate([np.stack([places, places], 1), sorted(words)])
        parts.append(np.pad(spans, ((0, 0), (0, 2))))
    return _joined(parts, None)


def turn_characters(random: np.random.Generator, turns: int) -> list[int]:
    return np.ceil(random.lognormal(np.log(MEDIAN_CHARACTERS), SPREAD, turns)).astype(int).tolist()


def _joined(parts: list[NDArray[np.int64]], tokens: int | None) -> Spans:
    head, tail, turn, is_role = np.concatenate(parts)[:tokens].T.copy()
    sample = np.repeat(np.arange(len(parts)), list(map(len, parts)))[:tokens]
    return Spans(head, tail, sample, turn, is_role.astype(bool))


@cache
def _read(corpus: str) -> list[NDArray[np.int64]]:
    from mgt import build_lattice, read_dialogues  # the attention's own tests do without mgt
    from mgt.text.lattice import ROLE

    lattices = (build_lattice(dialogue.messages) for dialogue in read_dialogues(corpus))
    return [np.stack([x.head, x.tail, x.turn, x.kind == ROLE], 1) for x in lattices]


def _generated(random: np.random.Generator) -> Iterator[NDArray[np.int64]]:
    while True:
        yield _dialogue(turn_characters(random, int(random.integers(*TURNS_IN_DIALOGUE))), random)


def _dialogue(sizes: list[int], random: np.random.Generator) -> NDArray[np.int64]:
    rows, at = [], 0
    for turn, characters in enumerate(sizes):
        rows.append((at, at, turn, 1))
        at, stop = at + 1, at + 1 + characters
        for extent in random.choice(len(WORD_WIDTHS), characters, p=WORD_WIDTHS).tolist():
            if at < stop:
                tail = min(at + extent, stop - 1)
                rows += [(at, tail, turn, 0), *((p, p, turn, 0) for p in range(at, tail + 1))]
                at = tail + 1
    return np.array(rows)


def inputs_for(layout: Layout, dim: int, dtype: torch.dtype, backward: bool = True, heads: int = 4):
    """q, k, v, the table and the two biases; and the output's gradient."""
    row = (layout.tokens, heads, dim)
    widths = [len(layout.widths)] * 2 if layout.position == "fourpos" else []
    shapes = row, row, row, (*widths, 2 * layout.radius + 1, heads, dim), row[1:], row[1:], row
    torch.manual_seed(0)
    *inputs, d_out = (torch.randn(shape, device=layout.device, dtype=dtype) for shape in shapes)
    return [x.requires_grad_(backward) for x in inputs], d_out


def both_passes(layout: Layout, inputs: list, d_out: torch.Tensor, **options) -> tuple:
    """The gradients of `lattice_attention` on what `inputs_for` gave, of which any may be None."""
    out = lattice_attention(*inputs[:4], layout, *inputs[4:], **options)
    return torch.autograd.grad(out, [x for x in inputs if x is not None], d_out)
