"""Tables with a header and a row for each message: CSV, workbooks, and tables in Word."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

from mgt.dialogue.readers.conventions import Conventions, Outcome
from mgt.dialogue.readers.fields import ID_FIELDS, field_of, plain_key
from mgt.dialogue.readers.grouping import ONE_DIALOGUE, Row
from mgt.dialogue.readers.rows import group_rows
from mgt.errors import InputError
from mgt.io.containers import sheets_of
from mgt.io.delimited import MalformedCells, cells_of, delimiter_of
from mgt.io.files import File

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|，"
HEADER_WITHIN = 50  # rows
MAX_HEADER_CHARACTERS = 20_000
MAX_ROW_CHARACTERS = 4_000_000
NO_HEADER = (
    "no header row with the columns speaker and text. If they have other names, give "
    "--column speaker=NAME --column text=NAME"
)
SEVERAL = f"so they may be several dialogues. Add a column dialogue_id, {ONE_DIALOGUE}"

Numbered = tuple[int, Sequence[str]]  # a row's number, and its cells


def is_header(cells: Sequence[str], conventions: Conventions) -> bool:
    return {"role", "content"} <= conventions.columns.keys(tuple(cells)).of.keys()


def find_delimiter(lines: Sequence[str], conventions: Conventions) -> tuple[int, str] | None:
    """How many lines stand above the header, and its delimiter."""
    for above, line in enumerate(lines):
        if len(line) > MAX_HEADER_CHARACTERS:
            continue
        if mark := delimiter_of([line], DELIMITERS, lambda cells: is_header(cells, conventions)):
            return above, mark
    return None


def read_csv(
    lines: Iterator[str], name: str, identifier: str, conventions: Conventions
) -> Iterator[Outcome]:
    top = top_lines(lines)
    if (found := find_delimiter(top, conventions)) is None:
        raise InputError(f"{name}: {NO_HEADER}")
    above, delimiter = found

    number, characters = above + 1, 0  # of the row that is being read

    def bounded(line: str) -> str:
        nonlocal characters
        characters += len(line)
        if characters > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{name}:{number}: over the limit of {MAX_ROW_CHARACTERS:,} characters in a row; "
                "check its double quotes"
            )
        return line

    def rows() -> Iterator[Numbered]:
        nonlocal number, characters
        yield from ((n, [line.strip(f'{delimiter}"\r\n')]) for n, line in enumerate(top[:above], 1))
        rest = map(bounded, chain(top[above:], lines))
        reader = cells_of(rest, delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield number, cells
                number, characters = above + reader.line_num + 1, 0
        except MalformedCells as error:
            raise InputError(
                f"{name}:{number}: not valid CSV ({error}); check its double quotes"
            ) from None

    return read_table(rows(), name, identifier, conventions)


def top_lines(lines: Iterator[str]) -> list[str]:
    """The first lines, among which a header would be."""
    top, size = [], 0
    for line in islice(lines, HEADER_WITHIN):
        top.append(line)
        if (size := size + len(line)) > HEADER_WITHIN * MAX_HEADER_CHARACTERS:
            break
    return top


def read_workbook(file: File, identifier: str, conventions: Conventions) -> Iterator[Outcome]:
    tables, unread = [], []
    for sheet, rows in sheets_of(file):
        top = list(islice(rows, HEADER_WITHIN))
        if any(is_header(cells, conventions) for cells in top):
            tables.append((sheet, chain(top, rows)))
        else:
            unread.append(sheet)
    if not tables:
        raise InputError(f"{file.name}: {NO_HEADER}")
    if unread:
        log.warning("%s: sheets with no header are not read: %s", file.name, ", ".join(unread))
    for sheet, table in tables:
        own = f"{identifier}-{sheet}" if len(tables) > 1 else identifier
        yield from read_table(enumerate(table, 1), f"{file.name}[{sheet}]", own, conventions)


def read_table(
    rows: Iterable[Numbered], name: str, identifier: str, conventions: Conventions
) -> Iterator[Outcome]:
    """One of `rows` is the header."""
    stripped = ((number, [cell.strip() for cell in row]) for number, row in rows)
    has_title = False
    for number, header in stripped:
        if is_header(header, conventions):
            if has_title:
                log.warning("%s: the text above line %d is taken as a title", name, number)
            break
        has_title |= any(header)
    plain = list(map(plain_key, header))
    for heading in filter(field_of, header):
        if plain.count(plain_key(heading)) > 1:
            raise InputError(f"{name}:{number}: several columns are headed {heading}; rename one")
    first = {heading: i for i, heading in reversed(list(enumerate(header))) if heading}
    keys = [h if first.get(h) == i else f"unnamed {i + 1}" for i, h in enumerate(header)]
    has_ids = conventions.columns.names_ids or any(field_of(key) in ID_FIELDS for key in keys)

    def keyed() -> Iterator[Row | InputError]:
        above = in_block = 0  # rows in the last two runs that empty rows part
        for number, cells in stripped:
            place = f"{name}:{number}"
            if not any(cells):
                above, in_block = in_block or above, 0
                continue
            in_block += 1
            if above > 1 and in_block == 2 and not has_ids:
                yield InputError(
                    f"{place}: an empty row parts these rows from those above, {SEVERAL}"
                )
            if any(cells[len(keys) :]):
                yield InputError(
                    f"{place}: {len(cells)} cells under {len(keys)} headings; put text that holds "
                    "the delimiter in double quotes"
                )
            elif plain_key(cells[0]) != plain[0] or list(map(plain_key, cells)) != plain:
                yield Row(place, dict(zip(keys, chain(cells, repeat("")), strict=False)))
            elif not has_ids:
                yield InputError(f"{place}: the header comes again among the rows, {SEVERAL}")

    return group_rows(keyed(), identifier, conventions, is_table=True)
