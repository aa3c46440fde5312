"""Writing a file so that it appears whole or not at all, even after a crash or a power cut."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import io
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..common.errors import UsageError

_SUFFIX = ".partial"
# A background sync starts once this many bytes have been written since the last, and the last has finished.
_SYNC_BYTES = 16 << 20


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Write beside `path`, then sync and rename. On any failure `path` stays as it was."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {target.parent} does not exist. Create it first")
    if target.exists() and not target.is_file():
        raise UsageError(f"cannot write {path}: it exists and is not a file. Name a file, such as train.stoker")
    # The temporary name holds a hash of the target's name, which may itself be as long as a name can be.
    prefix = f".stoker-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-"
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(prefix + secrets.token_hex(4) + _SUFFIX)
    file = SyncingFile(partial)  # Not in a `with`: closing can fail on a full disk, and must not hide the first error.
    try:
        _is_locked_elsewhere(file)
        yield file
        file.sync()
        if sys.platform == "win32":
            file.close()
        os.replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            file.close()
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what killed writers of the same target left. A live writer holds a lock on its file."""
    for partial in folder.glob(f"{glob.escape(prefix)}*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            with open(partial, "r+b") as file:
                in_use = _is_locked_elsewhere(file)
            if not in_use:
                partial.unlink()


def _is_locked_elsewhere(file: IO[bytes]) -> bool:
    """Whether another writer holds the file's lock. If not, take it. Windows needs none: it keeps open files."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class SyncingFile(io.BufferedWriter):
    """A new file that a background thread syncs to the disk while it is still being written.

    A single sync at the end took a third of a fast conversion. Only starting the kernel's write-back does not help,
    because the bytes then wait in a virtual disk's own cache.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._unsynced = 0
        self._thread: threading.Thread | None = None
        self._error: OSError | None = None
        super().__init__(io.FileIO(os.fspath(path), "xb"))

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._unsynced += count
        if self._unsynced >= _SYNC_BYTES and not (self._thread and self._thread.is_alive()):
            self._raise_sync_error()
            thread = threading.Thread(target=self._sync_early, args=(self.fileno(),), name="stoker-sync")
            self._unsynced = 0
            with contextlib.suppress(RuntimeError):  # If no thread can start, the final sync does all the work.
                thread.start()
                self._thread = thread
        return count

    def sync(self) -> None:
        """Return once all that was written is on the disk."""
        self.flush()
        self._wait()
        self._raise_sync_error()
        os.fsync(self.fileno())

    def close(self) -> None:
        try:
            self._wait()
        finally:
            super().close()

    def _sync_early(self, descriptor: int) -> None:
        try:
            os.fsync(descriptor)
        except OSError as error:  # Linux reports a failure only once, so the final sync would not report it again.
            self._error = error

    def _wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _raise_sync_error(self) -> None:
        if self._error is not None:
            raise self._error
