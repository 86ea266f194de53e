"""Training passages for the joint model: sentences, sampled and packed."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from mgt.nn.span_heads import UNLABELLED, SpanTargets
from mgt.records import Report
from mgt.spans.model import PassageBatch, SpanModel
from mgt.spans.passages import Subwords, overlapping
from mgt.training.stage import Seeded, shuffled_steps

log = logging.getLogger(__name__)

CUE_SHARE = 0.3  # a word is a cue if this share of its occurrences lie in mentions
OPEN_PASSAGES = 8


@dataclass(frozen=True)
class Sentence:
    ids: NDArray[np.int64]
    spans: list[list[int]]  # first token, last token, then the class of each part
    always: bool  # an empty sentence is sampled, unless it looks as if it had a mention


Passage = tuple[str, list[Sentence]]  # entity type, sentences


class PassageExamples:
    """The sentences of some reports, once for each entity type, ready to be packed."""

    def __init__(self, model: SpanModel, reports: Sequence[Report], empty_rate: float) -> None:
        self._frames, self._pad, self._settings = model.frames, model.pad, model.settings
        self._parts, self._empty_rate = len(model.codebook.sizes), empty_rate
        self._room = {
            kind: frame.room(model.settings.passage_tokens, model.settings.mention_tokens)
            for kind, frame in model.frames.items()
        }
        tokenised = [(report, Subwords.of(report.text, model.tokenizer)) for report in reports]
        self._sentences = {}
        for kind in model.frames:
            cues = _cues(reports, kind)
            self._sentences[kind] = [
                list(self._split(model, report, subwords, kind, cues))
                for report, subwords in tokenised
            ]

    def plan(self, random: np.random.Generator) -> list[list[Passage]]:
        passages: list[Passage] = []
        for kind, reports in self._sentences.items():
            sentences = [
                sentence
                for index in random.permutation(len(reports))
                for sentence in reports[index]
                if sentence.always or random.random() < self._empty_rate
            ]
            passages += [(kind, packed) for packed in _pack(sentences, self._room[kind])]
        size, budget = self._settings.passage_tokens, self._settings.batch_tokens
        return shuffled_steps(passages, lambda _: size, budget, random)

    def collate(self, examples: Sequence[Seeded]) -> PassageBatch:
        rows, lengths, offset = [], [], 0
        for (_, sentences), _ in examples:
            for sentence in sentences:
                rows += [[a + offset, z + offset, *parts] for a, z, *parts in sentence.spans]
                offset += len(sentence.ids)
            lengths.append(sum(len(sentence.ids) for sentence in sentences))
        spans = SpanTargets.build(lengths, rows, self._parts, self._settings.mention_tokens)
        counts = dict.fromkeys(["recognition", "normalisation"], len(examples))
        return replace(self._inputs(examples), spans=spans, counts=counts)

    def collate_masked(self, examples: Sequence[Seeded], mask_id: int) -> PassageBatch:
        """The same passages for pre-training. `text_tokens` then holds the masked places."""
        batch = self._inputs(examples)
        draws = [
            np.random.default_rng(seed).random(sum(len(s.ids) for s in sentences))
            for (_, sentences), seed in examples
        ]
        draw = torch.from_numpy(np.concatenate(draws)) / max(self._settings.mask_rate, 1e-9)
        chosen, ids = batch.text_tokens[draw < 1], batch.ids.clone()
        ids.view(-1)[batch.text_tokens[draw < 0.9]] = mask_id  # the rest stay, as in real text
        answers = batch.ids.view(-1)[chosen]
        counts = {"masked tokens": len(chosen)}
        return replace(batch, ids=ids, text_tokens=chosen, masked_ids=answers, counts=counts)

    def _inputs(self, examples: Sequence[Seeded]) -> PassageBatch:
        passages = [
            (self._frames[kind], np.concatenate([sentence.ids for sentence in sentences]))
            for (kind, sentences), _ in examples
        ]
        return PassageBatch.build(passages, self._pad)

    def _split(
        self, model: SpanModel, report: Report, subwords: Subwords, kind: str, cues: set[str]
    ) -> Iterator[Sentence]:
        longest, spans = self._settings.mention_tokens, []
        for mention in report.mentions:
            first, last = subwords.covering(mention.start, mention.end)
            if mention.type != kind:
                continue
            if 0 <= last - first < longest:
                spans.append([first, last, *model.codebook.classes_of(mention.code, UNLABELLED)])
            else:
                log.warning(
                    "%s: the mention at %d-%d has %d tokens and is left out; mention_tokens is %d",
                    *(report.id, mention.start, mention.end, last - first + 1, longest),
                )
        for sentence in subwords.sentences(report.text, [(a, z) for a, z, *_ in spans]):
            for start, stop in overlapping(*sentence, self._room[kind], longest):
                inside = [
                    [a - start, z - start, *parts]
                    for a, z, *parts in spans
                    if start <= a and z < stop
                ]
                text = report.text[subwords.starts[start] : subwords.ends[stop - 1]]
                always = bool(inside) or not cues.isdisjoint(_words(text))
                yield Sentence(subwords.ids[start:stop], inside, always)


def _words(text: str) -> list[str]:
    return [word.strip(".,;:()") for word in text.casefold().split()]


def _cues(reports: Sequence[Report], kind: str) -> set[str]:
    everywhere = Counter(word for report in reports for word in _words(report.text))
    in_mentions = Counter(
        word
        for report in reports
        for m in report.mentions
        if m.type == kind
        for word in _words(m.text)
    )
    return {word for word, count in in_mentions.items() if count >= CUE_SHARE * everywhere[word]}


def _pack(sentences: Sequence[Sentence], room: int) -> list[list[Sentence]]:
    """First fit among the latest passages, which fills them and keeps neighbours near."""
    passages: list[list[Sentence]] = []
    free: list[int] = []
    for sentence in sentences:
        recent = range(max(len(free) - OPEN_PASSAGES, 0), len(free))
        index = next((i for i in recent if free[i] >= len(sentence.ids)), len(free))
        if index == len(free):
            passages.append([])
            free.append(room)
        passages[index].append(sentence)
        free[index] -= len(sentence.ids)
    return passages
