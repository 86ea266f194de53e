"""Labelled passages for the mention model, drawn anew for each epoch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mgt.dialogue.mentions.model import MarkedBatch, MentionModel
from mgt.dialogue.mentions.passages import PackedPassages, Passage, Prepared
from mgt.dialogue.training.examples import hide_tokens, marked_spans
from mgt.dialogue.training.subjects import NO_MENTION, Subjects
from mgt.dialogue.training.variations import varied
from mgt.nn.span_heads import UNLABELLED, SpanTargets
from mgt.records import Dialogue
from mgt.training.stage import Seeded, shuffled_steps

IS_TOKEN = np.array([1, 1, 0, 0, 0], np.int64)  # of the columns of an example's spans


@dataclass(frozen=True, eq=False)
class Example:
    passage: Passage
    usable: NDArray[np.bool_]  # the characters of messages whose spans are all placed
    spans: NDArray[np.int64]  # [spans, 5]: first token, last, term, status, is a mention


class MarkedExamples:
    """`dialogues` are in plain form."""

    def __init__(
        self, model: MentionModel, dialogues: Sequence[Dialogue], subjects: Subjects
    ) -> None:
        self._model, self._dialogues, self._subjects = model, dialogues, subjects
        characters = sum(len(message.text) for d in dialogues for message in d.messages)
        self._invented = round(model.settings.exchanges * characters)

    def plan(self, generator: np.random.Generator) -> list[list[Example]]:
        model, draw = self._model, random.Random(int(generator.integers(2**63)))
        settings, statuses = model.settings, model.terms.status_ids
        dialogues = varied(
            self._dialogues, self._subjects, statuses, settings.name_swaps, self._invented, draw
        )
        examples = [example for d in dialogues for example in self._examples(model.prepare(d))]
        return shuffled_steps(examples, lambda e: e.passage.size, settings.batch_tokens, generator)

    def collate(self, seeded: Sequence[Seeded]) -> MarkedBatch:
        settings = self._model.settings
        examples: list[Example] = [example for example, _ in seeded]
        packed = PackedPassages([example.passage for example in examples], settings)
        characters = np.flatnonzero(np.concatenate([example.usable for example in examples]))
        table = np.concatenate(
            [e.spans + shift * IS_TOKEN for e, shift in zip(examples, packed.offsets, strict=False)]
        )
        table[:, :2] = characters.searchsorted(table[:, :2])
        lengths = np.unique(packed.messages()[characters], return_counts=True)[1].tolist()
        spans = SpanTargets.build(
            lengths, table[:, :4].tolist(), 2, settings.mention_tokens, table[:, 4] == 1
        )
        ids = hide_tokens(packed, [seed for _, seed in seeded], settings)
        counts = dict.fromkeys(("finding", "labelling"), len(table) + len(examples))
        return MarkedBatch(packed.encoder_input(ids), torch.from_numpy(characters), spans, counts)

    def _examples(self, prepared: Prepared) -> list[Example]:
        model, terms = self._model, self._model.terms
        usable, marked = marked_spans(prepared.dialogue, prepared, model.settings.mention_tokens)
        rows = [
            (
                first,
                last,
                terms.term_ids.get(term, UNLABELLED),
                terms.status_ids.get(status, UNLABELLED),
                term != NO_MENTION,
            )
            for first, last, (term, status) in marked
        ]
        table, examples = np.array(rows, np.int64).reshape(-1, 5), []
        for passage in model.passages(prepared):
            (start, stop), (own_start, own_stop) = passage.span, passage.core
            spans = table[(start <= table[:, 0]) & (table[:, 1] < stop)]
            # What decides the status of a mention in the margin may lie outside the passage.
            spans[(spans[:, 0] < own_start) | (spans[:, 0] >= own_stop), 3] = UNLABELLED
            if usable[start:stop].any():
                examples.append(Example(passage, usable[start:stop], spans - start * IS_TOKEN))
        return examples
