"""Results as a table, JSON Lines or CSV, written as they arrive."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mgt.records import Finding, Report

if TYPE_CHECKING:
    from mgt.inference.extractor import Result

STYLES = {"present": "red", "absent": "green", "uncertain": "yellow"}
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
QUOTES_IN_TABLE = 6


def write_table(results: Iterable["Result"], stream: TextIO) -> None:
    console = Console(file=stream, width=None if stream.isatty() else 160)
    for result in results:
        console.print(_inert(result.dialogue.id, "bold"))
        table = Table(
            "term", "status", "confidence", "evidence (turn)", box=box.SIMPLE_HEAD, show_edge=False
        )
        for finding in result.findings:
            status = _inert(finding.status, STYLES.get(finding.status.removeprefix("doctor-"), ""))
            quotes = _quotes(finding)
            shown = quotes[:QUOTES_IN_TABLE] + [f"{len(quotes) - QUOTES_IN_TABLE} more"] * (
                len(quotes) > QUOTES_IN_TABLE
            )
            table.add_row(
                _inert(finding.term), status, f"{finding.confidence:.2f}", _inert(", ".join(shown))
            )
        console.print(table if result.findings else " no findings", "")


def write_jsonl(results: Iterable["Result"], stream: TextIO) -> None:
    for result in results:
        findings = [{k: v for k, v in asdict(f).items() if v is not None} for f in result.findings]
        _write_line({"id": result.dialogue.id, "findings": findings}, stream)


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
            writer.writerow(map(_as_text, [result.dialogue.id, *row]))


def write_mentions(reports: Iterable[Report], stream: TextIO) -> None:
    for report in reports:
        mentions = [asdict(m) | {"confidence": round(m.confidence, 4)} for m in report.mentions]
        _write_line({"id": report.id, "mentions": mentions}, stream)


WRITERS = {"table": write_table, "jsonl": write_jsonl, "csv": write_csv}


def _write_line(value: object, stream: TextIO) -> None:
    # Some readers end a line at these three, which JSON itself leaves unescaped.
    line = re.sub(
        "[\x85\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", json.dumps(value, ensure_ascii=False)
    )
    print(line, file=stream, flush=True)


def _quotes(finding: Finding) -> list[str]:
    return [f"{evidence.text} ({evidence.turn})" for evidence in finding.evidence]


def _inert(text: str, style: str = "") -> Text:
    """Neither markup nor a terminal's escape sequence."""
    return Text(CONTROL.sub(" ", text), style, overflow="fold")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    start = unicodedata.normalize("NFKC", cell.lstrip()[:1])
    return f"'{cell}" if start in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r") else cell
