"""Options and steps that several commands share."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from mgt.errors import InputError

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


def speaker_mapping(pairs: Sequence[str] | None) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"--speaker takes NAME=ROLE, such as 护士=doctor, got {pair!r}")
    return {name: role for name, _, role in (pair.rpartition("=") for pair in pairs or ())}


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
