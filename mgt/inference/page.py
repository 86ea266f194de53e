"""Results as one self-contained HTML page, with no script in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from jinja2 import Environment, PackageLoader, StrictUndefined

from mgt.records import Report

if TYPE_CHECKING:
    from mgt.inference.extractor import Result

COLOURED = ("present", "absent", "uncertain")


class Mark(NamedTuple):
    start: int
    end: int
    style: str
    note: str


class Piece(NamedTuple):
    """A run of text, the marks over it from the outermost in, and those that end with it."""

    text: str
    marks: list[Mark]
    ending: list[Mark]


def write_dialogues(results: Iterable["Result"], stream: TextIO) -> None:
    _render(stream, title="Findings", dialogues=map(_dialogue, results), reports=())


def write_reports(reports: Iterable[Report], stream: TextIO) -> None:
    def view(report: Report) -> dict[str, Any]:
        marks = [Mark(m.start, m.end, "other", m.code or m.type) for m in report.mentions]
        return {"report": report, "pieces": _pieces(report.text, marks)}

    _render(stream, title="Mentions", dialogues=(), reports=map(view, reports))


def _render(stream: TextIO, **values: Any) -> None:
    loader = PackageLoader("mgt.inference", "")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    stream.writelines(environment.get_template("page.html").generate(style_of=_style_of, **values))


def _style_of(status: str) -> str:
    status = status.removeprefix("doctor-")
    return status if status in COLOURED else "other"


def _dialogue(result: "Result") -> dict[str, Any]:
    marks = defaultdict(list)
    for finding in result.findings:
        for at in finding.evidence:
            note = f"{finding.term}: {finding.status}"
            marks[at.turn].append(Mark(at.start, at.end, _style_of(finding.status), note))
    messages = [(m.role, _pieces(m.text, marks[n])) for n, m in enumerate(result.dialogue.messages)]
    findings = list(zip(result.findings, result.focus, strict=True))
    return {"id": result.dialogue.id, "messages": messages, "findings": findings}


def _pieces(text: str, marks: Sequence[Mark]) -> Iterator[Piece]:
    waiting = sorted(marks, key=lambda mark: (-mark.start, mark.end))
    over: list[Mark] = []
    for start, end in pairwise(sorted({0, len(text), *(edge for m in marks for edge in m[:2])})):
        over = [mark for mark in over if mark.end > start]
        while waiting and waiting[-1].start == start:
            over.append(waiting.pop())
        yield Piece(text[start:end], over, [mark for mark in reversed(over) if mark.end == end])
