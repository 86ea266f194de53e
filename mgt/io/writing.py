"""The one way in which a file is replaced, and the lock that keeps two runs out of one place."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mgt.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write to. `path` then holds all that was written, or else what it held before."""
    draft = path.with_name(f".mgt-{path.name}.{os.getpid()}")
    try:
        create_for(draft, path)
        yield draft
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """What killed runs left as they were replacing `path`. Call it only under a lock."""
    # A draft's own draft starts with the prefix twice.
    for draft in path.parent.glob(f".mgt-*{glob.escape(path.name)}.[0-9]*"):
        draft.unlink()


def create_for(draft: Path, path: Path) -> None:
    """Make `draft` exist, and be no more open to others than the file that it will replace."""
    draft.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only")
    draft.touch(0o600 if path.exists() else 0o666)
    take_permissions(draft, path)


def put_in_place(draft: Path, path: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    take_permissions(draft, path)
    draft.replace(path)


def take_permissions(path: Path, source: Path) -> None:
    if source.exists():
        status = source.stat()
        mode = stat.S_IMODE(status.st_mode)
        if path.stat().st_gid != status.st_gid:
            try:
                os.chown(path, -1, status.st_gid)
            except PermissionError:  # what one group was allowed must not pass to another
                mode &= ~stat.S_IRWXG
        with suppress(PermissionError):  # some shared and removable drives have no modes
            path.chmod(mode)


def refuse_input(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input; choose another place for the output")


@contextmanager
def locked(lock_file: Path, place: Path) -> Iterator[None]:
    """Keep other runs out of `place`. The lock ends with its process, however that ends."""
    from filelock import FileLock, Timeout

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{place} is being written by another run") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows keeps an open file, and filelock then removes it
            lock_file.unlink()
        lock.release()
