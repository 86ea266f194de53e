"""A folder of predicted brat files, which must never be confused with people's annotations."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mgt.errors import InputError
from mgt.io.results import Work, finished, list_skipped, telling_what_remains
from mgt.io.writing import locked, put_in_place
from mgt.records import Report
from mgt.spans import brat

LEDGER = ".mgt-predictions"  # a digest of each .ann file that was written here, and its model
UNFINISHED = "predictions.partial"
FILE_NAME = re.compile(r"[^./\\\0][^/\\\0]*")
LONGEST_NAME = 230  # in bytes, which leaves room for a suffix and a draft's marks


class PredictionFolder:
    """Reports gather in `predictions.partial`, and move up into the folder when all are done."""

    def __init__(self, path: Path, encoding: str, overwrite: bool, resume: bool) -> None:
        self._path, self._unfinished = path, path / UNFINISHED
        self._encoding, self._overwrite, self._resume = encoding, overwrite, resume

    def check(self) -> None:
        if self._path.exists() and not self._path.is_dir():
            raise InputError(f"{self._path} is a file; brat output takes a folder")
        ours = {digest for digest, _ in self._ledger()}
        earlier = sorted(self._path.glob("*.ann"))
        for file in earlier:
            if _digest(file.name, file.read_bytes()) not in ours:
                raise InputError(
                    f"{file} was not predicted by mgt or has been edited, so not even --overwrite "
                    "replaces it: choose another folder"
                )
        # A run may have stopped while it was moving its reports up.
        if earlier and not (self._overwrite or self._resume or self._unfinished.exists()):
            raise InputError(
                f"{self._path} holds predictions: choose another folder, or add --overwrite"
            )

    def write(
        self,
        reports: Iterable[Report],
        work: Work[Report, Report],
        identity: str,
        skipped: Sequence[str],
    ) -> None:
        names: set[str] = set()

        def still_to_do() -> Iterator[Report]:
            done = self._ledger() if self._resume else set()
            for report in reports:
                _check_name(report.id, names)
                names.add(report.id)
                brat.has_text(report, self._path, self._encoding)
                file = self._unfinished / f"{report.id}.ann"
                entry = file.exists() and self._entry(report, file.read_bytes(), identity)
                if entry not in done:
                    yield report

        with locked(self._path / ".mgt-lock", self._path), telling_what_remains(self._remains):
            for _, report in finished(still_to_do(), work):
                content = brat.annotations_of(report).encode(self._encoding)
                with (self._path / LEDGER).open("a", encoding="ascii") as ledger:
                    # It starts with a line end, in case a full disk cut the last entry short.
                    ledger.write("\n" + " ".join(self._entry(report, content, identity)))
                (self._unfinished / f"{report.id}.txt").unlink(missing_ok=True)
                brat.write(report, self._unfinished, self._encoding)
            self._finish(sorted(names))
            list_skipped(self._path / "predictions", skipped)

    def _finish(self, names: Sequence[str]) -> None:
        for name in names:
            text, annotations = (self._unfinished / f"{name}{end}" for end in (".txt", ".ann"))
            if not (self._path / text.name).exists():
                put_in_place(text, self._path / text.name)
            put_in_place(annotations, self._path / annotations.name)
        if self._unfinished.exists():
            shutil.rmtree(self._unfinished)

    def _remains(self) -> str:
        has_some = any(self._unfinished.glob("*.ann"))
        return f"the finished reports are in {self._unfinished}; to go on, add --resume" * has_some

    def _entry(self, report: Report, annotations: bytes, identity: str) -> tuple[str, str]:
        return _digest(f"{report.id}.ann", annotations), _digest(identity, report.text.encode())

    def _ledger(self) -> set[tuple[str, str]]:
        path = self._path / LEDGER
        lines = path.read_text("ascii", "replace").splitlines() if path.exists() else []
        return {line.partition(" ")[::2] for line in lines}


def _check_name(name: str, taken: set[str]) -> None:
    """An id from a JSON file can be anything."""
    is_long = len(name.encode(errors="replace")) > LONGEST_NAME
    if is_long or name in taken or not FILE_NAME.fullmatch(name):
        fault = "is that of two reports" if name in taken else "cannot be a file's name"
        raise InputError(f"the id {name!r:.60} {fault}; change it, or write -o FILE.jsonl")


def _digest(name: str, content: bytes) -> str:
    return hashlib.sha256(ascii(name).encode() + content).hexdigest()[:32]
