"""A model's findings beside the gold ones, by window and by dialogue."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.model.samples import Encoded
from mgt.dialogue.prediction.reading import Reader
from mgt.dialogue.scoring import Pair, breakdown, fold, mean_scores
from mgt.dialogue.statuses import standard_labels, with_standard_statuses
from mgt.dialogue.windows import LabelledTurns, labelled_windows, window_breaks, window_of
from mgt.errors import InputError
from mgt.nn.batching import under_budget
from mgt.records import Dialogue, Label


class Comparison(NamedTuple):
    windows: list[Pair]
    dialogue: Pair


def is_labelled(dialogue: Dialogue) -> bool:
    return dialogue.has_spans or dialogue.windows is not None or dialogue.labels is not None


class Judge:
    def __init__(self, model: MGT, beam: int | None = None, precision: str = "auto") -> None:
        self._reader = Reader(model, beam, precision)

    def prepare(self, dialogue: Dialogue) -> tuple[Dialogue, Encoded]:
        if not is_labelled(dialogue):
            raise InputError(f"dialogue {dialogue.id} has no labels to score against")
        dialogue = with_standard_statuses(dialogue)
        return dialogue, self._reader.model.prepare(dialogue.messages, window_breaks(dialogue))

    def compare(self, dialogues: Iterable[tuple[Dialogue, Encoded]]) -> Iterator[Comparison]:
        reader = self._reader
        for group in under_budget(
            dialogues, lambda pair: len(pair[1].ids), 4 * reader.batch_tokens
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
                found = {reading.turns: standard_labels(reading.labels) for reading in readings}
                yield Comparison(
                    [(w.labels, found[turns]) for w, turns in zip(windows, scored, strict=True)],
                    (final_labels(dialogue, windows), fold(found[turns] for turns in folded)),
                )


def final_labels(dialogue: Dialogue, windows: Sequence[LabelledTurns]) -> list[Label]:
    """`windows` are the dialogue's labelled ones."""
    if dialogue.labels is not None:
        return fold([dialogue.labels])
    whole = window_of(dialogue.messages, 0, len(dialogue.messages))
    return fold([window.labels for window in windows] or [whole.labels])


def summarise(comparisons: Sequence[Comparison], by: Sequence[str] = ()) -> dict[str, Any]:
    """Scores by window, or by dialogue if there are no windows; and by dialogue in "dialogue"."""
    if not comparisons:
        raise InputError("there is no dialogue to score")
    windows = [pair for comparison in comparisons for pair in comparison.windows]
    dialogues = [comparison.dialogue for comparison in comparisons]
    return {
        "windows": len(windows),
        **mean_scores(windows or dialogues),
        "dialogue": {"dialogues": len(dialogues), **mean_scores(dialogues)},
        **{f"by_{field}": breakdown(windows or dialogues, field) for field in by},
    }
