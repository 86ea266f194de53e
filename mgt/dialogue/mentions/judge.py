"""The mention model's findings beside the gold ones, on the terms that the data labels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mgt.dialogue.labels import labels_of
from mgt.dialogue.mentions.calibration import Calibration
from mgt.dialogue.mentions.findings import confident, verdicts_of
from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.mentions.passages import Prepared
from mgt.dialogue.mentions.reading import MentionReader, Sighting
from mgt.dialogue.mentions.terms import Names, Terms, term_by_name
from mgt.dialogue.scoring import Comparison, Pair, final_labels, scorable
from mgt.dialogue.statuses import standard_labels
from mgt.dialogue.windows import LabelledTurns, labelled_windows, window_breaks
from mgt.nn.batching import under_budget
from mgt.records import Dialogue, Label
from mgt.text.plain import name_key


class Reading(NamedTuple):
    windows: list[LabelledTurns]
    final: list[Label]
    sightings: list[Sighting]  # of listed terms, in the turns that the gold labels cover


def names_to_score(known: Terms, dialogues: Iterable[Dialogue], given: Names | None) -> Names:
    """The data's terms and the given ones. A mere other spelling of one of them is left out.

    Data that has terms for both 高热 and 发热 labels a mention with one, so neither implies the other.
    """
    terms = sorted({label.term for dialogue in dialogues for label in labels_of(dialogue)})
    own = known.with_names(t for t in known.labels.terms if t in terms)
    own = {term: [name for name in names if name not in own] for term, names in own.items()}
    aliases = term_by_name(own)
    new = {term: () for term in terms if name_key(term) not in aliases}
    return own | new | dict(given or {})


class MentionJudge:
    def __init__(
        self, model: MentionModel, names: Names, floor: float, precision: str = "auto"
    ) -> None:
        self._model, self._floor = model, floor
        self._reader = MentionReader(model, names, precision)

    def prepare(self, dialogue: Dialogue) -> Prepared:
        return self._model.prepare(scorable(dialogue), window_breaks(dialogue))

    def read(self, dialogues: Iterable[Prepared]) -> Iterator[Reading]:
        for group in under_budget(dialogues, lambda d: len(d.ids), 4 * self._reader.batch_tokens):
            for prepared, sightings in zip(group, self._reader.read(group), strict=True):
                dialogue = prepared.dialogue
                windows = labelled_windows(dialogue, prepared.lattice)
                listed = [sighting for sighting in sightings if sighting.term]
                if windows and dialogue.labels is None:
                    covered = {turn for window in windows for turn in range(*window.turns)}
                    listed = [sighting for sighting in listed if sighting.turn in covered]
                yield Reading(windows, final_labels(dialogue, windows), listed)

    def compare(self, reading: Reading) -> Comparison:
        windows: list[Pair] = [
            (labels, self._labels(s for s in reading.sightings if first <= s.turn < stop))
            for (first, stop), labels in reading.windows
        ]
        return Comparison(windows, (reading.final, self._labels(reading.sightings)))

    def calibration(self, readings: Sequence[Reading]) -> Calibration:
        return Calibration.fit(
            [
                (v.of_term, v.of_status, (v.term, v.status) in reading.final)
                for reading in readings
                for v in verdicts_of(reading.sightings, self._model.terms.labels.statuses)
            ]
        )

    def _labels(self, sightings: Iterable[Sighting]) -> tuple[Label, ...]:
        found = confident(self._model, sightings, self._floor)
        return standard_labels(Label(str(verdict.term), verdict.status) for verdict, _ in found)
