"""One input file: its name, its bytes and its text."""

import io
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from mgt.errors import InputError

MAX_WHOLE_FILE_BYTES = 1 << 28
MAX_LINE_CHARACTERS = 1 << 25
PIECE_CHARACTERS = 1 << 20
STANDARD_INPUT = Path("-")

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def require(path: Path) -> None:
    if path != STANDARD_INPUT and not path.exists():
        raise InputError(f"{path}: no such file or folder")


def decoded_name(stored: bytes) -> str:
    """A file name has no declared encoding. Chinese Windows writes GBK, and the rest UTF-8."""
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored.decode("gb18030", "backslashreplace")


@dataclass(frozen=True)
class File:
    """A file on disk, in an archive or on standard input. `name` is how messages call it."""

    name: str
    size: int
    open: Opener
    encoding: str = "utf-8"
    source: Path = STANDARD_INPUT  # what holds it on disk: itself, or its archive

    @classmethod
    def at(cls, path: Path, encoding: str = "utf-8") -> "File":
        if path == STANDARD_INPUT:
            return cls("stdin", 0, lambda: nullcontext(sys.stdin.buffer), encoding)
        require(path)
        name = PurePath(*(decoded_name(os.fsencode(part)) for part in path.parts))
        return cls(str(name), path.stat().st_size, lambda: path.open("rb"), encoding, path)

    @property
    def path(self) -> PurePath:
        return PurePath(self.name)

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    def content(self) -> bytes:
        self._check_whole()
        with self.binary() as stream:
            return stream.read()

    def exact_text(self) -> str:
        """Every character, the BOM and line ends included, so that offsets hold."""
        self._check_whole()
        with self._decoded() as stream:
            return stream.read()

    def text(self) -> str:
        return self.exact_text().removeprefix("\ufeff")

    def pieces(self) -> Iterator[str]:
        """The text, cut anywhere and read as it is needed."""
        with self._decoded() as stream:
            yield from iter(partial(stream.read, PIECE_CHARACTERS), "")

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

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        try:
            with self.open() as stream:
                yield stream
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{self.name}: damaged in its archive: {error}") from None
        except OSError as error:
            raise InputError(f"{self.name}: cannot be read: {error.strerror or error}") from None

    def _check_whole(self) -> None:
        if self.size > MAX_WHOLE_FILE_BYTES:
            raise InputError(f"{self.name}: over the limit of 256 MiB for this format; split it")

    @contextmanager
    def _decoded(self) -> Iterator[IO[str]]:
        with self.binary() as binary:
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
            finally:
                if not stream.closed:
                    stream.detach()  # or it would close standard input
