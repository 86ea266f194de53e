"""Dialogues from files, and from what a program has in memory."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mgt.dialogue.readers.conventions import Conventions, Outcome, sound, the_only, within_limit
from mgt.dialogue.readers.formats import SUFFIXES, read_file
from mgt.dialogue.readers.frames import is_frame, plain, rows_of
from mgt.dialogue.readers.ids import distinct_names, with_unique_ids
from mgt.dialogue.readers.values import Entry, is_message, read_text, read_value, read_values
from mgt.dialogue.statuses import with_standard_statuses
from mgt.errors import InputError
from mgt.io.files import File
from mgt.io.folders import files_in, listed
from mgt.records import Dialogue

log = logging.getLogger(__name__)

DialogueLike = str | Dialogue | Sequence[Mapping[str, Any]] | Mapping[str, Any]
OnBad = Callable[[InputError], object]


def read_dialogues(
    path: str | Path,
    encoding: str = "utf-8",
    speakers: Mapping[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    separator: str | None = None,
    on_bad: OnBad | None = None,
) -> Iterator[Dialogue]:
    """The dialogues of a file, folder or archive, read as they are needed.

    A bad record raises an `InputError`, or else is skipped and handed to `on_bad`.
    """
    conventions = Conventions(speakers, columns, separator)
    yield from read_files(dialogue_files([Path(path)], encoding), conventions, on_bad)


def dialogue_files(paths: Iterable[Path], encoding: str) -> list[File]:
    return [file for path in paths for file in files_in(path, SUFFIXES, encoding)]


def read_files(
    files: Sequence[File], conventions: Conventions, on_bad: OnBad | None = None
) -> Iterator[Dialogue]:
    names = distinct_names([file.path for file in files])
    return map(with_standard_statuses, with_unique_ids(_read(files, names, conventions, on_bad)))


def read_as_written(files: Sequence[File], conventions: Conventions) -> list[Dialogue]:
    """With ids and statuses as the files have them, which is how a checkpoint knows its data."""
    stems = [file.path.stem for file in files]
    return [dialogue for _, dialogue in _read(files, stems, conventions, None)]


def _read(
    files: Sequence[File], names: Sequence[str], conventions: Conventions, on_bad: OnBad | None
) -> Iterator[tuple[str, Dialogue]]:
    def outcomes(file: File, name: str) -> Iterator[Outcome]:
        try:
            yield from read_file(file, name, conventions)
        except InputError as error:
            yield InputError(f"{error} (the file is read no further)") if on_bad else error

    empty = []
    for file, name in zip(files, names, strict=True):
        outcome = None
        for outcome in outcomes(file, name):
            if on_bad and isinstance(outcome, InputError):
                on_bad(outcome)
            else:
                yield file.name, sound(outcome)
        if outcome is None:
            empty.append(file.name)
    if empty and len(empty) == len(files):
        raise InputError(f"{listed(empty)}: holds no dialogue")
    if empty:
        log.warning("%s: holds no dialogue", listed(empty))
    while conventions.flaws:
        flaw, times = conventions.flaws.popitem()
        log.warning("%d %s", times, flaw)


def as_dialogue(
    given: DialogueLike,
    speakers: Mapping[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    separator: str | None = None,
) -> Dialogue:
    """A transcript or a sentence, messages, an object with `messages`, or a data frame of one."""
    return one_dialogue(given, Conventions(speakers, columns, separator))


def as_dialogues(given: Any, conventions: Conventions) -> Iterator[Dialogue]:
    """The dialogues of a data frame, of a run of messages, or of a run of dialogues."""
    if isinstance(given, str | Path):
        raise InputError(
            "dialogues is one string or path; pass a list, or mgt.read_dialogues(path) for a file"
        )
    if is_frame(given) or isinstance(given, Mapping):
        return dialogues_of_rows(rows_of(given), conventions)
    items = iter(given)
    first = list(islice(items, 1))
    if first and is_message(first[0], conventions):
        return dialogues_of_rows(map(plain, chain(first, items)), conventions)
    return (one_dialogue(item, conventions) for item in chain(first, items))


def dialogues_of_rows(rows: Iterable[Any], conventions: Conventions) -> Iterator[Dialogue]:
    entries = (Entry(number, f"row {number}", row) for number, row in enumerate(rows, 1))
    return map(with_standard_statuses, map(sound, read_values(entries, "", conventions, True)))


def is_one_row(batch: Any, conventions: Conventions) -> bool:
    """Whether a mapping holds one dialogue's values, and not columns of them."""
    if not isinstance(batch, Mapping):
        return False
    of = conventions.columns.keys(tuple(batch)).of
    said = batch[of["messages"]] if "messages" in of else batch.get(of.get("content"), ())
    return isinstance(said, str | None) or (len(said) > 0 and isinstance(next(iter(said)), Mapping))


def one_dialogue(given: Any, conventions: Conventions) -> Dialogue:
    if isinstance(given, Dialogue):
        return within_limit(given, f"dialogue {given.id}")
    if isinstance(given, Path) or (
        isinstance(given, str) and "\n" not in given and given.lower().endswith(SUFFIXES)
    ):
        raise InputError(f"{given} names a file; read it with mgt.read_dialogues")
    if isinstance(given, str):
        return read_text(given, "1", "text", conventions)
    if is_frame(given):
        return the_only(as_dialogues(given, conventions), "the data frame")
    value = plain([given] if is_message(given, conventions) else given)
    return with_standard_statuses(read_value(value, "1", "dialogue", conventions, in_frame=True))
