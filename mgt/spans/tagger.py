"""Finding and coding the mentions of whole reports."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mgt.errors import InputError
from mgt.io.hub import folder_of
from mgt.nn.batching import under_budget
from mgt.nn.devices import choose_device, computing_on
from mgt.nn.layers import pack_linear
from mgt.records import Mention, Report
from mgt.spans.batches import NO_WORDS, Tokens
from mgt.spans.dictionary import read_words
from mgt.spans.model import SpanModel
from mgt.spans.overlaps import without_crossings, without_overlaps
from mgt.spans.passages import FIRM_END, Stretch, sentences_of, stretches
from mgt.spans.subwords import Subwords
from mgt.spans.voting import LEAST_VOTE, vote

CHARACTERS_AT_ONCE = 200_000  # reports whose passages are sorted by length together
BATCH_TOKENS = {"cpu": 2560}
ACCELERATOR_BATCH_TOKENS = 32_768

Paths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Passage:
    report: int
    subwords: Subwords  # the whole report's
    kind: str | None
    stretch: Stretch
    tokens: Tokens
    size: int  # with its frame and its words


class SpanTagger:
    """Finds the mentions in a text of any length, and gives each a type and any code."""

    def __init__(
        self, models: Sequence[SpanModel], device: torch.device, precision: str = "auto"
    ) -> None:
        self.models = [model.to(device) for model in models]
        self._device, self._precision = device, precision

    @classmethod
    def load(
        cls,
        folder: Paths,
        device: str | None = None,
        precision: str = "auto",
        lexicon: Paths = (),
        encoding: str = "utf-8",
    ) -> "SpanTagger":
        """Open a folder of `mgt spans train`, or a Hub name. Several of them vote.

        `precision` is auto, bf16 or fp32. `lexicon` names files of words to add to those that
        the model was trained with.
        """
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(f"precision must be auto, bf16 or fp32, got {precision!r}")
        names, chosen = _listed(folder), choose_device(device)
        models = [SpanModel.load(folder_of(name)) for name in names]
        if not models:
            raise InputError("no model is named")
        for name, model in zip(names, models, strict=True):
            if odd := sorted(set(model.scheme.types) ^ set(models[0].scheme.types)):
                raise InputError(
                    f"{names[0]} and {name} cannot vote: only one has the type {', '.join(odd)}"
                )
            if lexicon:
                if not model.dictionary:
                    raise InputError(f"{name} was trained without --lexicon, so it cannot use one")
                model.add_words(read_words(_listed(lexicon), model.codebook.names, encoding))
            if chosen.type == "cpu" and precision != "fp32" and model.on_lattice:
                pack_linear(model.encoder)
        return cls(models, chosen, precision)

    def predict(self, text: str) -> list[Mention]:
        """The mentions of one text, in order."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, got {type(text).__name__}")
        return list(next(self.tag_reports([Report("", text)])).mentions)

    def tag_reports(self, reports: Iterable[Report]) -> Iterator[Report]:
        """Each report with its predicted mentions. Reports are read as they are needed."""
        overlaps = any(model.scheme.overlaps for model in self.models)
        settle = without_crossings if overlaps else without_overlaps
        for group in under_budget(reports, lambda report: len(report.text) + 1, CHARACTERS_AT_ONCE):
            for report, mentions in zip(group, self._tag(group), strict=True):
                yield replace(report, mentions=settle(_on_given_tokens(mentions, report)))

    def _tag(self, reports: Sequence[Report]) -> list[list[Mention]]:
        if len(self.models) == 1:
            return self._candidates(self.models[0], reports, self.models[0].threshold)
        thresholds = [model.threshold for model in self.models]
        ballots = [self._candidates(model, reports, LEAST_VOTE) for model in self.models]
        return [vote(own, thresholds) for own in zip(*ballots, strict=True)]

    @torch.no_grad()
    def _candidates(
        self, model: SpanModel, reports: Sequence[Report], threshold: float
    ) -> list[list[Mention]]:
        passages = [p for i, r in enumerate(reports) for p in self._passages(model, i, r.text)]
        passages.sort(key=lambda passage: -passage.size)
        budget = BATCH_TOKENS.get(self._device.type, ACCELERATOR_BATCH_TOKENS)
        mentions: list[list[Mention]] = [[] for _ in reports]
        with computing_on(self._device, self._precision):
            for group in under_budget(passages, lambda passage: passage.size, budget):
                for passage, first, last, chance, parts in self._find(model, group, threshold):
                    if not passage.stretch.low <= (first + last + 1) / 2 < passage.stretch.high:
                        continue
                    start, text = int(passage.subwords.starts[first]), reports[passage.report].text
                    covered = text[start : passage.subwords.ends[last]]
                    if words := covered.strip():  # some tokenizers count the space before a word
                        start += covered.index(words)
                        label = model.label(words, passage.kind, parts)
                        mention = Mention(start, start + len(words), words, *label, chance)
                        mentions[passage.report].append(mention)
        return mentions

    def _passages(self, model: SpanModel, report: int, text: str) -> Iterator[Passage]:
        settings = model.settings
        subwords, overlap = model.splitter.split(text), settings.mention_tokens
        words = model.dictionary.words_in(text, subwords) if model.dictionary else NO_WORDS
        tokens, sentences = Tokens.of(subwords.ids, words), [(0, len(subwords.ids))]
        if settings.passages == "sentences":
            sentences = sentences_of(text, subwords, words[:, :2].tolist(), FIRM_END)
        for kind, frame in model.frames.items():
            room = frame.room(settings.passage_tokens, overlap)
            for stretch in stretches(sentences, room, overlap):
                part = tokens.part(stretch.start, stretch.stop)
                size = settings.passage_tokens - room + len(part.ids) + len(part.words)
                yield Passage(report, subwords, kind, stretch, part, size)

    def _find(
        self, model: SpanModel, passages: Sequence[Passage], threshold: float
    ) -> Iterator[tuple[Passage, int, int, float, list[torch.Tensor]]]:
        batch = model.batch_of([(model.frames[p.kind], p.tokens) for p in passages])
        lengths = torch.tensor([len(passage.tokens.ids) for passage in passages])
        owner, offsets = torch.repeat_interleave(lengths), (lengths.cumsum(0) - lengths).tolist()
        states = model.encode(batch.to(self._device))
        found = model.heads.find(states, owner.to(self._device), threshold)
        parts, chances = [part.cpu() for part in found.parts], found.probability.tolist()
        for row, (first, last) in enumerate(found.spans.tolist()):
            index = int(owner[first])
            shift = passages[index].stretch.start - offsets[index]
            scores = [part[row] for part in parts]
            yield passages[index], first + shift, last + shift, chances[row], scores


def _listed(paths: Paths) -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else paths


def _on_given_tokens(mentions: list[Mention], report: Report) -> list[Mention]:
    """A CoNLL file says where a mention can start and end."""
    if not report.tokens:
        return mentions
    starts, ends = map(set, zip(*report.tokens, strict=True))
    return [mention for mention in mentions if mention.start in starts and mention.end in ends]
