"""Dialogues from JSON values or a data frame's rows, each of which is a dialogue or a message."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, groupby
from typing import Any, NamedTuple

from mgt.dialogue.readers import chat, chunyu
from mgt.dialogue.readers.chip import read_chip
from mgt.dialogue.readers.cmdd import read_cmdd
from mgt.dialogue.readers.conventions import (
    Conventions,
    Outcome,
    check_size,
    the_only,
    within_limit,
)
from mgt.dialogue.readers.grouping import Grouping, Row
from mgt.dialogue.readers.rows import group_rows
from mgt.dialogue.readers.transcript import read_transcript
from mgt.errors import InputError
from mgt.io import json_values
from mgt.records import Dialogue

REQUESTS = ("request", "body")  # where a log of an OpenAI call keeps what was sent
SPEECH = {"messages", "content"}
NO_MESSAGES = (
    'a dialogue needs "messages", a list of {"role", "content"}. If another key holds the whole '
    "dialogue, as a list or as text, give --column messages=KEY"
)


class Entry(NamedTuple):
    number: int  # for its id; 0 if it is its file's only one
    place: str
    value: Any  # or the error that it could not be parsed


def read_json(
    text: Iterable[str], name: str, identifier: str, conventions: Conventions
) -> Iterator[Outcome]:
    """A JSON document, or several, in pieces of any length."""

    document = json_values.Document(text, name)

    def entry(number: int, line: int, value: Any) -> Entry:
        if document.lists:
            return Entry(number, f"{name}:{line}: entry {number}", value)
        return Entry(0 if number == 1 and document.is_over() else number, f"{name}:{line}", value)

    for lists, run in groupby(document, lambda _: document.lists):
        entries = (entry(number, *found) for number, found in enumerate(run, 1))
        stem = f"{identifier}-{lists}" if lists > 1 else identifier
        yield from read_values(entries, stem, conventions)


def read_json_lines(
    lines: Iterable[str], name: str, identifier: str, conventions: Conventions
) -> Iterator[Outcome]:
    def entries() -> Iterator[Entry]:
        numbers = count(1)
        for line, text in enumerate(lines, 1):
            if text := text.strip():
                try:
                    value = json_values.parse(text, name, line)
                except InputError as error:
                    value = error
                yield Entry(next(numbers), f"{name}:{line}", value)

    return read_values(entries(), identifier, conventions)


def read_values(
    entries: Iterable[Entry], stem: str, conventions: Conventions, in_frame: bool = False
) -> Iterator[Outcome]:
    """A data frame's row, unlike a file's, may be a single sentence and keeps its other columns."""
    among_messages = False

    def is_row(entry: Entry) -> bool:
        nonlocal among_messages
        # A faulty row among messages must spoil its dialogue, and not cut it in two.
        if not among_messages or _has_messages(entry.value, conventions):
            among_messages = is_message(entry.value, conventions)
        return among_messages

    stray: list[InputError] = []  # a bad entry may be the first message of the rows below it
    for are_rows, run in groupby(entries, is_row):
        if are_rows:
            rows = map(_as_row, run)
            yield from group_rows(chain(stray, rows), stem or "1", conventions, is_table=False)
            continue
        for number, place, value in run:
            identifier = "-".join(filter(None, (stem, str(number or ""))))
            try:
                outcome = read_value(value, identifier, place, conventions, in_frame)
            except InputError as error:
                stray = [error]
                yield error
            else:
                stray = []
                yield outcome


def _as_row(entry: Entry) -> Row | InputError:
    if isinstance(entry.value, Mapping):
        return Row(entry.place, entry.value)
    unfit = InputError(f"{entry.place}: a message must be an object")
    return entry.value if isinstance(entry.value, InputError) else unfit


def _has_messages(value: Any, conventions: Conventions) -> bool:
    if isinstance(value, Mapping):
        return "messages" in conventions.columns.keys(tuple(value)).of
    return isinstance(value, list)


def is_message(value: Any, conventions: Conventions) -> bool:
    if not isinstance(value, Mapping):
        return False
    fields = conventions.columns.keys(tuple(value)).of
    return "role" in fields and ("content" in fields or any(k in value for k in chat.TOOL_CALLS))


def read_value(
    value: Any, identifier: str, place: str, conventions: Conventions, in_frame: bool = False
) -> Dialogue:
    """One dialogue, in a corpus's form or in the user's own."""
    if isinstance(value, InputError):
        raise value
    first = value[0] if isinstance(value, list | tuple) and value else value
    keys = first if isinstance(first, Mapping) else {}
    speakers = conventions.speakers
    try:
        if "dialogue-content" in keys:
            own = chat.id_text(value.get("example-id")) or identifier
            dialogue = read_cmdd(value, own, place, speakers, conventions.flaws)
        elif "dialog_info" in keys:
            dialogue = read_chip(value, identifier, place, conventions)
        elif "utterances" in keys and isinstance(value, list):
            dialogue = chunyu.read_windows(value, identifier, place, speakers)
        elif isinstance(keys.get("utterance"), list):
            dialogue = chunyu.read_whole(value, identifier, place, speakers)
        elif isinstance(value, list | tuple):
            grouped = group_rows(_rows(value, place), identifier, conventions, is_table=False)
            messages = the_only(grouped, place).messages if value else ()
            dialogue = Dialogue(identifier, messages)
        else:
            dialogue = _read_record(value, identifier, place, conventions, in_frame)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{place}: the key {error} is missing") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{place}: a value has the wrong type: {error}") from None
    return within_limit(dialogue, place)


def read_text(text: str, identifier: str, place: str, conventions: Conventions) -> Dialogue:
    """The one dialogue of a transcript, or a sentence as what a patient says."""
    check_size(place, len(text) // 8, 0)
    lines = io.StringIO(text.removeprefix("\ufeff"), newline=None)
    return the_only(read_transcript(lines, place, identifier, conventions, plain_text=True), place)


def _read_record(
    value: Any, identifier: str, place: str, conventions: Conventions, in_frame: bool
) -> Dialogue:
    if isinstance(value, Mapping):
        value = _without_envelope(value)
    record = chat.fields_of(value, place, "a dialogue", conventions)
    keys = conventions.columns.keys(tuple(value))
    if "messages" not in record and (
        isinstance(record.get("dialogue"), list) or "\n" in str(record.get("dialogue", ""))
    ):
        record["messages"] = record.pop("dialogue")
    named = conventions.columns.id_keys(tuple(value), place)
    ids = [chat.id_text(record.get(field)) for field in ("dialogue", "id", "visit")]
    if named is not None:
        ids = ["/".join(chat.id_text(value[key]) for key in named)]
    identifier = next(filter(None, ids), identifier)
    said = record.get("messages", record.get("content"))
    if isinstance(said, str) and said.lstrip().startswith('[{"'):
        said = json_values.parse(said.strip(), place)
    if isinstance(said, list | tuple):
        rows = _rows(said, place)
        messages = [chat.read_message(row.cells, row.place, conventions) for row in rows]
        Grouping((), conventions).check(rows, messages, enclosed=True)
        dialogue = chat.dialogue_of(identifier, messages)
    elif isinstance(said, str) or (in_frame and said is None and record.keys() & SPEECH):
        for key in keys.unknown:
            if isinstance(value[key], str) and conventions.speakers.meaning(value[key]):
                raise InputError(
                    f"{place}: {key} seems to name a speaker. If each record is a message, give "
                    f"--column speaker={key}"
                )
        is_whole = in_frame or bool(conventions.columns.named.keys() & SPEECH)
        dialogue = read_text(said or "", identifier, place, conventions)
        if len(dialogue.messages) < 2 and not is_whole:
            raise InputError(f"{place}: {NO_MESSAGES}")
    else:
        raise InputError(f"{place}: {NO_MESSAGES}")
    if not in_frame:
        unread = [key for key in (*keys.spare, *keys.unknown) if key not in (named or ())]
        conventions.not_read(place, "keys", unread)
    return chat.with_labels(dialogue, record, place, conventions)


def _rows(messages: Sequence[Any], place: str) -> list[Row]:
    check_size(place, 0, len(messages))
    rows = [Row(f"{place}: message {number}", value) for number, value in enumerate(messages)]
    for row in rows:
        chat.require_object(row.cells, row.place, "a message")
    return rows


def _without_envelope(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A logged call to OpenAI's API, as the messages that were sent and then the first answer."""
    for key in REQUESTS:
        if isinstance(record.get(key), Mapping) and "messages" in record[key]:
            record = {**record[key], **{k: v for k, v in record.items() if k != key}}
    response = record["response"] if isinstance(record.get("response"), Mapping) else record
    choices = response.get("choices") or (response.get("body") or {}).get("choices")
    if choices and isinstance(record.get("messages"), list):
        rest = {key: v for key, v in record.items() if key not in ("response", "choices")}
        return rest | {"messages": [*record["messages"], choices[0]["message"]]}
    return record
