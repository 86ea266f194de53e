"""Texts with their spans in JSON: as CMeEE and doccano write them, and as `predict` does."""

import re
from collections.abc import Iterator
from typing import Any

from mgt.errors import InputError
from mgt.io.escaping import json_line
from mgt.io.files import File
from mgt.io.json_values import Document
from mgt.records import Mention, Report

SUFFIXES = (".json", ".jsonl")
TEXT, SPANS = ("text", "data"), ("mentions", "entities", "label", "labels", "spans")
START, END = ("start", "start_idx", "start_offset"), ("end", "end_idx", "end_offset")
TYPE, WORDS = ("type", "label"), ("text", "entity")
OFFSET = re.compile(r"[0-9]{1,15}(\.0)?")  # it may have passed through a table


def read(file: File, needs_labels: bool, needs_text: bool = True) -> Iterator[Report]:
    count = 0
    for count, (line, record) in enumerate(Document(file.pieces(), file.name), 1):
        place = f"{file.name}:{line}: record {count}"
        if not isinstance(record, dict):
            raise InputError(f'{place} is not an object such as {{"text": ..., "entities": [...]}}')
        text, name = _first(record, TEXT), record.get("id")
        if not isinstance(text, str) and (needs_text or name is None):
            raise InputError(f'{place} has no "text"')
        if isinstance(text, str) and text != text.encode(errors="replace").decode():
            raise InputError(f"{place}: its text has half of an emoji, which UTF-8 cannot hold")
        mentions: tuple[Mention, ...] = ()
        if needs_labels:
            lists = [record[key] for key in SPANS if isinstance(record.get(key), list)]
            if not lists:
                raise InputError(f'{place} has no list of "entities", "label" or "mentions"')
            mentions = tuple(_mention(span, text, place) for span in next(filter(None, lists), ()))
        yield Report(
            f"{file.path.stem}-{count}" if name is None else str(name), text or "", mentions
        )
    if not count:
        raise InputError(f"{file.name}: is empty")


def own_line(report: Report) -> str:
    keys = "start", "end", "text", "type", "code"
    mentions = [
        {key: getattr(m, key) for key in keys} | {"confidence": round(m.confidence, 4)}
        for m in report.mentions
    ]
    return json_line({"id": report.id, "mentions": mentions})


def doccano_line(report: Report) -> str:
    spans = [[mention.start, mention.end, mention.type] for mention in report.mentions]
    return json_line({"id": report.id, "text": report.text, "label": spans})


def cmeee_entry(report: Report, includes_end: bool) -> str:
    entities = [
        {"start_idx": m.start, "end_idx": m.end - includes_end, "type": m.type, "entity": m.text}
        for m in report.mentions
    ]
    return json_line({"text": report.text, "entities": entities}).rstrip("\n")


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _mention(span: Any, text: str | None, place: str) -> Mention:
    if isinstance(span, list) and len(span) == 3:
        span = dict(zip(("start", "end", "type"), span, strict=True))
    fields = span if isinstance(span, dict) else {}
    start, end, kind, words = (_first(fields, keys) for keys in (START, END, TYPE, WORDS))
    if not (
        OFFSET.fullmatch(str(start)) and OFFSET.fullmatch(str(end)) and isinstance(kind, str | int)
    ):
        raise InputError(f"{place}: {span!r:.80} is not a span with a start, an end and a type")
    start, end, code = int(float(start)), int(float(end)), fields.get("code")
    if not isinstance(text, str):
        return Mention(start, end, str(words or ""), str(kind), str(code) if code else None)
    if "end_idx" in fields and words is None:
        raise InputError(f'{place}: without "entity" it is unclear whether end_idx is included')
    if "end_idx" in fields and text[start : end + 1] == words != text[start:end]:
        end += 1  # as in the first version of CMeEE
    covered = text[start:end]
    if not 0 <= start < end <= len(text) or not covered.strip():
        raise InputError(f"{place}: the span {start}-{end} marks nothing in its text")
    if words is not None and str(words).split() != covered.split():
        raise InputError(
            f"{place}: the mention reads {words!r:.60} but its offsets mark {covered!r:.60}"
        )
    start += len(covered) - len(covered.lstrip())  # a double click selects the space after a word
    end = start + len(covered.strip())
    return Mention(start, end, text[start:end], str(kind), str(code) if code else None)
