"""Brat standoff files. Offsets count the code points of the .txt file exactly as it is stored."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from mgt.errors import InputError
from mgt.io.delimited import TITLE_LINES, entries_of
from mgt.io.files import File
from mgt.io.folders import files_in
from mgt.io.writing import replacing
from mgt.records import Mention, Report

log = logging.getLogger(__name__)

ENTITY = re.compile(r"(T\S+)\s+(\S+) (\d{1,18}) (\d{1,18})((?:;\d{1,18} \d{1,18})*)(?:\s(.*))?")
NOTE = re.compile(r"#\S*\s+AnnotatorNotes (\S+)\s*(.*)")
OTHER_KINDS = tuple("#RAMNE*")  # other notes, relations, attributes, links and events
CODE_HEADINGS = ("code", "codigo", "código")
SETTINGS = (".conf",)  # brat's own, which lie among the reports
CANTEMIST_CODED = "cantemist-norm"


def read_texts(path: Path, encoding: str = "utf-8") -> Iterator[Report]:
    """The unlabelled reports in a .txt file, a folder or an archive."""
    for name, file in text_files([path], encoding).items():
        yield Report(name, file.exact_text())


def text_files(paths: Iterable[Path], encoding: str = "utf-8") -> dict[str, File]:
    found = (_coded(files_in(path, [".txt"], encoding, [".ann", *SETTINGS])) for path in paths)
    return _by_name([file for files in found for file in files], ".txt")


def read_annotations(path: Path, encoding: str = "utf-8") -> dict[str, list[Mention]]:
    """The mentions of each .ann file. The text is not read, so nothing is compared with it."""
    found = _coded(files_in(path, [".ann"], encoding, [".txt", *SETTINGS]))
    return {
        name: [mention for _, mention, _ in _entities(file)]
        for name, file in _by_name(found, ".ann").items()
    }


def read_labelled(path: Path, encoding: str = "utf-8") -> Iterator[Report]:
    """Reports with their mentions. Those that cannot be learned are logged with file and line."""
    found = _coded(files_in(path, [".txt", ".ann"], encoding, SETTINGS))
    texts, annotations = _by_name(found, ".txt"), _by_name(found, ".ann")
    if not annotations:
        raise InputError(f"{path}: holds no .ann file")
    for name in sorted(texts.keys() - annotations.keys()):
        log.warning("%s: has no .ann file, so it is left out", texts[name].name)
    for name, file in annotations.items():
        if name not in texts:
            raise InputError(f"{file.name}: no {name}.txt beside it")
        text, mentions, aligned = texts[name].exact_text(), [], True
        for line, mention, continuous in _entities(file):
            actual = text[mention.start : mention.end]
            if not continuous:
                log.warning("%s:%d: a discontinuous mention is left out", file.name, line)
            elif actual.split() != mention.text.split() or not actual.strip():
                # One shifted offset casts doubt on the rest, and on what looks unmarked.
                aligned = False
                log.warning(
                    "%s:%d: the mention reads %r but the text at its offsets is %r, "
                    "so this report is left out",
                    *(file.name, line, mention.text, actual),
                )
            else:
                mentions.append(replace(mention, text=actual))
        if aligned:
            yield Report(name, text, tuple(mentions))


def annotations_of(report: Report) -> str:
    """The text of its .ann file."""
    lines = []
    for number, mention in enumerate(report.mentions, 1):
        text = re.sub(r"[\r\n\t\v\f\x1c-\x1e\x85\u2028\u2029]", " ", mention.text)
        lines.append(f"T{number}\t{mention.type} {mention.start} {mention.end}\t{text}\n")
        if mention.code is not None:
            lines.append(f"#{number}\tAnnotatorNotes T{number}\t{mention.code}\n")
    return "".join(lines)


def write(report: Report, folder: Path, encoding: str = "utf-8") -> None:
    """Write `<id>.ann`, and beside it the text that its offsets count."""
    files = {".ann": annotations_of(report)}
    if not has_text(report, folder, encoding):
        files = {".txt": report.text} | files
    for suffix, text in files.items():
        with replacing(folder / f"{report.id}{suffix}") as draft:
            draft.write_bytes(text.encode(encoding))


def has_text(report: Report, folder: Path, encoding: str) -> bool:
    """Whether `folder` has the report's text. Another text under its name is refused."""
    path = folder / f"{report.id}.txt"
    if path.exists() and File.at(path, encoding).exact_text() != report.text:
        raise InputError(f"{path} holds another text, which the offsets would not fit")
    return path.exists()


def read_codes(path: Path, encoding: str = "utf-8") -> dict[str, list[str]]:
    """A list of valid codes: one on each line, with any names of it in further columns."""
    rows, column = entries_of(File.at(path, encoding)), 0
    for number, row in enumerate(rows[:TITLE_LINES]):
        if headed := [index for index, cell in enumerate(row) if cell.casefold() in CODE_HEADINGS]:
            if number:
                log.warning("%s: the text above the header is taken as a title", path)
            rows, column = [below for below in rows[number:] if below != row], headed[0]
            break
    codes: dict[str, list[str]] = {}
    for row in rows:
        if not any(row[column : column + 1]):
            raise InputError(f"{path}: the row of {row[0]!r} has no code")
        codes.setdefault(row.pop(column), []).extend(filter(None, row))
    return codes


def _coded(found: list[File]) -> list[File]:
    """A CANTEMIST split holds each report three times; only one copy has the codes."""
    return [file for file in found if file.path.parent.name == CANTEMIST_CODED] or found


def _by_name(found: list[File], suffix: str) -> dict[str, File]:
    named: dict[str, File] = {}
    for file in found:
        own = file.suffix
        is_wanted = own == suffix or (suffix == ".txt" and own != ".ann")
        if is_wanted and (other := named.setdefault(file.path.stem, file)) is not file:
            raise InputError(f"{file.name} and {other.name} have one name; rename one")
    return named


def _entities(file: File) -> Iterator[tuple[int, Mention, bool]]:
    """Line number, mention, and whether the mention is continuous."""
    entities, codes = [], {}
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if entity := ENTITY.fullmatch(line):
            entities.append((number, entity))
        elif note := NOTE.fullmatch(line):
            codes[note[1]] = note[2] or None
        elif line and not line.startswith(OTHER_KINDS):
            raise InputError(
                f"{file.name}:{number}: not a brat line; "
                "an entity reads T1<tab>TYPE START END<tab>text"
            )
    for number, entity in entities:
        name, kind, start, end, fragments, text = entity.groups("")
        end = fragments.split()[-1] if fragments else end
        yield number, Mention(int(start), int(end), text, kind, codes.get(name)), not fragments
