"""The findings of whole dialogues."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mgt.dialogue.mentions.model import KIND, MentionModel
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.prediction.predictors import DecoderPredictor, MentionPredictor, Result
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
from mgt.dialogue.scoring import summarise
from mgt.dialogue.term_lists import TermsLike, read_terms
from mgt.errors import InputError
from mgt.io.hub import folder_of
from mgt.io.model_folder import kind_of
from mgt.io.results import finished
from mgt.nn.devices import choose_device
from mgt.records import Dialogue, Finding

SHIPPED = Path(__file__).parents[2] / "pretrained"


def find_model(model: str | Path | None) -> Path:
    """A folder or a Hub name. None is the shipped model, and so is "default" unless it exists."""
    if model is None or (str(model) == "default" and not Path(model).exists()):
        return SHIPPED
    return folder_of(model)


def load_model(folder: Path) -> MentionModel | MGT:
    return MentionModel.load(folder) if kind_of(folder) == KIND else MGT.load(folder)


class Extractor:
    """Finds the medical terms of a consultation, each with its final status and its evidence."""

    def __init__(
        self,
        model: MentionModel | MGT | str | Path | None = None,
        beam: int | None = None,
        device: str | None = None,
        speakers: Mapping[str, str] | None = None,
        columns: Mapping[str, str] | None = None,
        terms: TermsLike | None = None,
        min_confidence: float | None = None,
    ) -> None:
        """As `load`, so that a cluster's worker can build one from the class alone."""
        if beam is not None and beam < 1:
            raise InputError(f"beam must be at least 1, got {beam}")
        self._speakers, self._columns = dict(speakers or {}), dict(columns or {})
        self._conventions()  # a bad option fails before the model loads
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence must lie from 0 to 1, got {min_confidence}")
        names = None if terms is None else read_terms(terms)
        if not isinstance(model, MentionModel | MGT):
            model = load_model(find_model(model)).to(choose_device(device))
        if isinstance(model, MGT) and names:
            raise InputError(
                "this model has a decoder, which writes only its own terms; drop --terms"
            )
        self.model = model
        self.predictor = (
            DecoderPredictor(model, beam, min_confidence)
            if isinstance(model, MGT)
            else MentionPredictor(model, names, min_confidence)
        )

    @classmethod
    def load(
        cls,
        folder: str | Path | None = None,
        device: str | None = None,
        beam: int | None = None,
        speakers: Mapping[str, str] | None = None,
        columns: Mapping[str, str] | None = None,
        terms: TermsLike | None = None,
        min_confidence: float | None = None,
    ) -> "Extractor":
        """Open a model folder, a Hub name or the shipped model, on a GPU if there is one.

        Args:
            terms: report these in place of the model's own. A file with a term and its other names
                on each line, or a dict of the same, or a list.
            min_confidence: less sure findings are left out. The model has a default.
        """
        return cls(folder, beam, device, speakers, columns, terms, min_confidence)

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
        return self.predictor.results(dialogues, with_focus)

    def evaluate(self, dialogues: Iterable[DialogueLike], by: Sequence[str] = ()) -> dict[str, Any]:
        """Scores on labelled dialogues, as `mgt evaluate --json` prints them."""
        if unknown := set(by) - {"term", "status"}:
            raise InputError(f'by takes a list of "term" and "status", got {sorted(unknown)}')
        comparisons = list(self.predictor.compare(as_dialogues(dialogues, self._conventions())))
        return summarise(comparisons, by) | {"context": self.predictor.context}
