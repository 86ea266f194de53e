"""Terms that segmentation keeps whole."""

import logging
import re
import string
from collections.abc import Iterable, Iterator
from pathlib import Path

from mgt.errors import InputError
from mgt.io.delimited import TITLE_LINES, entries_of
from mgt.io.files import File

log = logging.getLogger(__name__)

MAX_TERM_CHARACTERS = 600

# Capitals and full-width forms become plain ones, a character for a character, so offsets hold.
_PLAIN = {0xFEE0 + code: chr(code).lower() for code in range(0x21, 0x7F)}
_PLAIN |= {ord(letter): letter.lower() for letter in string.ascii_uppercase} | {0x3000: " "}
# jieba's own form: the word, then perhaps a frequency, then perhaps a part of speech.
_TAGS = "n[rstz]|nrt|nrfg|ng|v[dngiq]|a[dng]|eng|[nv]"
_JIEBA_COLUMNS = re.compile(rf" +\d+( +[a-z]+)?$|(?<=[^\0-\x7f]) +({_TAGS})$")
# In other lists a last letter belongs to the term, as in 维生素 d.
_ANY_JIEBA_COLUMNS = re.compile(rf"( +\d+)?( +(?:[a-z]|{_TAGS}))?$")
_TITLE = re.compile(
    r".*(词表|词典|词库|术语|词汇|列表|清单|[:：])|(术语|标准|症状)?(词语|词条|单词|词|名称)"
    r"|(medical )?(term|word|name)s?|lexicon|.*\blist( of .*)?",
    re.IGNORECASE,
)
_TOTALS = ("total", "合计", "总计")
_SECOND_HEADING = re.compile("词频|频[率次数]|次数|词性|freq(uency)?|count|tag|pos", re.IGNORECASE)


def normalise(text: str) -> str:
    return text.translate(_PLAIN)


def read_lexicon(path: str | Path, encoding: str = "utf-8") -> list[str]:
    """A term on each line. Further columns are ignored, as is a frequency after a space."""
    return [term for term, _ in read_entries(path, encoding)]


def read_entries(path: str | Path, encoding: str = "utf-8") -> list[tuple[str, list[str]]]:
    """Each term of a list, and what stands beside it."""
    rows = entries_of(File.at(Path(path), encoding))
    above = max(
        (n for n in range(min(TITLE_LINES, len(rows) - 1)) if _is_title(rows, n)), default=-1
    )
    for title, *_ in rows[: above + 1]:
        log.warning("%s: %r is taken as a title and not read", path, title)
    rows = rows[above + 1 :]
    if len(rows) > 1 and rows[-1][0].casefold() in _TOTALS:
        log.warning("%s: %r is taken as a total and not read", path, rows.pop()[0])
    tagged = sum(bool(re.search(f" ({_TAGS})$", term)) for term, *_ in rows)
    columns = _ANY_JIEBA_COLUMNS if 2 * tagged > len(rows) else _JIEBA_COLUMNS
    entries = []
    for first, *more in rows:
        term = first if more else columns.sub("", first)
        entries.append((check_term(term, str(path)), more or first[len(term) :].split()))
    return entries


def check_term(term: str, place: str) -> str:
    if len(term) > MAX_TERM_CHARACTERS:
        raise InputError(
            f"{place}: the term {term[:20]!r}… is over the limit of {MAX_TERM_CHARACTERS} "
            "characters; list each term by itself"
        )
    return term


def is_heading(text: str) -> bool:
    """Whether it reads like the title of a list, or of its first column."""
    return bool(_TITLE.fullmatch(text))


def _is_title(rows: list[list[str]], number: int) -> bool:
    """By its wording, or as the one first line that has no frequency beside it."""
    first, *more = rows[number]
    if is_heading(first) or (more and _SECOND_HEADING.fullmatch(more[0])):
        return True
    have_numbers = (len(row) > 1 and row[1].isdigit() for row in rows[1:])
    return number == 0 and not any(more) and len(rows) > 3 and all(have_numbers)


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
            if start < covered or character not in self._is_term or splits_word(text, start):
                continue
            stop = start + 1
            while (
                stop <= len(text) and (is_term := self._is_term.get(text[start:stop])) is not None
            ):
                if is_term and not splits_word(text, stop):
                    covered = stop
                stop += 1
            if covered > start:
                yield start, covered


def splits_word(text: str, place: int) -> bool:
    """Whether `place` lies inside a Latin word of a normalised text."""
    return 0 < place < len(text) and "a" <= text[place - 1] <= "z" and "a" <= text[place] <= "z"
