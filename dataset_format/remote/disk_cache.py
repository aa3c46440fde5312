"""A bounded folder of fetched blocks, which the processes of a node share and any of them may die in.

An entry is written under a temporary name and renamed, and is never changed after that. Readers check what they
map, so nothing is synced. Locks die with their process, and the count of bytes can only be left too high, which
the next listing corrects.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from ..common.memory import Array
from ..files.mapping import map_file

_LARGEST_DEFAULT = 100 * 10**9
# Nothing else in the folder is ever removed.
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(block|lock|[0-9a-f]{8}\.part)")
# A process that is stopped, not dead, keeps its locks. Going on without one costs at most a second fetch.
_LONGEST_WAIT_SECONDS = 30


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str] | None, size: int | None) -> None:
        user = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
        self.folder = Path(user, "stoker", "blocks") if folder is None else Path(folder).expanduser().absolute()
        self.size = size or self._default_size()
        self.is_failing = False

    def get(self, key: str) -> Array | None:
        path = self._path(key, "block")
        try:
            with open(path, "rb") as file:
                data = map_file(file.fileno(), os.fstat(file.fileno()).st_size)
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction goes by this time.
        return data

    def put(self, key: str, size: int, write: Callable[[IO[bytes]], object]) -> Array | None:
        """Have an entry written, and map it. None means that it could not be kept, which is no reason to stop a run."""
        if size > self.size or self.is_failing:
            return None
        partial, entry = self._path(key, f"{secrets.token_hex(4)}.part"), None
        discard = weakref.finalize(self, _remove, partial)  # Also at exit, which does not wait for this thread.
        try:
            with self._reserve(partial, size) as file:
                with contextlib.suppress(AttributeError, OSError):
                    os.posix_fallocate(file.fileno(), 0, size)  # Cheaper than finding room for each page.
                write(file)
                file.flush()
                if sys.platform != "win32":  # Mapped now, it survives an eviction. Windows could not rename it.
                    entry = map_file(file.fileno(), size)
            os.replace(partial, self._path(key, "block"))
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and not self.is_failing:  # Not found: evicted.
                self.is_failing = True
                cause = f"cannot keep blocks in {self.folder}: {error.strerror}"
                warnings.warn(f"{cause}. They will be fetched again; set cache_dir or cache_size", stacklevel=1)
        finally:
            discard()
        if entry is None and (found := self.get(key)) is not None and len(found) == size:
            return found
        return entry

    def remove(self, key: str) -> None:
        _remove(self._path(key, "block"))

    @contextlib.contextmanager
    def fetching(self, key: str) -> Iterator[None]:
        """Wait for any other process that is fetching this entry, and make others wait."""
        path = self._path(key, "lock")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(self._locked(path))
            try:
                yield
            finally:
                _remove(path)

    def _reserve(self, partial: Path, size: int) -> IO[bytes]:
        """Make room, and create the file at its full size so that others count it."""
        with self._locked(self.folder / "stoker-usage") as usage:
            count = usage.read(8)
            used = int.from_bytes(count, "little") if len(count) == 8 else self.size
            if used + size > self.size:
                used = self._evict(min(self.size - size, self.size * 9 // 10))  # So that listings are rare.
            usage.seek(0)
            usage.write((used + size).to_bytes(8, "little"))
            partial.touch()
            os.truncate(partial, size)
        return open(partial, "r+b")

    def _evict(self, target: int) -> int:
        entries: dict[str, tuple[int, int]] = {}
        for name in filter(_OWN_NAME.fullmatch, os.listdir(self.folder)):
            for candidate in (name, name[:32] + ".block"):  # Its writer may have renamed it since.
                with contextlib.suppress(OSError):
                    status = os.stat(self.folder / candidate)
                    entries[candidate] = status.st_mtime_ns, status.st_size
                    break
        used = sum(size for _, size in entries.values())
        for name in sorted(entries, key=entries.__getitem__):
            if used <= target:
                break
            with contextlib.suppress(OSError):
                os.remove(self.folder / name)
                used -= entries[name][1]
        return used

    @contextlib.contextmanager
    def _locked(self, path: Path) -> Iterator[IO[bytes]]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b", 0) as file:
            deadline, pause = time.monotonic() + _LONGEST_WAIT_SECONDS, 0.0005
            while not _set_lock(file, True) and time.monotonic() < deadline:
                time.sleep(pause := min(2 * pause, 0.02))
            try:
                yield file
            finally:
                _set_lock(file, False)  # Closing would not do, if a forked child shares the descriptor.

    def _path(self, key: str, suffix: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.{suffix}"

    def _default_size(self) -> int:
        """Half of the room that the disk has for the cache, counting what the cache has already."""
        used = 0
        with contextlib.suppress(OSError):
            used = int.from_bytes((self.folder / "stoker-usage").read_bytes()[:8], "little")
        existing = next(folder for folder in (self.folder, *self.folder.parents) if os.path.exists(folder))
        return max(min((shutil.disk_usage(existing).free + used) // 2, _LARGEST_DEFAULT), 64 << 20)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _set_lock(file: IO[bytes], is_wanted: bool) -> bool:
    """False means that another holds the lock. A file system without locks is used without."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if is_wanted else msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_wanted else fcntl.LOCK_UN)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True
