"""Lines of cells, as spreadsheets export them and people type them."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile
from typing import Any

from mgt.errors import InputError
from mgt.io.files import File

MAX_CELL_CHARACTERS = 1 << 26
MAX_ENTRY_CHARACTERS = 10_000
TITLE_LINES = 5  # a list's title and header lie within these

# The limit on a cell is kept in csv's C module. An instance of our own leaves the program's alone.
_spec = importlib.util.find_spec("_csv")
assert _spec is not None
_csv: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_csv)  # type: ignore[union-attr]
_csv.field_size_limit(MAX_CELL_CHARACTERS)
MalformedCells: type[Exception] = _csv.Error


def cells_of(lines: Iterable[str], delimiter: str, **dialect: bool) -> Any:
    """As `csv.reader`."""
    return _csv.reader(lines, delimiter=delimiter, **dialect)


def delimiter_of(
    lines: Sequence[str], candidates: str, accepts: Callable[[list[str]], bool] = lambda _: True
) -> str | None:
    """The first candidate that parts each of `lines` into several cells, which `accepts` takes."""
    for mark in candidates:
        rows = (next(cells_of([line], mark, skipinitialspace=True)) for line in lines)
        if all(len(cells) > 1 and accepts(cells) for cells in rows):
            return mark
    return None


def entries_of(file: File) -> list[list[str]]:
    """A list with an entry on each line and perhaps more columns, as typed or as exported."""
    lines = []
    for number, line in enumerate(file.lines(), 1):
        if len(line) > MAX_ENTRY_CHARACTERS:
            raise InputError(
                f"{file.name}:{number}: over the limit of {MAX_ENTRY_CHARACTERS:,} characters in a "
                "line of a list; put each entry on its own line"
            )
        if line.strip() and not line.startswith(("#", "```")):
            lines.append(line.lstrip().rstrip("\r\n"))
    # An entry may hold a comma, so one counts as the delimiter only if every line has it.
    telling = [line for line in lines if "\t" in line.strip()]
    if not telling and (len(lines) > 1 or file.suffix == ".csv"):
        below_title = list(dropwhile(lambda line: not {";", ","} & set(line), lines))
        has_title = 0 < len(lines) - len(below_title) < min(len(below_title), TITLE_LINES)
        telling = below_title if has_title else lines
    delimiter = delimiter_of(telling, "\t;,") or "\t"
    rows = (next(cells_of([line], delimiter)) for line in lines)
    entries = [[cell.strip() for cell in row] for row in rows if row[0].strip()]
    if not entries:
        raise InputError(f"{file.name}: is empty")
    return entries
