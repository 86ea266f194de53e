"""Brat standoff files. Offsets count the code points of the .txt file exactly as it is stored."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from mgt.errors import InputError
from mgt.io.delimited import TITLE_LINES, entries_of
from mgt.io.files import File
from mgt.io.writing import replacing
from mgt.records import Mention, Report

log = logging.getLogger(__name__)

ENTITY = re.compile(r"(T\S+)\s+(\S+) (\d{1,18} \d{1,18}(?:;\d{1,18} \d{1,18})*)(?:\s(.*))?")
NOTE = re.compile(r"#\S*\s+AnnotatorNotes (\S+)\s*(.*)")
LINK = re.compile(r"N\S*\s+\S+ (\S+) [^\s:]+:(\S+)(?:\s.*)?")  # N1 Reference T1 ICD10:R50.9 Fever
OTHER_KINDS = tuple("#RAME*")  # other notes, relations, attributes and events
LINE = re.compile(r"\S(?:[^\r\n\v\f\x1c-\x1e\x85\u2028\u2029]*\S)?")
CODE_HEADINGS = ("code", "codigo", "código")
SETTINGS = (".conf",)  # brat's own, which lie among the reports
CANTEMIST_CODED = "cantemist-norm"


def annotations(files: Sequence[File]) -> Iterator[Report]:
    """The mentions of each .ann file, with no text. Nothing is compared with the text."""
    texts, annotated = _texts_and_annotations(files)
    for name, file in annotated.items():
        mentions = [mention for _, mention in _entities(file)]
        if name in texts and any(mention.gaps for mention in mentions):
            text = texts[name].exact_text()
            mentions = [_over_line_ends(mention, text) for mention in mentions]
        yield Report(name, "", tuple(mentions))


def labelled_reports(files: Sequence[File]) -> Iterator[Report]:
    """Reports with their mentions. Those that cannot be learned are logged with file and line."""
    texts, annotated = _texts_and_annotations(files)
    for name in sorted(texts.keys() - annotated.keys()):
        log.warning("%s: has no .ann file, so it is left out", texts[name].name)
    for name, file in annotated.items():
        if name not in texts:
            raise InputError(f"{file.name}: no {name}.txt beside it")
        text, mentions, aligned = texts[name].exact_text(), [], True
        for line, written in _entities(file):
            mention, actual = _over_line_ends(written, text), text[written.start : written.end]
            if mention.gaps:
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
        parts = list(LINE.finditer(mention.text))  # brat takes a fragment for each line
        offsets = ";".join(f"{mention.start + p.start()} {mention.start + p.end()}" for p in parts)
        text = " ".join(part[0] for part in parts).replace("\t", " ")
        lines.append(f"T{number}\t{'_'.join(mention.type.split())} {offsets}\t{text}\n")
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


def with_codes(found: list[File]) -> list[File]:
    """A CANTEMIST split holds each report three times; only one copy has the codes."""
    return [file for file in found if file.path.parent.name == CANTEMIST_CODED] or found


def by_name(files: Iterable[File]) -> dict[str, File]:
    named: dict[str, File] = {}
    for file in files:
        if (other := named.setdefault(file.path.stem, file)) is not file:
            raise InputError(f"{file.name} and {other.name} have one name; rename one")
    return named


def _texts_and_annotations(files: Sequence[File]) -> tuple[dict[str, File], dict[str, File]]:
    annotated = by_name(file for file in files if file.suffix == ".ann")
    return by_name(file for file in files if file.suffix != ".ann"), annotated


def _over_line_ends(mention: Mention, text: str) -> Mention:
    """Fragments with only space between them are one piece."""
    return replace(mention, gaps=tuple((a, z) for a, z in mention.gaps if text[a:z].strip()))


def _entities(file: File) -> Iterator[tuple[int, Mention]]:
    """Each with its line number, and once for each of its codes."""
    entities, notes, links = [], dict[str, list[str]](), dict[str, list[str]]()
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if entity := ENTITY.fullmatch(line):
            entities.append((number, entity))
        elif note := NOTE.fullmatch(line):
            notes[note[1]] = [note[2]]
        elif link := LINK.fullmatch(line):
            links.setdefault(link[1], []).append(link[2])
        elif line and not line.startswith(OTHER_KINDS):
            raise InputError(
                f"{file.name}:{number}: not a brat line; an entity reads "
                "T1<tab>TYPE START END<tab>text, and its code N1<tab>Reference T1 ICD10:R50.9"
            )
    for number, entity in entities:
        name, kind, fragments, text = entity.groups("")
        spans = sorted(tuple(map(int, part.split())) for part in fragments.split(";"))
        gaps = tuple((a[1], b[0]) for a, b in pairwise(spans) if a[1] < b[0])
        for code in (links or notes).get(name, [""]):  # beside links, a note is a remark
            yield number, Mention(spans[0][0], spans[-1][1], text, kind, code or None, gaps=gaps)
