"""Dialogues from any supported file, folder or archive."""

import io
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from mgt.dialogue.readers import chat, chunyu
from mgt.dialogue.readers.cmdd import read_cmdd
from mgt.dialogue.readers.fields import canonical, group_rows
from mgt.dialogue.readers.speakers import Speakers
from mgt.dialogue.readers.spreadsheet import read_csv
from mgt.dialogue.readers.transcript import read_transcript
from mgt.errors import InputError
from mgt.io.files import File, files_in
from mgt.records import Dialogue, Message

log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
OFFICE_SUFFIXES = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".pdf")
MAX_DIALOGUE_CHARACTERS = 2_000_000

DialogueLike = str | Dialogue | Sequence[Mapping[str, Any]] | Mapping[str, Any]
Value = tuple[int, str, Any]  # a number for its id, its place, and a JSON value


def read_dialogues(
    path: str | Path, encoding: str = "utf-8", speakers: Mapping[str, str] | None = None
) -> Iterator[Dialogue]:
    """Read as they are needed. A file's suffix names its format; any other is a transcript."""
    known, flaws, count = Speakers(speakers), Counter[str](), 0
    for file in files_in(Path(path), SUFFIXES, encoding):
        for dialogue in _read_file(file, known, flaws):
            count += 1
            yield _within_limit(dialogue, file.name)
    if not count:
        raise InputError(f"{path}: holds no dialogue")
    for flaw, times in flaws.items():
        log.warning("%s: %d %s", path, times, flaw)


def as_dialogue(given: DialogueLike, speakers: Mapping[str, str] | None = None) -> Dialogue:
    """A transcript, a list of `role`/`content` messages, or an object with `messages`."""
    if isinstance(given, str):
        lines = io.StringIO(given.removeprefix("\ufeff"), newline=None)
        given = read_transcript(lines, "text", "1", Speakers(speakers))
    elif not isinstance(given, Dialogue):
        value = list(given) if isinstance(given, tuple) else given
        given = chat.read_dialogue(value, "1", "dialogue", Speakers(speakers))
    return _within_limit(given, "text")


def _within_limit(dialogue: Dialogue, place: str) -> Dialogue:
    size = sum(len(message.text) + 1 for message in dialogue.messages)
    if size > MAX_DIALOGUE_CHARACTERS:
        raise InputError(
            f"{place}: dialogue {dialogue.id} has {size:,} characters, over the limit of "
            f"{MAX_DIALOGUE_CHARACTERS:,}; if it is many dialogues, give each an id or a file"
        )
    return dialogue


def _read_file(file: File, speakers: Speakers, flaws: Counter[str]) -> Iterable[Dialogue]:
    suffix = file.path.suffix.lower()
    if suffix in OFFICE_SUFFIXES:
        raise InputError(f"{file.name}: save it as CSV or plain text first")
    if suffix in (".csv", ".tsv"):
        return read_csv(file, speakers)
    if suffix in (".json", ".jsonl", ".ndjson"):
        opening = next(filter(None, map(str.strip, file.lines())), "") if suffix != ".json" else "["
        values = _json_file(file) if opening in ("[", "{") else _json_lines(file)
        return _from_values(values, file.path.stem, speakers, flaws)
    if file.size > 8 * MAX_DIALOGUE_CHARACTERS:
        raise InputError(
            f"{file.name}: over the limit of {MAX_DIALOGUE_CHARACTERS:,} characters for a "
            "transcript, which is one dialogue; use JSON Lines or CSV for many"
        )
    return [read_transcript(file.lines(), file.name, file.path.stem, speakers)]


def _parse(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}:{line + error.lineno - 1}: not valid JSON: {error.msg}"
        ) from error
    except RecursionError:
        raise InputError(f"{name}:{line}: the JSON is nested too deeply") from None


def _json_lines(file: File) -> Iterator[Value]:
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    for count, (number, line) in enumerate(lines, 1):
        yield count, f"{file.name}:{number}", _parse(line.strip(), file.name, number)


def _json_file(file: File) -> Iterable[Value]:
    try:
        value = _parse(file.text(), file.name, 1)
    except InputError as error:
        if getattr(error.__cause__, "msg", "") == "Extra data":  # JSON Lines saved as .json
            return _json_lines(file)
        raise
    if not isinstance(value, list):
        return [(0, file.name, value)]
    return [(number, f"{file.name}: entry {number}", item) for number, item in enumerate(value, 1)]


def _is_message(value: Value) -> bool:
    return isinstance(value[2], dict) and {"role", "content"} <= set(map(canonical, value[2]))


def _from_values(
    values: Iterable[Value], stem: str, speakers: Speakers, flaws: Counter[str]
) -> Iterator[Dialogue]:
    def row(place: str, value: Any) -> tuple[str, str, Message]:
        identifier = chat.fields_of(value, place, "a message").get("dialogue", "")
        return place, str(identifier), chat.read_message(value, place, speakers)

    return chain.from_iterable(
        group_rows((row(place, value) for _, place, value in run), stem)
        if are_messages
        else (_from_value(v, f"{stem}-{n}" if n else stem, at, speakers, flaws) for n, at, v in run)
        for are_messages, run in groupby(values, _is_message)
    )


def _from_value(
    value: Any, identifier: str, place: str, speakers: Speakers, flaws: Counter[str]
) -> Dialogue:
    first = value[0] if isinstance(value, list) and value else value
    keys = first if isinstance(first, dict) else {}
    try:
        if "dialogue-content" in keys:
            return read_cmdd({"example-id": identifier, **value}, place, speakers, flaws)
        if "utterances" in keys and isinstance(value, list):
            return chunyu.read_windows(value, identifier, place, speakers)
        if isinstance(keys.get("utterance"), list):
            return chunyu.read_whole(value, identifier, place, speakers)
    except KeyError as error:
        raise InputError(f"{place}: the key {error} is missing") from None
    except (TypeError, AttributeError) as error:
        raise InputError(f"{place}: a value has the wrong type: {error}") from None
    return chat.read_dialogue(value, identifier, place, speakers)
