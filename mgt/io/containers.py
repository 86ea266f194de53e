"""What workbooks, Word documents and Parquet files hold. Each library loads only when needed."""

import io
import logging
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mgt.errors import InputError
from mgt.io.files import MAX_WHOLE_FILE_BYTES, File

log = logging.getLogger(__name__)

# Both libraries hold a whole sheet or document in memory, at many times its unpacked size.
MAX_WORKBOOK_BYTES = 1 << 26
MAX_DOCUMENT_BYTES = 1 << 24
MAX_WORKBOOK_CELLS = 10_000_000
FILLED_CELL = re.compile(rb' r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')
WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
WORD_MARKS = {f"{WORD}tab": "\t", f"{WORD}br": "\n", f"{WORD}cr": "\n", f"{WORD}noBreakHyphen": "-"}
OUTSIDE_THE_BODY = re.compile(r"/word/(header|footer|comments|footnotes|endnotes)\d*\.xml")
PARQUET_ROWS = 256  # decoded at a time

Table = list[list[str]]


def cell_text(value: object) -> str:
    """A cell as a spreadsheet shows it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)


def sheets_of(file: File) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """The name and the rows of each sheet of a workbook."""
    from python_calamine import CalamineWorkbook

    content = file.content()
    with _reading(file, "workbook"):
        if zipfile.is_zipfile(io.BytesIO(content)):
            _check_extent(file, _unzipped(file, content, MAX_WORKBOOK_BYTES))
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            if sheet.height:
                yield name, (list(map(cell_text, row)) for row in sheet.iter_rows())


def blocks_of(file: File) -> list[str | Table]:
    """The paragraphs and tables of a Word document, with its tracked changes accepted."""
    import docx

    content = file.content()
    with _reading(file, "Word document"):
        _unzipped(file, content, MAX_DOCUMENT_BYTES)
        document = docx.Document(io.BytesIO(content))
    unread = {
        match[1]
        for part in document.part.package.iter_parts()
        if (match := OUTSIDE_THE_BODY.fullmatch(part.partname)) and b"</w:t>" in part.blob
    }
    if document.element.xpath("//w:drawing | //w:pict"):
        unread.add("pictures and text boxes")
    if unread:
        log.warning("%s: not read: %s", file.name, ", ".join(sorted(unread)))
    return list(_blocks(document.element.body))


def records_of(file: File) -> Iterator[dict[str, Any]]:
    """The rows of a Parquet file, read as they are needed."""
    try:
        from pyarrow import parquet
    except ModuleNotFoundError:
        raise InputError(f"{file.name}: Parquet needs pyarrow: pip install pyarrow") from None
    with _reading(file, "Parquet file"), file.binary() as stream:
        for batch in parquet.ParquetFile(stream).iter_batches(PARQUET_ROWS):
            yield from batch.to_pylist()


@contextmanager
def _reading(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the libraries pass on whatever their own parsers raise
        raise InputError(
            f"{file.name}: not a readable {kind} ({error}). If it has a password, save a copy "
            "without one"
        ) from None


def _unzipped(file: File, content: bytes, limit: int) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    markup = sum(size for name, size in sizes.items() if "/media/" not in name)
    if markup > limit or sum(sizes.values()) > MAX_WHOLE_FILE_BYTES:
        raise InputError(
            f"{file.name}: over the limit of {limit >> 20} MiB, unpacked, for this format; "
            "split it, or save it as CSV or text"
        )
    return archive


def _check_extent(file: File, archive: zipfile.ZipFile) -> None:
    """calamine fills the rectangle around a sheet's cells, so one stray cell can take gigabytes."""
    cells = 0
    for name in archive.namelist():
        if "worksheets/" in name and name.endswith(".xml"):
            rows, columns = 0, set()
            with archive.open(name) as sheet:
                for block in iter(partial(sheet.read, 1 << 22), b""):
                    # A cell that only has a style is an empty element, and takes no room.
                    for column, row in FILLED_CELL.findall(block):
                        rows = max(rows, int(row))
                        columns.add(column)
            cells += rows * max(map(_column_number, columns), default=0)
            if cells > MAX_WORKBOOK_CELLS:
                raise InputError(
                    f"{file.name}: a sheet reaches row {rows:,}, which is over the limit of "
                    f"{MAX_WORKBOOK_CELLS:,} cells; delete stray cells, or save it as CSV"
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**place for place, letter in enumerate(letters[::-1]))


def _blocks(element: Any) -> Iterator[str | Table]:
    # python-docx's own walk leaves out content controls and tracked insertions.
    for child in element:
        if child.tag == f"{WORD}p":
            yield _text_of(child)
        elif child.tag == f"{WORD}tbl":
            yield [
                ["\n".join(map(_text_of, cell.iter(f"{WORD}p"))) for cell in row.iter(f"{WORD}tc")]
                for row in child.iter(f"{WORD}tr")
            ]
        else:
            yield from _blocks(child)


def _text_of(element: Any) -> str:
    if element.tag == f"{WORD}t":
        return str(element.text or "")
    if element.tag.removeprefix(WORD) in ("pPr", "del", "moveFrom", "drawing", "pict"):
        return ""
    return WORD_MARKS.get(element.tag) or "".join(map(_text_of, element))
