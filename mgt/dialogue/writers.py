"""Results as a table, JSON Lines, CSV or a page, written as they arrive."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from mgt.io.escaping import as_cell, inert, write_json_line
from mgt.io.page import Mark, pieces_of, render_page
from mgt.records import Finding

if TYPE_CHECKING:
    from mgt.dialogue.prediction.extractor import Result

STYLES = {"present": "red", "absent": "green", "uncertain": "yellow"}
QUOTES_IN_TABLE = 6


def write_table(results: Iterable["Result"], stream: TextIO) -> None:
    console = Console(file=stream, width=None if stream.isatty() else 160)
    for result in results:
        console.print(inert(result.dialogue.id, "bold"))
        table = Table(
            "term", "status", "confidence", "evidence (turn)", box=box.SIMPLE_HEAD, show_edge=False
        )
        for finding in result.findings:
            status = inert(finding.status, STYLES.get(finding.status.removeprefix("doctor-"), ""))
            quotes = _quotes(finding)
            shown = quotes[:QUOTES_IN_TABLE] + [f"{len(quotes) - QUOTES_IN_TABLE} more"] * (
                len(quotes) > QUOTES_IN_TABLE
            )
            table.add_row(
                inert(finding.term), status, f"{finding.confidence:.2f}", inert(", ".join(shown))
            )
        console.print(table if result.findings else " no findings", "")


def write_jsonl(results: Iterable["Result"], stream: TextIO) -> None:
    for result in results:
        findings = [{k: v for k, v in asdict(f).items() if v is not None} for f in result.findings]
        write_json_line({"id": result.dialogue.id, "findings": findings}, stream)


def write_csv(results: Iterable["Result"], stream: TextIO) -> None:
    """A row for each finding. A dialogue with none has a row with its id alone."""
    writer = csv.writer(stream)
    writer.writerow(["id", "term", "status", "category", "confidence", "evidence"])
    for result in results:
        rows = [
            [f.term, f.status, f.category or "", str(f.confidence), "; ".join(_quotes(f))]
            for f in result.findings
        ]
        for row in rows or [[""] * 5]:
            writer.writerow(map(as_cell, [result.dialogue.id, *row]))


def _quotes(finding: Finding) -> list[str]:
    return [f"{evidence.text} ({evidence.turn})" for evidence in finding.evidence]


def write_page(results: Iterable["Result"], stream: TextIO) -> None:
    render_page(
        stream, title="Findings", style_of=_style_of, dialogues=map(_dialogue, results), reports=()
    )


def _style_of(status: str) -> str:
    status = status.removeprefix("doctor-")
    return status if status in STYLES else "other"


def _dialogue(result: "Result") -> dict[str, Any]:
    marks = defaultdict(list)
    for finding in result.findings:
        for at in finding.evidence:
            note = f"{finding.term}: {finding.status}"
            marks[at.turn].append(Mark(at.start, at.end, _style_of(finding.status), note))
    messages = [
        (m.role, pieces_of(m.text, marks[n])) for n, m in enumerate(result.dialogue.messages)
    ]
    findings = list(zip(result.findings, result.focus, strict=True))
    return {"id": result.dialogue.id, "messages": messages, "findings": findings}


WRITERS = {"table": write_table, "jsonl": write_jsonl, "csv": write_csv, "html": write_page}
