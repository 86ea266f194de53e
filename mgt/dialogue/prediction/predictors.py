"""The two kinds of dialogue model behind one interface: results, and comparisons with gold."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mgt.dialogue.mentions import findings as from_mentions
from mgt.dialogue.mentions.judge import MentionJudge
from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.mentions.reading import MentionReader
from mgt.dialogue.mentions.terms import Names
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.prediction.evaluation import Judge
from mgt.dialogue.prediction.findings import findings_of
from mgt.dialogue.prediction.focus import Focus, focus_of
from mgt.dialogue.prediction.reading import Reader
from mgt.dialogue.scoring import Comparison
from mgt.nn.batching import under_budget
from mgt.nn.devices import BATCHES_AT_ONCE
from mgt.records import Dialogue, Finding


@dataclass(frozen=True)
class Result:
    dialogue: Dialogue
    findings: list[Finding]
    focus: Sequence[Sequence[Focus]] = ()  # for each finding, if asked for and there is a decoder


class MentionPredictor:
    context = "dialogue"

    def __init__(self, model: MentionModel, names: Names | None, floor: float | None) -> None:
        self.reader, self._names = MentionReader(model, names), names
        self._floor = model.settings.min_confidence if floor is None else floor
        self.options = repr((names, self._floor))  # all that decides results, beside the model

    def results(self, dialogues: Iterable[Dialogue], with_focus: bool) -> Iterator[Result]:
        reader, model = self.reader, self.reader.model
        prepared = ((dialogue, model.prepare(dialogue)) for dialogue in dialogues)
        budget = BATCHES_AT_ONCE * reader.batch_tokens
        for group in under_budget(prepared, lambda pair: len(pair[1].ids) + 1, budget):
            for (dialogue, _), sightings in zip(
                group, reader.read([p for _, p in group]), strict=True
            ):
                yield Result(
                    dialogue, from_mentions.findings_of(model, dialogue, sightings, self._floor)
                )

    def compare(self, dialogues: Iterable[Dialogue]) -> Iterator[Comparison]:
        dialogues, model = list(dialogues), self.reader.model
        judge = MentionJudge(model, dialogues, self._names, self._floor)
        return map(judge.compare, judge.read(map(judge.prepare, dialogues)))


class DecoderPredictor:
    def __init__(self, model: MGT, beam: int | None, floor: float | None) -> None:
        self.reader, self._floor = Reader(model, beam), floor or 0.0
        self.context, self.options = model.settings.context, repr((self.reader.beam, self._floor))

    def results(self, dialogues: Iterable[Dialogue], with_focus: bool) -> Iterator[Result]:
        reader, model = self.reader, self.reader.model
        prepared = ((dialogue, model.prepare(dialogue.messages)) for dialogue in dialogues)
        budget = BATCHES_AT_ONCE * reader.batch_tokens
        for group in under_budget(prepared, lambda pair: len(pair[1].ids) + 1, budget):
            read = reader.read([(encoded, reader.windows_of(encoded)) for _, encoded in group])
            for (dialogue, encoded), readings in zip(group, read, strict=True):
                findings = findings_of(dialogue, readings, model.labels)
                findings = [finding for finding in findings if finding.confidence >= self._floor]
                focus = focus_of(reader, encoded, readings, findings) if with_focus else ()
                yield Result(dialogue, findings, focus)

    def compare(self, dialogues: Iterable[Dialogue]) -> Iterator[Comparison]:
        judge = Judge(self.reader.model, self.reader.beam, floor=self._floor)
        return judge.compare(map(judge.prepare, dialogues))
