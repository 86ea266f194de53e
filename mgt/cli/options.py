"""Options and steps that several commands share."""

import gc
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from mgt.errors import InputError

log = logging.getLogger(__name__)

Record = TypeVar("Record")

Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. A GPU if there is one.")]
Encoding = Annotated[str, Option(help="The encoding of the input files, such as gb18030.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder for the model.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the model or run in --out.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the last checkpoint in --out.")]
SpeakerMap = Annotated[
    list[str] | None,
    Option(
        "--speaker",
        metavar="NAME=ROLE",
        help="Read NAME as doctor or patient, or else as ignored or text. Repeatable.",
    ),
]
ColumnMap = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="FIELD=NAME",
        help="The column or key that holds dialogue_id, speaker, text or messages. Repeatable.",
    ),
]
Separator = Annotated[
    str | None,
    Option(help="How the lines between a transcript's consultations start; or blank, or none."),
]
ReplaceOutput = Annotated[
    bool, Option("--overwrite", help="Replace -o even if it holds something other than results.")
]
ResumeOutput = Annotated[bool, Option("--resume", help="Go on with the partial results of -o.")]
SkipBad = Annotated[
    bool, Option("--skip-bad", help="Skip the records that cannot be read, and list them.")
]


def pairs_of(given: Sequence[str] | None, usage: str) -> dict[str, str]:
    for pair in given or ():
        if "=" not in pair:
            raise InputError(f"{usage}, got {pair!r}")
    return {name: value for name, _, value in (pair.rpartition("=") for pair in given or ())}


class Skipped(list[str]):
    """The bad records of a run, each reported as it is met."""

    def add(self, error: InputError) -> None:
        if str(error) not in self[-1:]:
            log.warning("skipped %s", error)
            self.append(str(error))

    def check(self, records: Iterable[Record]) -> Iterator[Record]:
        """`records`, unless every one turns out to be bad."""
        is_empty = True
        for record in records:
            is_empty = False
            yield record
        if self and is_empty:
            raise InputError("no record could be read")
        if self:
            log.warning("%d bad records were skipped", len(self))


@contextmanager
def importing_torch() -> Iterator[None]:
    """Set the process up for torch, around its first import."""
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        # Large tensors are mapped afresh each time. In small pages that doubles a long step.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.disable()  # sweeping its objects, now and at exit, is a fifth of a short command
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
