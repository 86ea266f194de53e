"""The one way in which a file is written."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from mgt.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write to. `path` then holds all that was written, or else what it held before."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def results_to(
    path: Path | None, inputs: Sequence[Path], encoding: str = "utf-8"
) -> Iterator[TextIO]:
    """Standard output, or a file that replaces `path` only once it is complete."""
    if path is None:
        yield sys.stdout
        return
    if path.is_dir():
        raise InputError(f"{path} is a folder; -o takes a file here")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input; choose another file for -o")
    is_stream = path.exists() and not path.is_file()  # such as /dev/null or a pipe
    with (
        nullcontext(path) if is_stream else replacing(path.resolve()) as place,
        place.open("w", encoding=encoding, newline="") as file,
    ):
        yield file
