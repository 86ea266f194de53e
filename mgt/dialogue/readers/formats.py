"""The reader for a file: by its suffix, or else by its first lines."""

import logging
import re
from collections.abc import Iterator
from itertools import chain

from mgt.dialogue.readers.conventions import Conventions, Outcome
from mgt.dialogue.readers.frames import plain
from mgt.dialogue.readers.spreadsheet import (
    HEADER_WITHIN,
    find_delimiter,
    is_header,
    read_csv,
    read_table,
    read_workbook,
    top_lines,
)
from mgt.dialogue.readers.transcript import read_transcript
from mgt.dialogue.readers.values import Entry, read_json, read_json_lines, read_values
from mgt.errors import InputError
from mgt.io.containers import blocks_of, records_of
from mgt.io.files import STANDARD_INPUT, File

log = logging.getLogger(__name__)

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_LINES, TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (".txt", ".srt", ".vtt", ".docx", ".json", *JSON_LINES, *TABLES, *WORKBOOKS, ".parquet")
ADVICE = dict.fromkeys((".doc", ".pdf", ".rtf", ".odt", ".wps"), "save it as .docx or plain text")
ADVICE |= dict.fromkeys((".gz", ".bz2", ".xz", ".7z", ".rar"), "unpack it")
ADVICE |= dict.fromkeys((".xlsb", ".et", ".numbers"), "save it as .xlsx or CSV")
JSON_START = re.compile(r'\{\s*("|$)|\[\s*([{\[]|$)')
WHOLE_FIRST_LINE = re.compile(r"\s*[{\[][^\n\r]*[}\]][ \t]*[\r\n]\s*[{\[]")


def read_file(file: File, identifier: str, conventions: Conventions) -> Iterator[Outcome]:
    """`identifier` is the id of a dialogue that has none of its own, or how that id begins."""
    suffix, arguments = file.suffix, (file.name, identifier, conventions)
    if suffix in ADVICE:
        raise InputError(f"{file.name}: {ADVICE[suffix]} first")
    if suffix in WORKBOOKS:
        return read_workbook(file, identifier, conventions)
    if suffix == ".docx":
        return _read_document(file, identifier, conventions)
    if suffix == ".parquet":
        rows = enumerate(map(plain, records_of(file)), 1)
        entries = (Entry(number, f"{file.name}: row {number}", row) for number, row in rows)
        return read_values(entries, identifier, conventions)
    if suffix == ".json":
        pieces = file.pieces()
        start = next(pieces, "").removeprefix("\ufeff")
        if not WHOLE_FIRST_LINE.match(start):
            return read_json(chain([start], pieces), *arguments)
        return read_json_lines(file.lines(), *arguments)
    lines = file.lines()
    if suffix in TABLES:
        return read_csv(lines, *arguments)
    top = top_lines(lines)
    whole, first = chain(top, lines), next(filter(None, map(str.strip, top)), "")
    if suffix in JSON_LINES or JSON_START.match(first):
        is_document = first in ("[", "{", "[{") or (suffix not in JSON_LINES and len(top) == 1)
        return (read_json if is_document else read_json_lines)(whole, *arguments)
    if find_delimiter(top, conventions):
        return read_csv(whole, *arguments)
    return read_transcript(whole, *arguments, plain_text=file.source == STANDARD_INPUT)


def _read_document(file: File, identifier: str, conventions: Conventions) -> Iterator[Outcome]:
    """Tables with a header are read as a workbook's sheets are, and all else as a transcript."""
    lines: list[str] = []
    tables = []
    for block in blocks_of(file):
        if isinstance(block, str):
            lines += block.split("\n")
        elif any(is_header(cells, conventions) for cells in block[:HEADER_WITHIN]):
            tables.append(block)
        else:
            lines += chain.from_iterable("\t".join(cells).split("\n") for cells in block)
    if not tables:
        yield from read_transcript(lines, file.name, identifier, conventions)
    elif any(map(str.strip, lines)):
        log.warning("%s: the text outside its tables of messages is not read", file.name)
    for number, table in enumerate(tables, 1):
        own = f"{identifier}-{number}" if len(tables) > 1 else identifier
        yield from read_table(enumerate(table, 1), f"{file.name}[table {number}]", own, conventions)
