"""Lines of cells, as spreadsheets export them and people type them."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

MAX_CELL_CHARACTERS = 1 << 26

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
