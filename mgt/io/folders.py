"""The files behind a path: itself, a folder's, or an archive's."""

import gzip
import logging
import os
import re
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from tempfile import SpooledTemporaryFile
from typing import IO, cast

from mgt.errors import InputError
from mgt.io.files import File, Opener, decoded_name, require

log = logging.getLogger(__name__)

MAX_TAR_BYTES = 1 << 30
TAR_BYTES_IN_MEMORY = 1 << 27
NAMES_IN_WARNING = 20
# What Finder, Explorer, Office and this program leave in a folder.
LITTER = re.compile(r"(^|/)(\._|~\$|__MACOSX/|\.DS_Store$|Thumbs\.db$|desktop\.ini$|\.mgt-)")
ENCRYPTED, NAME_IS_UTF8 = 0x1, 0x800  # flags of a zip member

Found = Iterator[tuple[str, File]]  # each with its name inside the folder or archive


def files_in(
    path: Path, suffixes: Collection[str], encoding: str = "utf-8", beside: Collection[str] = ()
) -> list[File]:
    """`path` itself, or the files with these suffixes in that folder, zip or tar archive.

    A warning names the other files, unless their suffix is expected `beside` these.
    """
    require(path)
    whole = File.at(path, encoding)
    try:
        if path.is_dir():
            found = list(_in_folder(whole))
        elif whole.suffix == ".zip":
            found = list(_in_zip(whole))
        elif path.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
            found = list(_in_tar(whole))
        else:
            return [whole]
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{whole.name}: not a readable archive: {error}") from None
    wanted, unread = [], []
    for name, file in sorted(found, key=lambda pair: _natural_order(pair[0])):
        if LITTER.search(name) or file.suffix in beside:
            continue
        if file.suffix in suffixes and not _is_set_aside(name):
            wanted.append(file)
        else:
            unread.append(name)
    if unread:
        log.warning("%s: not read: %s", whole.name, listed(unread))
    if not wanted:
        raise InputError(f"{whole.name}: holds no {' or '.join(suffixes)} file")
    return wanted


def listed(names: Sequence[str]) -> str:
    more = len(names) - NAMES_IN_WARNING
    return ", ".join(names[:NAMES_IN_WARNING]) + (f" and {more:,} more" if more > 0 else "")


def _is_set_aside(name: str) -> bool:
    return any(part.startswith(".") or part.endswith(".partial") for part in PurePath(name).parts)


def _in_folder(folder: File) -> Found:
    def stop(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}")

    for parent, folders, names in os.walk(folder.source, onerror=stop):
        unentered = [n for n in folders if _is_set_aside(n) or Path(parent, n).is_symlink()]
        folders[:] = [name for name in folders if name not in unentered]
        for name in (*names, *unentered):
            file = File.at(Path(parent, name), folder.encoding)
            yield file.path.relative_to(folder.path).as_posix(), file


def _in_zip(whole: File) -> Found:
    def open_member(member: zipfile.ZipInfo, name: str) -> IO[bytes]:
        if member.flag_bits & ENCRYPTED:
            raise InputError(f"{whole.name}: {name} is encrypted; unpack the archive first")
        try:
            return archive.open(member)
        except NotImplementedError:
            raise InputError(
                f"{whole.name}: {name} is compressed by a method that cannot be read here, such "
                "as Deflate64; unpack the archive first"
            ) from None

    try:
        archive = zipfile.ZipFile(whole.source)
    except (NotImplementedError, UnicodeError) as error:
        raise zipfile.BadZipFile(error) from None
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & NAME_IS_UTF8:
            name = decoded_name(name.encode("cp437", "replace"))
        if not member.is_dir():
            yield name, _member(whole, name, member.file_size, partial(open_member, member, name))


def _in_tar(whole: File) -> Found:
    # A compressed tar has no index, so it is unpacked once. The file lives as long as the archive.
    plain = SpooledTemporaryFile(TAR_BYTES_IN_MEMORY)  # noqa: SIM115
    with whole.source.open("rb") as stored:
        stream = gzip.open(stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored  # noqa: SIM115
        while block := stream.read(1 << 22):
            if plain.tell() + len(block) > MAX_TAR_BYTES:
                plain.close()
                raise InputError(f"{whole.name}: over the limit of 1 GiB for a tar file; unpack it")
            plain.write(block)
    plain.seek(0)
    archive = tarfile.TarFile(fileobj=plain, encoding="utf-8")
    weakref.finalize(archive, plain.close)
    members = archive.getmembers()
    plain.seek(archive.offset)
    # tarfile takes a cut or damaged header for the end of the archive.
    if plain.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut short or damaged")

    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        try:
            return cast(IO[bytes], archive.extractfile(member))
        except KeyError:
            raise OSError("it is a link to a file outside the archive") from None

    for member in members:
        if member.isfile() or member.islnk() or member.issym():
            name = decoded_name(member.name.encode(errors="surrogateescape"))
            yield name, _member(whole, name, member.size, partial(open_member, member))


def _member(archive: File, name: str, size: int, opener: Opener) -> File:
    return replace(archive, name=str(archive.path / name.lstrip("/")), size=size, open=opener)


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
