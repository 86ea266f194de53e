"""Finding and coding the mentions of whole reports."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mgt.errors import InputError
from mgt.io.hub import folder_of
from mgt.nn.batching import under_budget
from mgt.nn.devices import choose_device, computing_on
from mgt.records import Mention, Report
from mgt.spans.model import PassageBatch, SpanModel
from mgt.spans.passages import Subwords, overlapping

CHARACTERS_AT_ONCE = 200_000  # reports whose passages are sorted by length together
BATCH_TOKENS = {"cpu": 2560}
ACCELERATOR_BATCH_TOKENS = 32_768


@dataclass(frozen=True)
class Passage:
    report: int
    kind: str
    start: int
    stop: int


class SpanTagger:
    """Finds the mentions in a text of any length and gives each a valid code."""

    def __init__(self, model: SpanModel, device: torch.device, precision: str = "auto") -> None:
        self.model, self._device, self._precision = model.to(device), device, precision

    @classmethod
    def load(
        cls, folder: str | Path, device: str | None = None, precision: str = "auto"
    ) -> "SpanTagger":
        """Open a folder of `mgt spans train`, or a Hub name. `precision`: auto, bf16 or fp32."""
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(f"precision must be auto, bf16 or fp32, got {precision!r}")
        return cls(SpanModel.load(folder_of(folder)), choose_device(device), precision)

    def predict(self, text: str) -> list[Mention]:
        """The mentions of one text, in order."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, got {type(text).__name__}")
        return list(next(self.tag_reports([Report("", text)])).mentions)

    def tag_reports(self, reports: Iterable[Report]) -> Iterator[Report]:
        """Each report with its predicted mentions. Reports are read as they are needed."""
        for group in under_budget(reports, lambda report: len(report.text) + 1, CHARACTERS_AT_ONCE):
            for report, mentions in zip(group, self._tag(group), strict=True):
                yield replace(report, mentions=_without_crossings(mentions))

    @torch.no_grad()
    def _tag(self, reports: Sequence[Report]) -> list[list[Mention]]:
        model, settings = self.model, self.model.settings
        overlap = settings.mention_tokens
        subwords = [Subwords.of(report.text, model.tokenizer) for report in reports]
        passages = [
            Passage(index, kind, start, stop)
            for index, tokens in enumerate(subwords)
            for kind, frame in model.frames.items()
            for start, stop in overlapping(
                0, len(tokens.ids), frame.room(settings.passage_tokens, overlap), overlap
            )
        ]
        passages.sort(key=lambda passage: passage.start - passage.stop)
        budget = BATCH_TOKENS.get(self._device.type, ACCELERATOR_BATCH_TOKENS)
        mentions: list[list[Mention]] = [[] for _ in reports]
        with computing_on(self._device, self._precision):
            for group in under_budget(passages, lambda _: settings.passage_tokens, budget):
                for passage, first, last, chance, parts in self._find(group, subwords):
                    tokens, text = subwords[passage.report], reports[passage.report].text
                    # Of two overlapping passages, the one with more room around a span reports it.
                    middle = (first + last + 1) / 2
                    if (passage.start and middle < passage.start + overlap / 2) or (
                        passage.stop < len(tokens.ids) and middle >= passage.stop - overlap / 2
                    ):
                        continue
                    covered = text[tokens.starts[first] : tokens.ends[last]]
                    if words := covered.strip():  # some tokenizers count the space before a word
                        start = int(tokens.starts[first]) + covered.index(words)
                        code = model.codebook.best(words, parts, settings.name_weight)
                        mention = Mention(
                            start, start + len(words), words, passage.kind, code, chance
                        )
                        mentions[passage.report].append(mention)
        return mentions

    def _find(
        self, passages: Sequence[Passage], subwords: Sequence[Subwords]
    ) -> Iterator[tuple[Passage, int, int, float, list[torch.Tensor]]]:
        model = self.model
        texts = [(model.frames[p.kind], subwords[p.report].ids[p.start : p.stop]) for p in passages]
        lengths = torch.tensor([len(ids) for _, ids in texts])
        owner, offsets = torch.repeat_interleave(lengths), (lengths.cumsum(0) - lengths).tolist()
        states = model.encode(PassageBatch.build(texts, model.pad).to(self._device))
        found = model.heads.find(states, owner.to(self._device), model.threshold)
        parts, chances = [part.cpu() for part in found.parts], found.probability.tolist()
        for row, (first, last) in enumerate(found.spans.tolist()):
            index = int(owner[first])
            shift = passages[index].start - offsets[index]
            scores = [part[row] for part in parts]
            yield passages[index], first + shift, last + shift, chances[row], scores


def _without_crossings(mentions: Sequence[Mention]) -> tuple[Mention, ...]:
    """Mentions of a type may nest. Of two that coincide or cross, the likelier stays."""
    kept: list[Mention] = []
    reaching: list[Mention] = []
    for mention in sorted(mentions, key=lambda m: (m.start, -m.end)):
        kept += [other for other in reaching if other.end <= mention.start]
        reaching = [other for other in reaching if other.end > mention.start]
        rivals = [
            other
            for other in reaching
            if other.type == mention.type
            and (
                other.end < mention.end or (other.start, other.end) == (mention.start, mention.end)
            )
        ]
        if all(mention.confidence > rival.confidence for rival in rivals):
            reaching = [*(other for other in reaching if other not in rivals), mention]
    return tuple(sorted(kept + reaching, key=lambda m: (m.start, -m.end)))
