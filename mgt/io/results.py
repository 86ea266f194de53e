"""Results, written as they arrive to a file that a stopped run can go on with.

`NAME.partial` grows record by record, and becomes `NAME` at the end. A journal beside it has a
line for each record: a digest of what went in, and the length and checksum of what came out. A
resumed run keeps the results for as long as both still fit.
"""

import hashlib
import logging
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, tee
from pathlib import Path
from typing import IO, Generic, TypeVar

from mgt.errors import InputError
from mgt.io.escaping import inert
from mgt.io.writing import (
    create_for,
    locked,
    put_in_place,
    refuse_input,
    replacing,
    take_permissions,
)

log = logging.getLogger(__name__)

Record = TypeVar("Record")
Result = TypeVar("Result")
Work = Callable[[Iterable[Record]], Iterable[Result]]  # one result for each record, in order

SKIPPED_HEADING = "Records that were skipped:\n"
MARK_WITHIN = 1 << 16  # bytes at the start of a file


@dataclass(frozen=True)
class Form(Generic[Result]):
    """A format of results. `mark` is a pattern that the start of every such file matches."""

    render: Callable[[Result], str]
    mark: str
    head: str = ""
    foot: str = ""
    file_prefix: str = ""
    between: str = ""  # one result and the next


@dataclass(frozen=True)
class Destination:
    """Where results go: `path`, or standard output if that is None."""

    path: Path | None
    inputs: Sequence[Path] = ()
    overwrite: bool = False
    resume: bool = False

    def check(self, forms: Iterable[Form[Result]]) -> None:
        """Refuse an input, and a file that is in none of these forms and so is not ours."""
        path = self.path
        if path is None:
            if self.resume:
                raise InputError("--resume goes on with a file: name it with -o")
            return
        if path.is_dir():
            raise InputError(f"{path} is a folder; -o takes a file here")
        marks = [form.mark for form in forms]
        for own, known in (
            (path, marks),
            (_partial(path), marks),
            (_skipped(path), [SKIPPED_HEADING]),
        ):
            if own.is_file():
                refuse_input(own, self.inputs)
                is_resumable = own == _partial(path) and _journal(path).exists()
                if not (self.overwrite or is_resumable or _starts_with(own, known)):
                    raise InputError(
                        f"{own} does not hold this command's results: choose another file for "
                        "-o, or add --overwrite"
                    )

    def write(
        self,
        records: Iterable[Record],
        work: Work[Record, Result],
        form: Form[Result],
        identity: str = "",
        skipped: Sequence[str] = (),
    ) -> None:
        """`identity` stands for all else that decides a result. `skipped` fills as records pass."""
        path = self.path
        if path is None or (path.exists() and not path.is_file()):  # such as /dev/null or a pipe
            opened = path.open("w", encoding="utf-8", newline="") if path else None
            with opened or nullcontext(sys.stdout) as stream:
                _write_stream(stream, finished(records, work), form)
            return
        with locked(_beside(path, ".mgt-{}.lock"), path):
            _write_file(path, records, work, form, identity, self.resume)
            list_skipped(path, skipped)


def finished(
    records: Iterable[Record], work: Work[Record, Result]
) -> Iterator[tuple[Record, Result]]:
    """Each record with its result. A bad record stops them only after those before it are done."""
    failures = []

    def until_failure() -> Iterator[Record]:
        try:
            yield from records
        except InputError as error:
            failures.append(error)

    given, paired = tee(until_failure())
    for result in work(given):
        yield next(paired), result
    if failures:
        raise failures[0]


@contextmanager
def telling_what_remains(remains: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # whoever was reading has had enough
        raise
    except (InputError, OSError, KeyboardInterrupt):
        if message := remains():
            log.warning("%s", message)
        raise


def _write_stream(
    stream: IO[str], results: Iterable[tuple[Record, Result]], form: Form[Result]
) -> None:
    count = 0
    with telling_what_remains(lambda: f"the output stops after {count:,} records" * bool(count)):
        stream.write(form.head)
        for _, result in results:
            print(form.between * bool(count) + form.render(result), end="", file=stream, flush=True)
            count += 1
        stream.write(form.foot)


def _write_file(
    path: Path,
    records: Iterable[Record],
    work: Work[Record, Result],
    form: Form[Result],
    identity: str,
    resume: bool,
) -> None:
    partial, journal_path, target = _partial(path), _journal(path), path.resolve()
    head = (form.file_prefix + form.head).encode()

    def entry(record: Record, written: bytes) -> bytes:
        digest = hashlib.sha256(ascii((identity, record)).encode()).hexdigest()[:32]
        return f"{len(written)} {zlib.crc32(written)} {digest}\n".encode()

    def remains() -> str:
        if not partial.exists() or partial.stat().st_size <= len(head):
            partial.unlink(missing_ok=True)
            journal_path.unlink(missing_ok=True)
            return ""
        return f"the finished results are in {partial}; to go on, add --resume"

    with telling_what_remains(remains), ExitStack() as stack:
        for own in (journal_path, partial):
            create_for(own, target)
        file, journal = (stack.enter_context(own.open("r+b")) for own in (partial, journal_path))
        records = iter(records)
        count = kept = journalled = 0
        if resume and file.read(len(head)) == head:
            kept = len(head)
            for record in records:
                line = journal.readline()
                written = file.read(int(line.split()[0])) if re.match(rb"\d{1,12} ", line) else b""
                if line != entry(record, written):
                    records = chain([record], records)
                    break
                count, kept, journalled = count + 1, file.tell(), journal.tell()
            log.info("resuming after %s records", f"{count:,}")
        for stream, length in ((file, kept), (journal, journalled)):
            stream.seek(length)
            stream.truncate()
        file.write(b"" if kept else head)
        for record, result in finished(records, work):
            written = (form.between * bool(count) + form.render(result)).encode()
            count += 1
            for stream, content in ((file, written), (journal, entry(record, written))):
                stream.write(content)
                stream.flush()
        file.write(form.foot.encode())
    put_in_place(partial, target)
    journal_path.unlink()


def list_skipped(results: Path, skipped: Sequence[str]) -> None:
    path = _skipped(results)
    if not skipped:
        path.unlink(missing_ok=True)  # an earlier run's
        return
    with replacing(path) as draft:
        take_permissions(draft, results)
        draft.write_text(
            SKIPPED_HEADING + "".join(f"{inert(s)}\n" for s in skipped), "utf-8", "replace", ""
        )
    log.info("the skipped records are listed in %s", path)


def _starts_with(path: Path, marks: Sequence[str]) -> bool:
    with path.open("rb") as file:
        start = file.read(MARK_WITHIN).decode("utf-8-sig", "replace")
    return not start or any(re.match(mark, start, re.DOTALL) for mark in marks)


def _partial(path: Path) -> Path:
    return _beside(path, "{}.partial")


def _skipped(path: Path) -> Path:
    return _beside(path, "{}.skipped")


def _journal(path: Path) -> Path:
    return _beside(path, ".mgt-{}.journal")


def _beside(path: Path, pattern: str) -> Path:
    path = path.resolve() if path.is_symlink() else path
    return path.with_name(pattern.format(path.name))
