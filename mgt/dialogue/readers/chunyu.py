"""Chunyu (Zhang et al., 2020), labelled by window or by dialogue, and its file of aliases."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mgt.dialogue.readers.speakers import Speakers
from mgt.errors import InputError
from mgt.io import json_values
from mgt.io.escaping import encodable
from mgt.io.files import File
from mgt.records import Dialogue, Label, Message, Window
from mgt.text.lexicon import check_term

STATUSES = {
    "阳性": "present",
    "阴性": "absent",
    "未知": "uncertain",
    "医生阳性": "doctor-present",
    "医生阴性": "doctor-absent",
}
LABEL = re.compile(rf"([^:]+):(.+?)-(?:状态:)?({'|'.join(STATUSES)})")


def read_windows(
    windows: Sequence[dict[str, Any]], identifier: str, place: str, speakers: Speakers
) -> Dialogue:
    """Each window ends one utterance later than the last, and is padded on the left with ""."""
    utterances: list[str] = []
    found: list[Window] = []
    categories: dict[str, str] = {}
    for window in windows:
        own = [utterance for utterance in window["utterances"] if utterance]
        shared = next(
            n for n in range(max(len(own) - 1, 0), -1, -1) if not n or utterances[-n:] == own[:n]
        )
        utterances += own[shared:]
        labels = _labels(window["label"], place, categories)
        found.append(Window(len(utterances) - len(own), len(utterances), labels))
    messages = _messages(utterances, place, speakers)
    return Dialogue(identifier, messages, tuple(found), categories=tuple(categories.items()))


def read_whole(record: dict[str, Any], identifier: str, place: str, speakers: Speakers) -> Dialogue:
    categories: dict[str, str] = {}
    labels = _labels(record["label"], place, categories) if "label" in record else None
    messages = _messages(record["utterance"], place, speakers)
    return Dialogue(identifier, messages, None, labels, tuple(categories.items()))


def read_aliases(path: Path, encoding: str = "utf-8") -> dict[str, list[str]]:
    """A JSON object from each term to its other names, flat or grouped by category."""

    def entries(table: Any) -> Iterator[tuple[str, list[str]]]:
        if not isinstance(table, dict):
            raise InputError(f'{path}: aliases must read {{"term": ["name", ...]}}')
        for key, value in table.items():
            if isinstance(value, list) and all(isinstance(name, str) for name in value):
                yield key, [check_term(encodable(name), str(path)) for name in value]
            else:
                yield from entries(value)

    return dict(entries(json_values.parse(File.at(path, encoding).text().strip(), str(path))))


def _messages(utterances: Sequence[str], place: str, speakers: Speakers) -> tuple[Message, ...]:
    parts = ([*re.split("[:：]", utterance, maxsplit=1), ""] for utterance in utterances)
    return tuple(
        Message(speakers.role(speaker, place), encodable(text)) for speaker, text, *_ in parts
    )


def _labels(written: Sequence[str], place: str, categories: dict[str, str]) -> tuple[Label, ...]:
    statuses = {}
    for label in written:
        if not (match := LABEL.fullmatch(label)):
            raise InputError(f"{place}: the label {label!r} does not read like 症状:头晕-状态:阳性")
        category, term, status = match.groups()
        categories[term], statuses[term] = category, STATUSES[status]  # the last listed counts
    return tuple(map(Label._make, statuses.items()))
