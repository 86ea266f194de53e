"""The findings of whole dialogues."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.prediction.evaluation import Judge, summarise
from mgt.dialogue.prediction.findings import findings_of
from mgt.dialogue.prediction.focus import Focus, focus_of
from mgt.dialogue.prediction.reading import Reader
from mgt.dialogue.prediction.tables import COLUMN, column_of, of_ids, with_column
from mgt.dialogue.readers.conventions import Conventions
from mgt.dialogue.readers.dialogues import (
    DialogueLike,
    as_dialogues,
    dialogues_of_rows,
    is_one_row,
    one_dialogue,
)
from mgt.dialogue.readers.frames import rows_of
from mgt.dialogue.readers.ids import with_unique_ids
from mgt.dialogue.readers.values import is_message
from mgt.errors import InputError
from mgt.io.hub import folder_of
from mgt.io.results import finished
from mgt.nn.batching import under_budget
from mgt.nn.devices import choose_device
from mgt.records import Dialogue, Finding

SHIPPED = Path(__file__).parents[2] / "pretrained"


def find_model(model: str | Path | None) -> Path:
    """A folder or a Hub name. None is the shipped model, and so is "default" unless it exists."""
    if model is None or (str(model) == "default" and not Path(model).exists()):
        return SHIPPED
    return folder_of(model)


@dataclass(frozen=True)
class Result:
    dialogue: Dialogue
    findings: list[Finding]
    focus: Sequence[Sequence[Focus]] = ()  # for each finding, if asked for


class Extractor:
    """Finds the medical terms of a consultation, each with its final status and its evidence."""

    def __init__(
        self,
        model: MGT | str | Path | None = None,
        beam: int | None = None,
        device: str | None = None,
        speakers: Mapping[str, str] | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        """As `load`, so that a cluster's worker can build one from the class alone."""
        if beam is not None and beam < 1:
            raise InputError(f"beam must be at least 1, got {beam}")
        self._speakers, self._columns = dict(speakers or {}), dict(columns or {})
        self._conventions()  # a bad option fails before the model loads
        if not isinstance(model, MGT):
            model = MGT.load(find_model(model)).to(choose_device(device))
        self.model, self.reader = model, Reader(model, beam)

    @classmethod
    def load(
        cls,
        folder: str | Path | None = None,
        device: str | None = None,
        beam: int | None = None,
        speakers: Mapping[str, str] | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> "Extractor":
        """Open a model folder, a Hub name or the shipped model, on a GPU if there is one."""
        return cls(folder, beam, device, speakers, columns)

    def save(self, folder: str | Path, half: bool = False) -> None:
        """Write the model folder, at half the size if `half` rounds the weights to float16."""
        self.model.save(Path(folder), torch.float16 if half else torch.float32)

    def extract(
        self, dialogue: DialogueLike, speakers: Mapping[str, str] | None = None
    ) -> list[Finding]:
        """`dialogue`: a transcript or a sentence, `role`/`content` messages, or a `Dialogue`."""
        return next(self.results([one_dialogue(dialogue, self._conventions(speakers))])).findings

    def extract_many(
        self, dialogues: Iterable[DialogueLike], speakers: Mapping[str, str] | None = None
    ) -> Iterator[list[Finding]]:
        """The same for a stream of dialogues, in batches, which is much faster than one by one."""
        read = as_dialogues(dialogues, self._conventions(speakers))
        return (result.findings for _, result in finished(read, self.results))

    def __call__(self, batch: Any) -> Any:
        """Add a column of findings to a data frame or batch that has a dialogue in each row."""
        conventions = self._conventions()
        if is_one_row(batch, conventions):
            return {
                **batch,
                COLUMN: self({key: [value] for key, value in batch.items()})[COLUMN][0],
            }
        rows = list(rows_of(batch))
        if rows and is_message(rows[0], conventions):
            raise InputError(
                "each row is a message, and a batch may end in the middle of a dialogue. Give the "
                "whole table to extract_table, or gather each dialogue's messages into one row"
            )
        results = self.results(dialogues_of_rows(rows, conventions))
        return with_column(batch, column_of([result.findings for result in results]))

    def extract_table(self, table: Any) -> Any:
        """A row of id and findings for each dialogue of a whole table, whatever its rows hold."""
        dialogues = dialogues_of_rows(rows_of(table), self._conventions())
        ids, findings = [], []
        for result in self.results(with_unique_ids(("table", d) for d in dialogues)):
            ids.append(result.dialogue.id)
            findings.append(result.findings)
        return of_ids(table, ids, column_of(findings))

    def _conventions(self, speakers: Mapping[str, str] | None = None) -> Conventions:
        return Conventions(self._speakers | dict(speakers or {}), self._columns)

    def results(self, dialogues: Iterable[Dialogue], with_focus: bool = False) -> Iterator[Result]:
        reader = self.reader
        prepared = ((dialogue, self.model.prepare(dialogue.messages)) for dialogue in dialogues)
        for group in under_budget(
            prepared, lambda pair: len(pair[1].ids) + 1, 4 * reader.batch_tokens
        ):
            read = reader.read([(encoded, reader.windows_of(encoded)) for _, encoded in group])
            for (dialogue, encoded), readings in zip(group, read, strict=True):
                findings = findings_of(dialogue, readings, self.model.labels)
                focus = focus_of(reader, encoded, readings, findings) if with_focus else ()
                yield Result(dialogue, findings, focus)

    def evaluate(self, dialogues: Iterable[DialogueLike], by: Sequence[str] = ()) -> dict[str, Any]:
        """Scores on labelled dialogues, as `mgt evaluate --json` prints them."""
        if unknown := set(by) - {"term", "status"}:
            raise InputError(f'by takes a list of "term" and "status", got {sorted(unknown)}')
        judge = Judge(self.model, self.reader.beam)
        read = as_dialogues(dialogues, self._conventions())
        comparisons = list(judge.compare(map(judge.prepare, read)))
        return summarise(comparisons, by) | {"context": self.model.settings.context}
