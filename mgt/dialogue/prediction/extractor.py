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
from mgt.dialogue.readers.dialogues import DialogueLike, as_dialogue
from mgt.errors import InputError
from mgt.nn.batching import under_budget
from mgt.nn.devices import choose_device
from mgt.records import Dialogue, Finding

SHIPPED = Path(__file__).parents[2] / "pretrained"


def find_model(folder: str | Path | None) -> Path:
    """None is the shipped model, and so is "default" unless a folder has that name."""
    return (
        SHIPPED
        if folder is None or (str(folder) == "default" and not Path(folder).exists())
        else Path(folder)
    )


@dataclass(frozen=True)
class Result:
    dialogue: Dialogue
    findings: list[Finding]
    focus: Sequence[Sequence[Focus]] = ()  # for each finding, if asked for


class Extractor:
    """Finds the medical terms of a consultation, each with its final status and its evidence."""

    def __init__(self, model: MGT, beam: int | None = None) -> None:
        if beam is not None and beam < 1:
            raise InputError(f"beam must be at least 1, got {beam}")
        self.model, self.reader = model, Reader(model, beam)

    @classmethod
    def load(
        cls, folder: str | Path | None = None, device: str | None = None, beam: int | None = None
    ) -> "Extractor":
        """Open a model folder, or the shipped model. It runs on a GPU if there is one."""
        return cls(MGT.load(find_model(folder)).to(choose_device(device)), beam)

    def save(self, folder: str | Path, half: bool = False) -> None:
        """Write the model folder, at half the size if `half` rounds the weights to float16."""
        self.model.save(Path(folder), torch.float16 if half else torch.float32)

    def extract(
        self, dialogue: DialogueLike, speakers: Mapping[str, str] | None = None
    ) -> list[Finding]:
        """`dialogue`: a transcript, a list of `role`/`content` messages, or a `Dialogue`."""
        return next(self.extract_many([dialogue], speakers))

    def extract_many(
        self, dialogues: Iterable[DialogueLike], speakers: Mapping[str, str] | None = None
    ) -> Iterator[list[Finding]]:
        """The same for a stream of dialogues, in batches, which is much faster than one by one."""
        if isinstance(dialogues, str):
            raise InputError("dialogues is one string; pass a list of them, or call extract")
        return (r.findings for r in self.results(as_dialogue(d, speakers) for d in dialogues))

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
        comparisons = list(judge.compare(judge.prepare(as_dialogue(d)) for d in dialogues))
        return summarise(comparisons, by) | {"context": self.model.settings.context}
