"""The reports behind a path, in whichever format they are."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mgt.errors import InputError
from mgt.io.files import File
from mgt.io.folders import files_in, listed
from mgt.records import Mention, Report
from mgt.spans import brat, conll, json_spans

log = logging.getLogger(__name__)

LISTS = (*json_spans.SUFFIXES, *conll.SUFFIXES)  # files that hold many reports

Corpus = dict[str, Sequence[Mention]]


def read_labelled(path: Path | str, encoding: str = "utf-8") -> Iterator[Report]:
    yield from _labelled(_files(Path(path), encoding))


def _labelled(files: Sequence[File]) -> Iterator[Report]:
    if any(file.suffix == ".ann" for file in files):
        yield from brat.labelled_reports(files)
        return
    for file in files:
        if (reports := _listed(file, needs_labels=True)) is None:
            raise InputError(
                f"{file.name}: has no labels. Give a folder of brat's .txt and .ann files, a CoNLL "
                "file with a token and its label on each line, or JSON with texts and their spans"
            )
        yield from reports


def text_files(paths: Iterable[Path], encoding: str = "utf-8") -> list[File]:
    files = [f for path in paths for f in _files(path, encoding) if f.suffix != ".ann"]
    if not files:
        raise InputError("there is no text to read: an .ann file needs its .txt")
    return list(brat.by_name(files).values())


def texts_of(file: File) -> Iterator[Report]:
    """Its reports, without any labels that they have."""
    reports = _listed(file, needs_labels=False)
    yield from [Report(file.path.stem, file.exact_text())] if reports is None else reports


def read_texts(path: Path | str, encoding: str = "utf-8") -> Iterator[Report]:
    for file in text_files([Path(path)], encoding):
        yield from texts_of(file)


def read_pair(gold: Path, predicted: Path, encoding: str = "utf-8") -> tuple[Corpus, Corpus]:
    """Both corpora's mentions, under the same names. Reports pair up by text, or else by name."""
    truth, guess = (_scored_reports(path, encoding) for path in (gold, predicted))
    if any(r.text for r in truth) and any(r.text for r in guess):
        truth = [replace(report, id=str(number)) for number, report in enumerate(truth)]
        waiting = defaultdict[str, deque[str]](deque)
        for report in truth:
            waiting[report.text].append(report.id)
        guess = [
            replace(r, id=waiting[r.text].popleft() if waiting[r.text] else f"+{number}")
            for number, r in enumerate(guess)
        ]
    for path, reports in ((gold, truth), (predicted, guess)):
        if len({report.id for report in reports}) < len(reports):
            raise InputError(f"{path}: several reports have one id, so they cannot be paired up")
    if {r.id for r in truth}.isdisjoint(r.id for r in guess):
        raise InputError(f"no report in {predicted} has the text or the name of one in {gold}")
    return {r.id: r.mentions for r in truth}, {r.id: r.mentions for r in guess}


def _scored_reports(path: Path, encoding: str) -> list[Report]:
    """Some come without their text."""
    files = _files(path, encoding)
    if any(file.suffix == ".ann" for file in files):
        return list(brat.annotations(files))
    if all(file.suffix in json_spans.SUFFIXES for file in files):
        return [r for file in files for r in json_spans.read(file, True, needs_text=False)]
    return list(_labelled(files))


def _files(path: Path, encoding: str) -> list[File]:
    """Where a folder has brat's files or plain texts, those are the corpus."""
    found = files_in(path, [".txt", ".ann", *LISTS], encoding, brat.SETTINGS)
    plain = [file for file in found if file.suffix not in LISTS]
    if plain and (others := [file.path.name for file in found if file.suffix in LISTS]):
        log.warning("%s: not read: %s", path, listed(others))
    return brat.with_codes(plain) or found


def _listed(file: File, needs_labels: bool) -> Iterator[Report] | None:
    """None for a file that is one plain text."""
    if file.suffix in json_spans.SUFFIXES:
        return json_spans.read(file, needs_labels)
    share = 0.3 if needs_labels else 0.9  # where labels are due, the reader names a bad line
    can_look_ahead = file.size > 0  # standard input and pipes can be read only once
    if file.suffix in conll.SUFFIXES or (can_look_ahead and conll.looks_labelled(file, share)):
        return conll.read(file, needs_labels)
    return None
