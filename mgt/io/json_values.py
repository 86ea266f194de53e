"""JSON values, one at a time and within limits, whatever the size of their file."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mgt.errors import InputError
from mgt.io.files import MAX_LINE_CHARACTERS, PIECE_CHARACTERS

MAX_VALUES = 3_000_000  # in one record; parsed, each takes a hundred bytes or so
SPACE = re.compile(r"[\s\ufeff]*")
DECODER = json.JSONDecoder(strict=False)  # people leave line ends and tabs inside strings
LONGEST_TOKEN = 16  # a text that is cut inside one fails this near its end


def parse(text: str, name: str, line: int = 1) -> Any:
    """The one value that `text` holds."""
    _check_size(text, f"{name}:{line}")
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _explained(error, name, line) from None


class Document:
    """A JSON text of any length: values one after another, where a list stands for its entries."""

    def __init__(self, pieces: Iterable[str], name: str) -> None:
        self._pieces, self._name = iter(pieces), name
        self._text, self._at, self._line = "", 0, 1
        self.lists = 0  # how many have begun at the top level

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Each value or entry, with the line on which it starts."""
        while mark := self._peek():
            if mark != "[":
                yield self._line, self._value()
                continue
            self.lists += 1
            self._move_to(self._at + 1)
            while self._peek() != "]":
                yield self._line, self._value()
                if self._peek() == ",":
                    self._move_to(self._at + 1)
                elif self._peek() != "]":
                    raise InputError(f"{self._name}:{self._line}: not valid JSON: expected , or ]")
            self._move_to(self._at + 1)

    def is_over(self) -> bool:
        return not self._peek()

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            self._move_to(SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if _may_be_cut(error) and self._read_more():
                    continue
                first_line = self._line - self._text.count("\n", 0, self._at)
                in_text = isinstance(error, json.JSONDecodeError)
                raise _explained(error, self._name, first_line if in_text else self._line) from None
            self._move_to(end)
            return value

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        """Half as much again, so that a long value is parsed only a few times over."""
        rest = self._text[self._at :]
        _check_size(rest, f"{self._name}:{self._line}")
        more, wanted = [], max(len(rest) // 2, PIECE_CHARACTERS)
        while wanted > 0 and (piece := next(self._pieces, "")):
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._text, self._at = "".join([rest, *more]), 0
        return bool(more)


def _may_be_cut(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.pos >= len(error.doc) - LONGEST_TOKEN or error.msg.startswith("Unterminated")
    )


def _check_size(text: str, place: str) -> None:
    if len(text) > MAX_LINE_CHARACTERS or (
        len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES
    ):
        raise InputError(
            f"{place}: over the limit of {MAX_LINE_CHARACTERS:,} characters or {MAX_VALUES:,} "
            "values in one JSON record"
        )


def _explained(error: Exception, name: str, line: int) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return InputError(f"{name}:{line + error.lineno - 1}: not valid JSON: {error.msg}")
    if isinstance(error, RecursionError):
        return InputError(f"{name}:{line}: the JSON is nested too deeply")
    return InputError(f"{name}:{line}: a number has too many digits; put it in double quotes")
