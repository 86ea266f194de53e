"""Terms that segmentation keeps whole."""

import re
import string
from collections.abc import Iterable, Iterator
from pathlib import Path

from mgt.io.files import File

# Capitals and full-width forms become plain ones, a character for a character, so offsets hold.
_PLAIN = {0xFEE0 + code: chr(code).lower() for code in range(0x21, 0x7F)}
_PLAIN |= {ord(letter): letter.lower() for letter in string.ascii_uppercase} | {0x3000: " "}
# jieba's own form: the word, then a frequency, then perhaps a part of speech.
_JIEBA_COLUMNS = re.compile(r" +\d+( +[a-z]+)?$")


def normalise(text: str) -> str:
    return text.translate(_PLAIN)


def read_lexicon(path: str | Path, encoding: str = "utf-8") -> list[str]:
    """A term on each line. Further columns are ignored, as is a frequency after a space."""
    rows = File.at(Path(path), encoding).rows()
    return [term if more else _JIEBA_COLUMNS.sub("", term) for term, *more in rows]


class Lexicon:
    """Finds its terms in a text: the leftmost first, and of those the longest."""

    def __init__(self, terms: Iterable[str] = ()) -> None:
        self.terms = sorted({normalise(term) for term in terms} - {""})
        self._is_term = {term[:stop]: False for term in self.terms for stop in range(1, len(term))}
        self._is_term |= dict.fromkeys(self.terms, True)

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """The start and end of each match. None begins or ends inside a Latin word."""
        text, covered = normalise(text), 0
        for start, character in enumerate(text):
            if start < covered or character not in self._is_term or _splits_word(text, start):
                continue
            stop = start + 1
            while (
                stop <= len(text) and (is_term := self._is_term.get(text[start:stop])) is not None
            ):
                if is_term and not _splits_word(text, stop):
                    covered = stop
                stop += 1
            if covered > start:
                yield start, covered


def _splits_word(text: str, place: int) -> bool:
    return 0 < place < len(text) and "a" <= text[place - 1] <= "z" and "a" <= text[place] <= "z"
