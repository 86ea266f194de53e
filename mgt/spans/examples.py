"""Training passages for the joint model: sentences, sampled and packed."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from mgt.nn.batching import under_budget
from mgt.nn.span_heads import SpanTargets
from mgt.records import Mention, Report
from mgt.spans.batches import NO_WORDS, PassageBatch, Tokens
from mgt.spans.dictionary import HeldOut
from mgt.spans.model import SpanModel
from mgt.spans.passages import SENTENCE_END, overlapping, sentences_of
from mgt.spans.subwords import Subwords, edges_of
from mgt.training.stage import Seeded, shuffled_steps

log = logging.getLogger(__name__)

CUE_SHARE = 0.3  # a word is a cue if this share of its occurrences lie in mentions
OPEN_PASSAGES = 8


@dataclass(frozen=True)
class Sentence:
    tokens: Tokens
    spans: list[list[int]]  # first token, last token, then the class of each part
    rate: float | None  # its chance of being in an epoch, unless it is in all

    def __len__(self) -> int:
        return len(self.tokens.ids)


Passage = tuple[str | None, list[Sentence]]  # the type that its question asks for, and its text


class PassageExamples:
    """The sentences of some reports, once for each pass, ready to be packed."""

    def __init__(
        self,
        model: SpanModel,
        reports: Sequence[Report],
        empty_rate: float,
        dictionary: HeldOut | None = None,
        renamed: Sequence[Report] = (),
    ) -> None:
        self._frames, self._settings = model.frames, model.settings
        self._parts, self._empty_rate = len(model.heads.classes), empty_rate
        self._batch_of = model.batch_of
        self._room = {
            kind: frame.room(model.settings.passage_tokens, model.settings.mention_tokens)
            for kind, frame in model.frames.items()
        }
        cues = {kind: _cues(reports, kind) for kind in model.frames}
        self._sentences: dict[str | None, list[list[Sentence]]] = {kind: [] for kind in cues}
        for index, report in enumerate([*reports, *renamed]):
            subwords = model.splitter.split(report.text, edges_of(report))
            words = dictionary.words_in(report, subwords) if dictionary else NO_WORDS
            tokens = Tokens.of(subwords.ids, words)
            for kind, own in self._sentences.items():
                sentences = self._split(model, report, subwords, tokens, kind, cues[kind])
                if index >= len(reports):
                    sentences = (replace(s, rate=model.settings.rename_rate) for s in sentences)
                own.append(list(sentences))

    def plan(self, random: np.random.Generator) -> list[list[Passage]]:
        passages: list[Passage] = []
        for kind, reports in self._sentences.items():
            kept = [
                [s for s in reports[index] if s.rate is None or random.random() < s.rate]
                for index in random.permutation(len(reports))
            ]
            if kind is None:  # each report by itself, as prediction reads it
                packed = [run for own in kept for run in under_budget(own, len, self._room[kind])]
            else:  # a question costs the same for a short passage as for a full one
                packed = _pack([sentence for own in kept for sentence in own], self._room[kind])
            passages += [(kind, sentences) for sentences in packed]
        return shuffled_steps(passages, self._size, self._settings.batch_tokens, random)

    def collate(self, examples: Sequence[Seeded]) -> PassageBatch:
        rows, lengths, offset = [], [], 0
        for (_, sentences), _ in examples:
            for sentence in sentences:
                rows += [[a + offset, z + offset, *parts] for a, z, *parts in sentence.spans]
                offset += len(sentence)
            lengths.append(sum(map(len, sentences)))
        spans = SpanTargets.build(lengths, rows, self._parts, self._settings.mention_tokens)
        counts = dict.fromkeys(["recognition", "normalisation"], len(examples))
        return replace(self._inputs(examples), spans=spans, counts=counts)

    def collate_masked(self, examples: Sequence[Seeded], mask_id: int) -> PassageBatch:
        """The same passages for pre-training. `text_tokens` then holds the masked places."""
        batch = self._inputs(examples)
        draws = [
            np.random.default_rng(seed).random(sum(map(len, sentences)))
            for (_, sentences), seed in examples
        ]
        draw = torch.from_numpy(np.concatenate(draws)) / max(self._settings.mask_rate, 1e-9)
        chosen, ids = batch.text_tokens[draw < 1], batch.ids.clone()
        ids.view(-1)[batch.text_tokens[draw < 0.9]] = mask_id  # the rest stay, as in real text
        answers = batch.ids.view(-1)[chosen]
        counts = {"masked tokens": len(chosen)}
        return replace(batch, ids=ids, text_tokens=chosen, masked_ids=answers, counts=counts)

    def _size(self, passage: Passage) -> int:
        kind, sentences = passage
        return sum(map(len, sentences)) if kind is None else self._settings.passage_tokens

    def _inputs(self, examples: Sequence[Seeded]) -> PassageBatch:
        return self._batch_of(
            [
                (self._frames[kind], Tokens.joined([sentence.tokens for sentence in sentences]))
                for (kind, sentences), _ in examples
            ]
        )

    def _split(
        self,
        model: SpanModel,
        report: Report,
        subwords: Subwords,
        tokens: Tokens,
        kind: str | None,
        cues: set[str],
    ) -> Iterator[Sentence]:
        longest, spans = self._settings.mention_tokens, []
        for mention in _asked_for(report, kind):
            first, last = subwords.covering(mention.start, mention.end)
            if 0 <= last - first < longest:
                spans.append([first, last, *model.classes_of(mention)])
            else:
                log.warning(
                    "%s: the mention at %d-%d has %d tokens and is left out; mention_tokens is %d",
                    *(report.id, mention.start, mention.end, last - first + 1, longest),
                )
        unbroken = [(a, z) for a, z, *_ in spans] + tokens.words[:, :2].tolist()
        for sentence in sentences_of(report.text, subwords, unbroken, SENTENCE_END):
            for start, stop in overlapping(*sentence, self._room[kind], longest):
                inside = [
                    [a - start, z - start, *parts]
                    for a, z, *parts in spans
                    if start <= a and z < stop
                ]
                text = report.text[subwords.starts[start] : subwords.ends[stop - 1]]
                always = bool(inside) or not cues.isdisjoint(_words(text))
                yield Sentence(
                    tokens.part(start, stop), inside, None if always else self._empty_rate
                )


def _asked_for(report: Report, kind: str | None) -> list[Mention]:
    return [mention for mention in report.mentions if kind in (None, mention.type)]


def _words(text: str) -> list[str]:
    return [word.strip(".,;:()") for word in text.casefold().split()]


def _cues(reports: Sequence[Report], kind: str | None) -> set[str]:
    everywhere = Counter(word for report in reports for word in _words(report.text))
    in_mentions = Counter(
        word for report in reports for m in _asked_for(report, kind) for word in _words(m.text)
    )
    return {word for word, count in in_mentions.items() if count >= CUE_SHARE * everywhere[word]}


def _pack(sentences: Sequence[Sentence], room: int) -> list[list[Sentence]]:
    """First fit among the latest passages, which fills them and keeps neighbours near."""
    passages: list[list[Sentence]] = []
    free: list[int] = []
    for sentence in sentences:
        recent = range(max(len(free) - OPEN_PASSAGES, 0), len(free))
        index = next((i for i in recent if free[i] >= len(sentence)), len(free))
        if index == len(free):
            passages.append([])
            free.append(room)
        passages[index].append(sentence)
        free[index] -= len(sentence)
    return passages
