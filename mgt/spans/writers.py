"""Mentions as JSON Lines or a page."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TextIO

from mgt.io.escaping import write_json_line
from mgt.io.page import Mark, pieces_of, render_page
from mgt.records import Report


def write_jsonl(reports: Iterable[Report], stream: TextIO) -> None:
    for report in reports:
        mentions = [asdict(m) | {"confidence": round(m.confidence, 4)} for m in report.mentions]
        write_json_line({"id": report.id, "mentions": mentions}, stream)


def write_page(reports: Iterable[Report], stream: TextIO) -> None:
    def view(report: Report) -> dict[str, Any]:
        marks = [Mark(m.start, m.end, "other", m.code or m.type) for m in report.mentions]
        return {"report": report, "pieces": pieces_of(report.text, marks)}

    render_page(stream, title="Mentions", dialogues=(), reports=map(view, reports))
