"""A user's list of terms: on each line a term, and then its other names."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mgt.dialogue.readers.chunyu import read_aliases
from mgt.errors import InputError
from mgt.io.containers import sheets_of
from mgt.io.delimited import TITLE_LINES, entries_of
from mgt.io.files import File
from mgt.text.lexicon import check_term, is_heading
from mgt.text.plain import name_key

log = logging.getLogger(__name__)

TermsLike = str | Path | Mapping[str, Sequence[str] | str] | Iterable[str]

# A space parts names only between Chinese characters: `vitamin D` is one name.
_BETWEEN = re.compile(r"[\t,，、;；|:：=\n]|(?<=[一-鿿])\s+(?=[一-鿿])")
_TERM_HEADING = re.compile("术语|術語|标准|標準|名称|名稱|term|name", re.IGNORECASE)
_ALIAS_HEADING = re.compile(
    r"(别名|別名|同义词|同義詞|其他名称|俗称|alias(es)?|synonyms?|other names?) ?\d*"
)


def read_terms(terms: TermsLike, encoding: str = "utf-8") -> dict[str, list[str]]:
    """From a file, or from the terms themselves. A term that stands twice has all its names."""
    place = str(terms) if isinstance(terms, str | Path) else "terms"
    if isinstance(terms, str | Path):
        rows = _rows_of(Path(terms), encoding)
    elif isinstance(terms, Mapping):
        rows = [
            [t, *([more] if isinstance(more, str) else more or ())] for t, more in terms.items()
        ]
    else:
        rows = [[term] for term in terms]
    if wrong := [name for row in rows for name in row if not isinstance(name, str)]:
        raise InputError(f"{place}: a name must be text, got {wrong[0]!r:.40}")
    spelled: dict[str, str] = {}
    names: dict[str, list[str]] = {}
    for row in rows:
        if kept := [check_term(name.strip(), place) for name in row if name_key(name)]:
            names.setdefault(spelled.setdefault(name_key(kept[0]), kept[0]), []).extend(kept[1:])
    if not names:
        raise InputError(f"{place}: lists no term")
    return _unambiguous(names, place)


def _rows_of(path: Path, encoding: str) -> list[list[str]]:
    file = File.at(path, encoding)
    if file.suffix == ".json":
        return [[term, *others] for term, others in read_aliases(path, encoding).items()]
    if file.suffix in (".xlsx", ".xls", ".ods"):
        cells = [row for _, sheet in sheets_of(file) for row in sheet if any(row)]
    else:
        cells = entries_of(file)
    rows = [
        names
        for row in _below_headings(cells, path)
        if (names := [n.strip() for cell in row for n in _BETWEEN.split(cell) if n.strip()])
    ]
    if len(rows) > 1 and all(row[0].isdigit() and len(row) > 1 for row in rows):
        log.warning("%s: the first column is taken as row numbers and not read", path)
        return [row[1:] for row in rows]
    return rows


def _below_headings(rows: list[list[str]], path: Path) -> list[list[str]]:
    """Where headings say which columns hold other names, only those and the term's are read."""
    for number, row in reversed(list(enumerate(rows[:TITLE_LINES]))):
        others = [n for n, cell in enumerate(row) if _ALIAS_HEADING.fullmatch(cell.casefold())]
        if not (others or is_heading(row[0]) or is_heading(_BETWEEN.split(row[0])[0])):
            continue
        log.warning("%s: %r is taken as a heading and not read", path, " ".join(row))
        rest = [n for n in range(len(row)) if n not in others]
        if not (others and rest):
            return rows[number + 1 :]
        term = next((n for n in rest if _TERM_HEADING.search(row[n])), rest[0])
        if unread := [row[n] for n in rest if n != term and row[n]]:
            log.warning("%s: the columns %s are not read", path, ", ".join(unread))
        # The last heading also covers the columns after it that have none.
        last = max(n for n, cell in enumerate(row) if cell)
        return [
            [
                cell
                for n in (term, *others)
                for cell in below[n : None if n == last != term else n + 1]
            ]
            for below in rows[number + 1 :]
        ]
    return rows


def _unambiguous(names: Mapping[str, Sequence[str]], place: str) -> dict[str, list[str]]:
    """Each other name under one term alone. It may be a term too, which is then a kind of this."""
    owners: dict[str, str] = {}
    for term, others in names.items():
        for name in others:
            if (owner := owners.setdefault(name_key(name), term)) != term:
                log.warning(
                    "%s: %s names both %s and %s; it means the first", place, name, owner, term
                )
    return {
        term: [name for name in dict.fromkeys(others) if owners[name_key(name)] == term]
        for term, others in names.items()
    }
