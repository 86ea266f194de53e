"""CSV with a row per turn."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from mgt.dialogue.readers.fields import canonical, group_rows, make_label
from mgt.dialogue.readers.speakers import Speakers
from mgt.errors import InputError
from mgt.io.delimited import MalformedCells, cells_of, delimiter_of
from mgt.io.files import File
from mgt.records import Dialogue, Message, Span

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|，"
HEADER_WITHIN = 50  # lines


def read_csv(file: File, speakers: Speakers) -> Iterator[Dialogue]:
    lines = file.lines()
    top = list(islice(lines, HEADER_WITHIN))
    skipped, delimiter, header = _find_header(top, file.name)
    rows = _rows(chain(top[skipped:], lines), file.name, skipped, delimiter, header, speakers)
    first = list(islice(rows, HEADER_WITHIN))
    if "dialogue" not in header:
        if len({identifier for _, identifier, _ in first if identifier}) == len(first) > 1:
            raise InputError(
                f"{file.name}: the column id differs in every row. Name it dialogue_id if each "
                "row is a dialogue, or else row"
            )
        if "id" not in header and any(column.endswith("id") for column in header):
            log.warning("%s: has no column dialogue_id, so it is read as one dialogue", file.name)
    return group_rows(chain(first, rows), file.path.stem)


def _rows(
    lines: Iterable[str],
    name: str,
    skipped: int,
    delimiter: str,
    header: list[str],
    speakers: Speakers,
) -> Iterator[tuple[str, str, Message]]:
    reader = cells_of(lines, delimiter, skipinitialspace=True, strict=True)
    place = f"{name}:{skipped + 1}"
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and list(map(canonical, cells)) != header:
                if any(cells[len(header) :]):
                    raise InputError(
                        f"{place}: {len(cells)} cells under {len(header)} headings; "
                        f"put text that holds {delimiter!r} in double quotes"
                    )
                row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
                role = speakers.role(row["role"], place)
                message = Message(role, row["content"], _spans(row, place))
                yield place, row.get("dialogue", row.get("id", "")), message
            place = f"{name}:{skipped + reader.line_num + 1}"
    except MalformedCells as error:
        raise InputError(f"{place}: not valid CSV ({error}); check its double quotes") from None


def _find_header(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    def is_header(cells: list[str]) -> bool:
        return {"role", "content"} <= set(map(canonical, cells))

    for number, line in enumerate(lines, 1):
        if delimiter := delimiter_of([line], DELIMITERS, is_header):
            header = list(map(canonical, next(cells_of([line], delimiter, skipinitialspace=True))))
            for column in ("role", "content", "dialogue", "term", "status"):
                if header.count(column) > 1:
                    raise InputError(f"{name}:{number}: several columns hold the {column}")
            if any(map(str.strip, lines[: number - 1])):
                log.warning("%s: the text above line %d is taken as a title", name, number)
            return number, delimiter, header
    raise InputError(f"{name}: no header row with the columns speaker and text (and dialogue_id)")


def _spans(row: dict[str, str], place: str) -> tuple[Span, ...] | None:
    """The labels of a row, several of which are parted by semicolons."""
    if "term" not in row or "status" not in row:
        return None
    terms, statuses = (row[key].replace("；", ";").split(";") for key in ("term", "status"))
    if terms == statuses == [""]:
        return ()
    if len(terms) != len(statuses):
        raise InputError(f"{place}: {len(terms)} terms but {len(statuses)} statuses")
    spans = []
    for term, status in zip(terms, statuses, strict=True):
        label = make_label(term, status, place)
        start = row["content"].find(label.term)
        spans.append(
            Span(start, start + len(label.term), label) if start >= 0 else Span(0, 0, label)
        )
    return tuple(spans)
