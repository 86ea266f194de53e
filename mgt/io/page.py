"""Results as one self-contained HTML page, with no script in it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from mgt.io.results import Form, Result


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


@cache
def page_parts() -> Any:
    """The macros of page.html, each of which gives a part of the page."""
    loader = PackageLoader("mgt.io", "")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html").module


def page_form(title: str, render: Callable[[Result], str]) -> Form[Result]:
    mark = r"<!doctype html>.*<p class=.note.>Predicted by a model\."
    return Form(render, mark, str(page_parts().head(title)), str(page_parts().foot()))


def pieces_of(text: str, marks: Sequence[Mark]) -> Iterator[Piece]:
    waiting = sorted(marks, key=lambda mark: (-mark.start, mark.end))
    over: list[Mark] = []
    for start, end in pairwise(sorted({0, len(text), *(edge for m in marks for edge in m[:2])})):
        over = [mark for mark in over if mark.end > start]
        while waiting and waiting[-1].start == start:
            over.append(waiting.pop())
        yield Piece(text[start:end], over, [mark for mark in reversed(over) if mark.end == end])
