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
from mgt.nn.devices import BATCHES_AT_ONCE
from mgt.records import Dialogue, Label, is_doctors
from mgt.text.plain import name_key


class Reading(NamedTuple):
    windows: list[LabelledTurns]
    final: list[Label]
    sightings: list[Sighting]  # of listed terms, in the turns that the gold labels cover


def _names_to_score(known: Terms, terms: Sequence[str], given: Names | None) -> Names:
    """The data's terms and the given ones. A mere other spelling of one of them is left out.

    Data with terms for both 高热 and 发热 labels a mention with one, which implies no other.
    """
    own = known.with_names(t for t in known.labels.terms if t in terms)
    own = {term: [name for name in names if name not in own] for term, names in own.items()}
    aliases = term_by_name(own)
    new = {term: () for term in terms if name_key(term) not in aliases}
    return own | new | dict(given or {})


class MentionJudge:
    def __init__(
        self,
        model: MentionModel,
        data: Sequence[Dialogue],
        given: Names | None,
        floor: float,
        precision: str = "auto",
    ) -> None:
        labels = {label for dialogue in data for label in standard_labels(labels_of(dialogue))}
        names = _names_to_score(model.terms, sorted({label.term for label in labels}), given)
        self._has_sides = any(is_doctors(label.status) for label in labels)
        self._model, self._floor = model, floor
        self._reader = MentionReader(model, names, precision)

    def prepare(self, dialogue: Dialogue) -> Prepared:
        return self._model.prepare(scorable(dialogue), window_breaks(dialogue))

    def read(self, dialogues: Iterable[Prepared]) -> Iterator[Reading]:
        budget = BATCHES_AT_ONCE * self._reader.batch_tokens
        for group in under_budget(dialogues, lambda d: len(d.ids), budget):
            for prepared, sightings in zip(group, self._reader.read(group), strict=True):
                dialogue = prepared.dialogue
                windows = labelled_windows(dialogue, prepared.lattice)
                listed = [self._on_the_datas_sides(s) for s in sightings if s.term]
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

    def calibration(self, readings: Sequence[Reading], start: Calibration) -> Calibration:
        return start.fit(
            [
                (v.of_term, v.of_status, (v.term, v.status) in reading.final)
                for reading in readings
                for v in verdicts_of(reading.sightings, self._model.terms.labels.statuses)
            ]
        )

    def _on_the_datas_sides(self, sighting: Sighting) -> Sighting:
        """Data with no statuses for the doctor's view calls that view present or absent."""
        ids, statuses = self._model.terms.status_ids, sighting.statuses.copy()
        for status, index in () if self._has_sides else ids.items():
            if (plain := ids.get(status.removeprefix("doctor-"), index)) != index:
                statuses[plain], statuses[index] = statuses[plain] + statuses[index], 0
        return sighting._replace(statuses=statuses)

    def _labels(self, sightings: Iterable[Sighting]) -> tuple[Label, ...]:
        found = confident(self._model, sightings, self._floor)
        return standard_labels(Label(str(verdict.term), verdict.status) for verdict, _ in found)
