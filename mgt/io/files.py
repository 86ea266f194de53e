"""The files behind a path: itself, a folder's, or an archive's."""

import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from mgt.errors import InputError
from mgt.io.delimited import cells_of, delimiter_of

MAX_WHOLE_FILE_BYTES = 1 << 30
MAX_LINE_CHARACTERS = 1 << 26

Opener = Callable[[], IO[bytes]]


def require(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")


@dataclass(frozen=True)
class File:
    """A file on disk or in an archive. `name` is how messages call it."""

    name: str
    size: int
    open: Opener
    encoding: str = "utf-8"

    @classmethod
    def at(cls, path: Path, encoding: str = "utf-8") -> "File":
        require(path)
        return cls(str(path), path.stat().st_size, lambda: path.open("rb"), encoding)

    @property
    def path(self) -> PurePath:
        return PurePath(self.name)

    def exact_text(self) -> str:
        """Every character, the BOM and line ends included, so that offsets hold."""
        if self.size > MAX_WHOLE_FILE_BYTES:
            raise InputError(f"{self.name}: over the limit of 1 GiB for this format; split it")
        with self._decoded() as stream:
            return stream.read()

    def text(self) -> str:
        return self.exact_text().removeprefix("\ufeff")

    def lines(self) -> Iterator[str]:
        """The lines with their ends, read as they are needed."""
        with self._decoded() as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARACTERS), "")):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{self.name}:{number + 1}: over the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters in a line"
                    )
                yield line.removeprefix("\ufeff")

    def rows(self) -> list[list[str]]:
        """A list with an entry on each line and perhaps more columns, as typed or as exported."""
        lines = [line.strip() for line in self.lines() if line.strip() and not line.startswith("#")]
        # An entry may hold a comma, so one counts as the delimiter only if every line has it.
        is_table = len(lines) > 1 or self.path.suffix.lower() == ".csv"
        telling = [line for line in lines if "\t" in line] or (lines if is_table else [])
        delimiter = delimiter_of(telling, "\t;,") or "\t"
        rows = (next(cells_of([line], delimiter)) for line in lines)
        entries = [[cell.strip() for cell in row] for row in rows if row[0].strip()]
        if not entries:
            raise InputError(f"{self.name}: is empty")
        return entries

    @contextmanager
    def _decoded(self) -> Iterator[IO[str]]:
        with self.open() as binary:
            try:
                stream = io.TextIOWrapper(binary, self.encoding, newline="")
            except LookupError:
                raise InputError(f"unknown encoding {self.encoding}") from None
            try:
                yield stream
            except UnicodeError:
                raise InputError(
                    f"{self.name}: not {self.encoding.upper()} text. Save it as UTF-8, or name "
                    "its encoding with --encoding (such as gb18030, utf-16 or cp1252)"
                ) from None
            except (zipfile.BadZipFile, zlib.error) as error:
                raise InputError(f"{self.name}: damaged in its archive: {error}") from None


def files_in(path: Path, suffixes: Collection[str], encoding: str = "utf-8") -> list[File]:
    """`path` itself, or the files with these suffixes in that folder, zip or tar archive."""
    require(path)
    found: dict[str, tuple[int, Opener]]
    try:
        if path.is_dir():
            found = {
                entry.relative_to(path).as_posix(): (entry.stat().st_size, File.at(entry).open)
                for entry in path.rglob("*")
                if entry.is_file()
            }
        elif path.suffix.lower() == ".zip":
            archive = zipfile.ZipFile(path)
            found = {
                member.filename: (member.file_size, partial(archive.open, member))
                for member in archive.infolist()
            }
        elif path.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
            found = dict(_unpack(path, suffixes))
        else:
            return [File.at(path, encoding)]
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise InputError(f"{path}: not a readable archive: {error}") from None
    names = sorted((name for name in found if _wanted(name, suffixes)), key=_natural_order)
    if not names:
        raise InputError(f"{path}: holds no {' or '.join(suffixes)} file")
    return [File(str(path / name), *found[name], encoding) for name in names]


def _unpack(path: Path, suffixes: Collection[str]) -> Iterator[tuple[str, tuple[int, Opener]]]:
    # A compressed tar has no index, so it is read once, front to back.
    total = 0
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and _wanted(member.name, suffixes):
                total += member.size
                if total > MAX_WHOLE_FILE_BYTES:
                    raise InputError(f"{path}: over the limit of 1 GiB for a tar file; unpack it")
                if stream := archive.extractfile(member):
                    yield member.name, (member.size, partial(io.BytesIO, stream.read()))


def _wanted(name: str, suffixes: Collection[str]) -> bool:
    path = PurePath(name)
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return path.suffix.lower() in suffixes and not hidden


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
