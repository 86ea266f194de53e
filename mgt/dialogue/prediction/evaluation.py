"""The decoder model's findings beside the gold ones, by window and by dialogue."""

from collections.abc import Iterable, Iterator

from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.model.samples import Encoded
from mgt.dialogue.prediction.reading import Reader
from mgt.dialogue.scoring import Comparison, final_labels, fold, scorable
from mgt.dialogue.statuses import standard_labels
from mgt.dialogue.windows import labelled_windows, window_breaks
from mgt.nn.batching import under_budget
from mgt.nn.devices import BATCHES_AT_ONCE
from mgt.records import Dialogue


class Judge:
    def __init__(
        self, model: MGT, beam: int | None = None, precision: str = "auto", floor: float = 0.0
    ) -> None:
        self._reader, self._floor = Reader(model, beam, precision), floor

    def prepare(self, dialogue: Dialogue) -> tuple[Dialogue, Encoded]:
        dialogue = scorable(dialogue)
        return dialogue, self._reader.model.prepare(dialogue.messages, window_breaks(dialogue))

    def compare(self, dialogues: Iterable[tuple[Dialogue, Encoded]]) -> Iterator[Comparison]:
        reader = self._reader
        for group in under_budget(
            dialogues, lambda pair: len(pair[1].ids), BATCHES_AT_ONCE * reader.batch_tokens
        ):
            plans, gold = [], [labelled_windows(d, encoded.lattice) for d, encoded in group]
            for (dialogue, encoded), windows in zip(group, gold, strict=True):
                scored = [window.turns for window in windows]
                # Gold and prediction are folded over the same windows, where gold is by window.
                same = scored and dialogue.labels is None and reader.model.reads_windows
                plans.append((scored, scored if same else reader.windows_of(encoded)))
            requests = [
                (encoded, list(dict.fromkeys(scored + folded)))
                for (_, encoded), (scored, folded) in zip(group, plans, strict=True)
            ]
            for (dialogue, _), windows, (scored, folded), readings in zip(
                group, gold, plans, reader.read(requests), strict=True
            ):
                found = {
                    reading.turns: standard_labels(
                        label for label, chance in reading.labels.items() if chance >= self._floor
                    )
                    for reading in readings
                }
                yield Comparison(
                    [(w.labels, found[turns]) for w, turns in zip(windows, scored, strict=True)],
                    (final_labels(dialogue, windows), fold(found[turns] for turns in folded)),
                )
