"""Users' own dialogues as JSON values: messages with a role and content, and any labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mgt.dialogue.readers.conventions import Conventions
from mgt.dialogue.statuses import SPELLINGS
from mgt.errors import InputError
from mgt.io.containers import cell_text
from mgt.io.escaping import encodable
from mgt.records import Dialogue, Label, Message, Span, Window

TOOL_CALLS = ("tool_calls", "function_call")


def require_object(value: Any, place: str, what: str) -> None:
    if not isinstance(value, (dict, Mapping)):  # the first is much quicker to tell
        raise InputError(f"{place}: {what} must be an object, got {type(value).__name__}")


def fields_of(value: Any, place: str, what: str, conventions: Conventions) -> dict[str, Any]:
    require_object(value, place, what)
    return {field: value[key] for field, key in conventions.columns.keys(tuple(value)).of.items()}


def id_text(value: object) -> str:
    return encodable(cell_text(value))


def make_label(term: object, status: object, place: str) -> Label:
    if not (isinstance(term, str) and isinstance(status, str) and term.strip() and status.strip()):
        raise InputError(f"{place}: a label needs a term and a status, got {term!r} and {status!r}")
    status = encodable(status.strip())
    return Label(encodable(term.strip()), status.lower() if status.lower() in SPELLINGS else status)


def dialogue_of(identifier: str, messages: Sequence[Message]) -> Dialogue:
    """Once any message is marked, one without spans is taken to have none."""
    if any(message.spans is not None for message in messages):
        messages = [m if m.spans is not None else replace(m, spans=()) for m in messages]
    return Dialogue(identifier, tuple(messages))


def with_labels(
    dialogue: Dialogue, record: Mapping[str, Any], place: str, conventions: Conventions
) -> Dialogue:
    """`dialogue` with the windows and labels of `record`, which holds fields."""
    categories: dict[str, str] = {}

    def labels_of(owner: Mapping[str, Any]) -> tuple[Label, ...]:
        labels = []
        for entry in _entries(owner, "labels", place, conventions):
            labels.append(make_label(entry.get("term"), entry.get("status"), place))
            if entry.get("category"):
                categories[labels[-1].term] = id_text(entry["category"])
        return tuple(dict.fromkeys(labels))

    windows = labels = None
    if record.get("windows") is not None:
        windows = tuple(
            Window(*_bounds(entry, len(dialogue.messages), place, "messages"), labels_of(entry))
            for entry in _entries(record, "windows", place, conventions)
        )
    if record.get("labels") is not None:
        labels = labels_of(record)
    return replace(dialogue, windows=windows, labels=labels, categories=tuple(categories.items()))


def read_message(value: Any, place: str, conventions: Conventions) -> Message:
    record = fields_of(value, place, "a message", conventions)
    if "role" not in record and str(value.get("type")).startswith(("function_call", "reasoning")):
        conventions.not_read(place, "entries", [value["type"]])
        return Message("ignored", "")
    has_content = "content" in record or any(key in value for key in TOOL_CALLS)
    if not (has_content and "role" in record):
        raise InputError(
            f'{place}: a message needs "role" and "content"; if they have other names, give '
            "--column speaker=NAME or --column text=NAME"
        )
    role, content = conventions.speakers.role(id_text(record["role"]), place), record.get("content")
    if role == "ignored" and not isinstance(content, str):
        content = None  # a tool answers with any kind of value
    text, spans = _text(content, place, conventions), None
    if record.get("spans") is not None:
        entries = _entries(record, "spans", place, conventions)
        spans = tuple(_span(entry, len(text), place) for entry in entries)
    elif "term" in record and "status" in record:
        spans = _named_spans(cell_text(record["term"]), cell_text(record["status"]), text, place)
    return Message(role, text, spans)


def _text(content: Any, place: str, conventions: Conventions) -> str:
    if isinstance(content, str | None):
        return encodable(content or "")
    if not isinstance(content, list):
        raise InputError(f'{place}: "content" must be text, got {type(content).__name__}')
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, Mapping) else part
        if text is None and isinstance(part, Mapping) and "type" in part:
            conventions.not_read(place, "parts of a message", [part["type"]])
        elif isinstance(text, str):
            texts.append(encodable(text))
        else:
            raise InputError(f'{place}: "content" must be text, or a list of parts with "text"')
    return "\n".join(texts)


def _entries(
    record: Mapping[str, Any], key: str, place: str, conventions: Conventions
) -> list[dict[str, Any]]:
    if not isinstance(record.get(key), list | tuple):
        raise InputError(f'{place}: "{key}" must be a list')
    return [fields_of(entry, place, f"a {key[:-1]}", conventions) for entry in record[key]]


def _span(record: Mapping[str, Any], length: int, place: str) -> Span:
    label = make_label(record.get("term"), record.get("status"), place)
    if record.get("start") is None and record.get("end") is None:
        return Span(0, 0, label)
    return Span(*_bounds(record, length, place, "characters"), label)


def _named_spans(term_cell: str, status_cell: str, text: str, place: str) -> tuple[Span, ...]:
    """The labels of a row, several of which are parted by semicolons."""
    terms, statuses = (cell.replace("；", ";").split(";") for cell in (term_cell, status_cell))
    if terms == statuses == [""]:
        return ()
    if len(terms) != len(statuses):
        raise InputError(f"{place}: {len(terms)} terms but {len(statuses)} statuses")
    labels = [make_label(*pair, place) for pair in zip(terms, statuses, strict=True)]
    starts = [text.find(label.term) for label in labels]
    return tuple(
        Span(start, start + len(label.term), label) if start >= 0 else Span(0, 0, label)
        for start, label in zip(starts, labels, strict=True)
    )


def _bounds(record: Mapping[str, Any], length: int, place: str, unit: str) -> tuple[int, int]:
    start, end = record.get("start"), record.get("end")
    if not (type(start) is int and type(end) is int and 0 <= start < end <= length):
        raise InputError(f"{place}: start {start!r} and end {end!r} do not slice {length} {unit}")
    return start, end
