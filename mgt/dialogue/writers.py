"""The forms of a dialogue's findings: a table, JSON Lines, CSV and a page."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mgt.io.escaping import as_cell, inert, json_line
from mgt.io.page import Mark, page_form, page_parts, pieces_of
from mgt.io.results import Form
from mgt.records import UNLISTED, Finding

if TYPE_CHECKING:
    from mgt.dialogue.prediction.predictors import Result

STYLES = {"present": "red", "absent": "green", "uncertain": "yellow"}
QUOTES_IN_TABLE = 6
COLUMNS = "id", "term", "status", "category", "confidence", "evidence"


def forms(at_terminal: bool = False) -> dict[str, Form["Result"]]:
    console = Console() if at_terminal else Console(file=io.StringIO(), width=160)
    return {
        "table": Form(
            partial(_table, console), r"[^\n]*\n( no findings| term +status +confidence)"
        ),
        "jsonl": Form(
            _json, r'\{"id": "([^"\\]|\\.)*", "findings": \[(\]\}|\{"term[^}]*"confidence)'
        ),
        # Excel takes a CSV file for UTF-8 only if it has a BOM.
        "csv": Form(_rows, _csv([COLUMNS]), _csv([COLUMNS]), file_prefix="\ufeff"),
        "html": page_form("Findings", _section),
    }


def _table(console: Console, result: "Result") -> str:
    def plain(text: str, style: str = "") -> Text:
        return Text(inert(text), style, overflow="fold")

    table = Table(
        "term", "status", "confidence", "evidence (turn)", box=box.SIMPLE_HEAD, show_edge=False
    )
    for finding in result.findings:
        status = plain(finding.status, STYLES.get(_style_of(finding.status), ""))
        quotes = _quotes(finding)
        if len(quotes) > QUOTES_IN_TABLE:
            quotes[QUOTES_IN_TABLE:] = [f"{len(quotes) - QUOTES_IN_TABLE} more"]
        term = f"{finding.term} ({UNLISTED})" if finding.category == UNLISTED else finding.term
        table.add_row(plain(term), status, f"{finding.confidence:.2f}", plain(", ".join(quotes)))
    with console.capture() as captured:
        console.print(plain(result.dialogue.id, "bold"), soft_wrap=True)
        console.print(table if result.findings else " no findings", "")
    return captured.get()


def _json(result: "Result") -> str:
    findings = [{k: v for k, v in asdict(f).items() if v is not None} for f in result.findings]
    return json_line({"id": result.dialogue.id, "findings": findings})


def _rows(result: "Result") -> str:
    """A row for each finding. A dialogue with none has a row with its id alone."""
    rows = [
        [f.term, f.status, f.category or "", str(f.confidence), "; ".join(_quotes(f))]
        for f in result.findings
    ]
    return _csv([result.dialogue.id, *row] for row in rows or [[""] * 5])


def _csv(rows: Iterable[Iterable[str]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    return text.getvalue()


def _quotes(finding: Finding) -> list[str]:
    return [f"{evidence.text} ({evidence.turn})" for evidence in finding.evidence]


def _style_of(status: str) -> str:
    status = status.removeprefix("doctor-")
    return status if status in STYLES else "other"


def _section(result: "Result") -> str:
    marks = defaultdict(list)
    for finding in result.findings:
        for at in finding.evidence:
            note = f"{finding.term}: {finding.status}"
            marks[at.turn].append(Mark(at.start, at.end, _style_of(finding.status), note))
    messages = [
        (m.role, pieces_of(m.text, marks[n])) for n, m in enumerate(result.dialogue.messages)
    ]
    findings = list(zip_longest(result.findings, result.focus))
    return str(page_parts().dialogue(result.dialogue.id, messages, findings, _style_of))
