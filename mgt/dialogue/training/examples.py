"""Labelled examples for MGT: windows or whole dialogues, packed under a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.model.decoder_inputs import Targets
from mgt.dialogue.model.mgt import MGT, LabelledBatch
from mgt.dialogue.model.samples import Encoded, EndToEnd, Packed, Sample
from mgt.dialogue.settings import EncoderSettings
from mgt.dialogue.windows import (
    WINDOW_TURNS,
    LabelledTurns,
    labelled_by_spans,
    labelled_windows,
    window_of,
    windows_in,
)
from mgt.nn.span_heads import SpanTargets
from mgt.records import Dialogue, Label, Span
from mgt.text.lattice import CHARACTER, WORD, Lattice
from mgt.text.vocabulary import UNKNOWN_CHARACTER, UNKNOWN_WORD
from mgt.training.stage import Seeded, shuffled_steps


@dataclass(frozen=True, eq=False)
class Marks:
    """A dialogue's span labels, on its tokens."""

    usable: NDArray[np.bool_]  # the characters of messages whose spans are all placed
    spans: NDArray[np.int64]  # [spans, 4]: first token, last token, term, status


@dataclass(frozen=True, eq=False)
class Example:
    sample: Sample
    sequences: list[list[int]]  # one for each of its windows
    marks: Marks
    unplaced: list[int]  # ids of terms that the dialogue has, though no span says where


def with_matched_spans(dialogue: Dialogue, labels: LabelSet) -> Dialogue:
    """Mark where a dialogue that is labelled only as a whole names one of its terms."""
    if dialogue.has_spans or dialogue.windows is not None or dialogue.labels is None:
        return dialogue
    by_term = {label.term: label for label in dialogue.labels}
    messages = []
    for message in dialogue.messages:
        named = labels.names_in(message.text)
        spans = tuple(
            Span(start, end, by_term[term]) for start, end, term in named if term in by_term
        )
        messages.append(replace(message, spans=spans))
    return replace(dialogue, messages=tuple(messages))


def marked_spans(
    dialogue: Dialogue, encoded: Encoded, longest: int
) -> tuple[NDArray[np.bool_], list[tuple[int, int, Label]]]:
    """The characters of messages whose spans are all placed, and each span's two edge tokens."""
    lattice = encoded.lattice
    usable, rows = np.zeros(len(lattice.kind), bool), []
    characters = np.flatnonzero(lattice.kind == CHARACTER)
    bounds = lattice.message[characters].searchsorted(np.arange(len(dialogue.messages) + 1))
    for message, start, stop in zip(dialogue.messages, bounds, bounds[1:], strict=False):
        own, spans = characters[start:stop], message.spans
        if spans is not None and len(own) and all(0 < s.end - s.start <= longest for s in spans):
            usable[own] = True
            rows += [(own[span.start], own[span.end - 1], span.label) for span in spans]
    return usable, rows


def hide_tokens(
    packed: EndToEnd, seeds: Sequence[int], settings: EncoderSettings
) -> NDArray[np.int64]:
    """The ids, with some replaced by unknown."""
    sizes = np.diff(packed.offsets)
    draw = np.concatenate(
        [np.random.default_rng(s).random(n) for s, n in zip(seeds, sizes, strict=True)]
    )
    ids = packed.ids()
    ids[(packed.kind == CHARACTER) & (draw < settings.unknown_characters)] = UNKNOWN_CHARACTER
    ids[(packed.kind == WORD) & (draw < settings.unknown_words)] = UNKNOWN_WORD
    return ids


class DialogueExamples:
    def __init__(self, model: MGT, dialogues: Sequence[tuple[Dialogue, Encoded]]) -> None:
        self._settings, self._labels = model.settings, model.labels
        self._has_spans = model.heads is not None
        self._dialogues = [
            (
                dialogue,
                encoded,
                self._marks(dialogue, encoded),
                self._windows(dialogue, encoded.lattice),
            )
            for dialogue, encoded in dialogues
        ]
        self._has_unplaced = any(self._unplaced(dialogue) for dialogue, _ in dialogues)

    def plan(self, random: np.random.Generator) -> list[list[Example]]:
        examples = []
        for dialogue, encoded, marks, windows in self._dialogues:
            short = self._short_windows(dialogue, encoded.lattice, random)
            read = [
                (turns, self._labels.sequence(labels))
                for turns, labels in (*windows, *short)
                if range(*turns)
            ]
            unplaced = self._unplaced(dialogue)
            if self._settings.context == "window":
                examples += [
                    Example(Sample(encoded, t, [t]), [s], marks, unplaced) for t, s in read
                ]
            elif read:
                sample = Sample(encoded, (0, encoded.lattice.turns), [turns for turns, _ in read])
                examples.append(Example(sample, [s for _, s in read], marks, unplaced))
        return shuffled_steps(
            examples, lambda e: e.sample.size, self._settings.batch_tokens, random
        )

    def collate(self, seeded: Sequence[Seeded]) -> LabelledBatch:
        settings = self._settings
        examples: list[Example] = [example for example, _ in seeded]
        packed = Packed([example.sample for example in examples], settings)
        ids = hide_tokens(packed, [seed for _, seed in seeded], settings)
        pages = packed.memory()
        sequences = [sequence for example in examples for sequence in example.sequences]
        targets = Targets.build(sequences, np.arange(len(sequences)), pages)
        counts = {"findings": sum(len(sequence) + 1 for sequence in sequences)}
        batch = LabelledBatch(
            packed.encoder_input(ids), pages, targets, counts, self._unjudged(examples, targets)
        )
        return self._with_spans(batch, packed, examples) if self._has_spans else batch

    def _unjudged(self, examples: Sequence[Example], targets: Targets) -> Tensor | None:
        """`[rows, 1 + terms]`. A window is not blamed for a term that might lie in it."""
        if not self._has_unplaced:
            return None
        unjudged = torch.zeros(len(targets.grid), 1 + len(self._labels.terms), dtype=torch.bool)
        windows = ((example, sequence) for example in examples for sequence in example.sequences)
        for row, (example, sequence) in zip(unjudged, windows, strict=True):
            row[[term for term in example.unplaced if term not in sequence]] = True
        return unjudged[targets.places // targets.grid.shape[1]]

    def _unplaced(self, dialogue: Dialogue) -> list[int]:
        if not dialogue.labels or dialogue.windows is not None:
            return []
        placed = {span.label.term for m in dialogue.messages for span in m.spans or ()}
        return self._labels.sequence(x for x in dialogue.labels if x.term not in placed)[::2]

    def _with_spans(
        self, batch: LabelledBatch, packed: Packed, examples: Sequence[Example]
    ) -> LabelledBatch:
        rows = []
        for example, offset in zip(examples, packed.offsets, strict=False):
            tokens, spans = example.sample.tokens, example.marks.spans
            shift = offset - tokens.start
            inside = (tokens.start <= spans[:, 0]) & (spans[:, 1] < tokens.stop)
            rows.append(spans[inside] + [shift, shift, 0, 0])
        table = np.concatenate(rows)
        characters = np.flatnonzero(
            np.concatenate([e.marks.usable[e.sample.tokens] for e in examples])
        )
        table[:, :2] = characters.searchsorted(table[:, :2])
        lengths = np.unique(packed.messages()[characters], return_counts=True)[1]
        return replace(
            batch,
            characters=torch.from_numpy(characters),
            spans=SpanTargets.build(
                lengths.tolist(), table.tolist(), 2, self._settings.mention_tokens
            ),
            counts=batch.counts | {"spans": len(table) + len(examples)},
        )

    def _windows(self, dialogue: Dialogue, lattice: Lattice) -> list[LabelledTurns]:
        windows = labelled_windows(dialogue, lattice)
        if dialogue.labels is not None and dialogue.windows is None:
            # Where spans exist they give the order of first mention.
            mentioned = window_of(dialogue.messages, 0, len(dialogue.messages)).labels
            ordered = {label: None for label in mentioned if label in dialogue.labels}
            whole = LabelledTurns(
                (0, lattice.turns), tuple(ordered | dict.fromkeys(dialogue.labels))
            )
            if self._settings.context == "dialogue":
                windows = [*(window for window in windows if window.turns != whole.turns), whole]
            elif not dialogue.labels:  # no finding in the whole means none in any window
                windows = labelled_by_spans(dialogue, lattice, windows_in(lattice))
        return windows

    def _short_windows(
        self, dialogue: Dialogue, lattice: Lattice, random: np.random.Generator
    ) -> list[LabelledTurns]:
        turns = lattice.turns
        if not dialogue.has_spans or turns < WINDOW_TURNS:  # a shorter one is a short window itself
            return []
        count = random.poisson(self._settings.short_windows * turns)
        lengths = random.integers(1, WINDOW_TURNS, count)
        firsts = random.integers(0, turns - lengths + 1)
        runs = zip(firsts.tolist(), (firsts + lengths).tolist(), strict=True)
        return labelled_by_spans(dialogue, lattice, runs)

    def _marks(self, dialogue: Dialogue, encoded: Encoded) -> Marks:
        usable, marked = marked_spans(dialogue, encoded, self._settings.mention_tokens)
        terms, statuses = self._labels.term_ids, self._labels.status_ids
        rows = [(first, last, terms[x.term], statuses[x.status]) for first, last, x in marked]
        return Marks(usable, np.array(rows, np.int64).reshape(-1, 4))
