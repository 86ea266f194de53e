"""The forms of a report's mentions in one file: JSON Lines and a page."""

from dataclasses import asdict

from mgt.io.escaping import json_line
from mgt.io.page import Mark, page_form, page_parts, pieces_of
from mgt.io.results import Form
from mgt.records import Report


def forms() -> dict[str, Form[Report]]:
    mark = r'\{"id": "([^"\\]|\\.)*", "mentions": \[(\]\}|\{"start[^\n]*"confidence)'
    return {"jsonl": Form(_json, mark), "html": page_form("Mentions", _section)}


def _json(report: Report) -> str:
    mentions = [asdict(m) | {"confidence": round(m.confidence, 4)} for m in report.mentions]
    return json_line({"id": report.id, "mentions": mentions})


def _section(report: Report) -> str:
    marks = [Mark(m.start, m.end, "other", m.code or m.type) for m in report.mentions]
    return str(page_parts().tagged(report, pieces_of(report.text, marks)))
