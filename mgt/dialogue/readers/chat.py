"""Users' own dialogues as JSON values: messages with a role and content, and any labels."""

from dataclasses import replace
from typing import Any

from mgt.dialogue.readers.fields import canonical, make_label
from mgt.dialogue.readers.speakers import Speakers
from mgt.errors import InputError
from mgt.records import Dialogue, Label, Message, Span, Window


def fields_of(value: Any, place: str, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place}: {what} must be an object, got {type(value).__name__}")
    return {canonical(key): item for key, item in value.items()}


def read_dialogue(value: Any, default_id: str, place: str, speakers: Speakers) -> Dialogue:
    record = (
        {"messages": value} if isinstance(value, list) else fields_of(value, place, "a dialogue")
    )
    if isinstance(record.get("dialogue"), list):
        record["messages"] = record.pop("dialogue")
    if "messages" not in record:
        raise InputError(f'{place}: a dialogue needs "messages", a list of {{"role", "content"}}')
    messages = [
        read_message(entry, f"{place}: message {number}", speakers)
        for number, entry in enumerate(_list(record, "messages", place))
    ]
    if any(message.spans is not None for message in messages):
        messages = [replace(message, spans=message.spans or ()) for message in messages]
    categories: dict[str, str] = {}
    windows = labels = None
    if record.get("windows") is not None:
        windows = tuple(
            _window(fields_of(entry, place, "a window"), len(messages), place, categories)
            for entry in _list(record, "windows", place)
        )
    if record.get("labels") is not None:
        labels = _labels(record, place, categories)
    identifier = record.get("dialogue", record.get("id"))
    identifier = default_id if identifier is None else str(identifier)
    return Dialogue(identifier, tuple(messages), windows, labels, tuple(categories.items()))


def read_message(value: Any, place: str, speakers: Speakers) -> Message:
    record = fields_of(value, place, "a message")
    if not isinstance(record.get("role"), str) or "content" not in record:
        raise InputError(f'{place}: a message needs "role" and "content"')
    text = _text(record["content"], place)
    spans = None
    if record.get("spans") is not None:
        entries = (fields_of(entry, place, "a span") for entry in _list(record, "spans", place))
        spans = tuple(_span(entry, len(text), place) for entry in entries)
    return Message(speakers.role(record["role"], place), text, spans)


def _text(content: Any, place: str) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "\n".join(_text(part["text"], place) for part in content)
    if not isinstance(content, str | None):
        raise InputError(f'{place}: "content" must be text, got {type(content).__name__}')
    # Half an emoji, as a cut-off JSON string can hold, could never be written out again.
    return (content or "").encode(errors="replace").decode()


def _list(record: dict[str, Any], key: str, place: str) -> list[Any]:
    if not isinstance(record.get(key), list):
        raise InputError(f'{place}: "{key}" must be a list')
    return list(record[key])


def _labels(record: dict[str, Any], place: str, categories: dict[str, str]) -> tuple[Label, ...]:
    labels = []
    for entry in _list(record, "labels", place):
        entry = fields_of(entry, place, "a label")
        labels.append(make_label(entry.get("term"), entry.get("status"), place))
        if entry.get("category"):
            categories[labels[-1].term] = str(entry["category"])
    return tuple(dict.fromkeys(labels))


def _span(record: dict[str, Any], length: int, place: str) -> Span:
    label = make_label(record.get("term"), record.get("status"), place)
    if "start" not in record and "end" not in record:
        return Span(0, 0, label)
    return Span(*_bounds(record, length, place, "characters"), label)


def _window(record: dict[str, Any], length: int, place: str, categories: dict[str, str]) -> Window:
    return Window(*_bounds(record, length, place, "messages"), _labels(record, place, categories))


def _bounds(record: dict[str, Any], length: int, place: str, unit: str) -> tuple[int, int]:
    start, end = record.get("start"), record.get("end")
    if not (type(start) is int and type(end) is int and 0 <= start < end <= length):
        raise InputError(f"{place}: start {start!r} and end {end!r} do not slice {length} {unit}")
    return start, end
