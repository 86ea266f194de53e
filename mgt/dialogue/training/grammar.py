"""Labelled exchanges from the patterns in `exchanges/`, whose README explains their notation."""

import random
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mgt.dialogue.mentions.terms import UNRELATED
from mgt.dialogue.training.subjects import Subject, Subjects
from mgt.records import Label, Message, Role, Span
from mgt.text.plain import plain

SOURCES = Path(__file__).parent / "exchanges"
STATUSES = {"+": "present", "-": "absent", "?": "uncertain", "x": UNRELATED}
ROLES: dict[str, Role] = {"D": "doctor", "P": "patient"}
TRIES = 30
TOKEN = re.compile(
    r"(?:^| / |(?<=[(|]))(?P<speaker>[DP]):"
    r"|(?: / )?<(?P<rule>[a-z_]+)(?P<bound>[\d*]?[-+?x]?)>"
    r"|\{(?P<slot>[A-Z])(?P<filled>[\d*]?[-+?x]?)(?::(?P<infix>[^}]*))?\}"
    r"|\[(?P<literal>[^]]+)(?P<status>[-+?x])\]"
    r"|(?P<mark>[(|)])|(?P<text>.)"
)


class Choice(NamedTuple):
    options: list[list["Node"]]


class Token(NamedTuple):
    kind: str  # speaker, rule, slot, literal or text
    value: str
    number: str = ""  # of the finding that a rule or slot speaks of; `*` is a new one
    status: str = ""
    infix: str = ""


Node = Choice | Token
Piece = Role | tuple[str, Label | None]


class Unfit(Exception):
    """A pattern needs another class of name than its finding was given."""


def parse(pattern: str) -> Choice:
    open_choices = [Choice([[]])]
    for match in TOKEN.finditer(pattern):
        options, kind = open_choices[-1].options, match.lastgroup
        if match["mark"] == "(":
            open_choices.append(Choice([[]]))
            options[-1].append(open_choices[-1])
        elif match["mark"] == "|":
            options.append([])
        elif (match["mark"] and len(open_choices) == 1) or match["text"] in tuple("[]{}<>"):
            raise ValueError(f"a stray {match[0]} in the pattern {pattern}")
        elif match["mark"]:
            open_choices.pop()
        elif match["literal"]:
            options[-1].append(Token("literal", match["literal"], status=match["status"]))
        elif kind in ("speaker", "text"):
            options[-1].append(Token(kind, match[kind]))
        else:
            kind, given = (
                "rule" if match["rule"] else "slot",
                match["bound"] or match["filled"] or "",
            )
            number = given.rstrip("-+?x")
            infix = match["infix"] or ""
            options[-1].append(Token(kind, match[kind], number, given[len(number) :], infix))
    if len(open_choices) > 1:
        raise ValueError(f"an open bracket in the pattern {pattern}")
    return open_choices[0]


@cache
def sources() -> tuple[dict[str, Choice], list[Choice]]:
    """The rules by name, and the exchanges. One that starts `3*` stands three times."""
    rules: dict[str, Choice] = {}
    exchanges = []
    for path in sorted(SOURCES.glob("*.txt")):
        for line in path.read_text("utf-8").splitlines():
            if rule := re.fullmatch("([a-z_]+) = (.*)", line):
                rules.setdefault(rule[1], Choice([])).options.extend(parse(rule[2]).options)
            elif exchange := re.fullmatch(r"(?:(\d+)\* )?([^#].*)", line):
                exchanges += [parse(exchange[2])] * int(exchange[1] or 1)
    return rules, exchanges


class Grammar:
    def __init__(self, subjects: Subjects, draw: random.Random) -> None:
        self._subjects, self._draw = subjects, draw
        self._rules, self._exchanges = sources()
        self._bound: dict[object, Subject] = {}
        self._written: set[Subject] = set()  # those that this pattern spells out

    def exchange(
        self, taken: Sequence[Message] = (), pattern: Choice | None = None
    ) -> list[Message]:
        """A random one, on other things than those that `taken` mentions."""
        mentioned = [(m.text[s.start : s.end], s.label.term) for m in taken for s in m.spans or ()]
        for _ in range(TRIES):
            self._bound = {
                n: Subject((name,), term=term) for n, (name, term) in enumerate(mentioned)
            }
            self._written = set()
            try:
                return list(_messages(self._choose(pattern or self._draw.choice(self._exchanges))))
            except Unfit:
                continue
        return []

    def _choose(self, choice: Choice, number: object = "", status: str = "") -> list[Piece]:
        for _ in range(min(TRIES, len(choice.options) ** 2)):
            before = dict(self._bound)
            try:
                option = self._draw.choice(choice.options)
                return [piece for node in option for piece in self._expand(node, number, status)]
            except Unfit:
                self._bound = before
        raise Unfit

    def _expand(self, node: Node, number: object, status: str) -> list[Piece]:
        if isinstance(node, Choice):
            return self._choose(node, number, status)
        if node.kind == "text":
            return [(node.value, None)]
        if node.kind == "speaker":
            return [ROLES[node.value]]
        number, status = (
            object() if node.number == "*" else node.number or number,
            node.status or status,
        )
        if node.kind == "rule":
            return self._choose(self._rules[node.value], number, status)
        if node.kind == "literal":
            subject = self._subjects.written(plain(node.value))
            if subject.clashes(s for s in self._bound.values() if s not in self._written):
                raise Unfit
            self._written.add(subject)
            self._bound[subject] = subject
            return [(node.value, Label(subject.term, STATUSES[status]))]
        if number not in self._bound:
            self._bound[number] = self._subjects.draw(node.value, self._bound.values(), self._draw)
        subject = self._bound[number]
        if (said := subject.say(node.value, node.infix, self._draw)) is None:
            raise Unfit
        before, mention = said
        return [
            (before, None),
            (mention, Label(subject.term, STATUSES[status]) if mention else None),
        ]


def _messages(pieces: Sequence[Piece]) -> Iterator[Message]:
    role: Role | None = None
    text, spans = "", list[Span]()
    for piece in (*pieces, "ignored"):
        if isinstance(piece, str):
            if role and text:
                yield Message(role, text, tuple(spans))
            role, text, spans = piece, "", []
            continue
        said, label = plain(piece[0]), piece[1]
        if label:
            spans.append(Span(len(text), len(text) + len(said), label))
        text += said
