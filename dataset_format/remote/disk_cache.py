"""A folder of fetched blocks with a size limit. A machine's processes share it, and any of them may be killed.

An entry is written under a temporary name and renamed, and never changes after that. Readers verify the checksums
of what they map, so entries need no `fsync`. The system releases the locks of a killed process. The file
`stoker-usage` counts the bytes in use; a kill can only leave that count too high, and the next eviction corrects it.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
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

_log = logging.getLogger(__name__)

_LARGEST_DEFAULT = 100 * 10**9
# Only files with such names are ever removed, in case the folder also holds the user's files.
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(block|lock|[0-9a-f]{8}\.part)")
# A suspended process keeps its locks, so waiting for one is limited. At worst, a block is then fetched twice.
_LONGEST_WAIT_SECONDS = 30


class DiskCache:
    """Entries of bytes by key. `is_failing` becomes true, and nothing more is stored, once a write has failed."""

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
            os.utime(path)  # Entries with the oldest modification time are evicted first.
        return data

    def put(self, key: str, size: int, write: Callable[[IO[bytes]], object]) -> Array | None:
        """Store the `size` bytes that `write(file)` writes, and map them. Returns None if they could not be kept."""
        if size > self.size or self.is_failing:
            return None
        partial, entry = self._path(key, f"{secrets.token_hex(4)}.part"), None
        # This also runs at exit, when the thread may be cut off, but not at the exit of a forked child.
        discard = weakref.finalize(self, _remove_own, partial, os.getpid())
        try:
            with self._reserve(partial, size) as file:
                with contextlib.suppress(AttributeError, OSError):
                    os.posix_fallocate(file.fileno(), 0, size)  # Faster than allocating disk space page by page.
                write(file)
                file.flush()
                # Once mapped, the entry stays readable even if it is evicted. Windows cannot rename a mapped file.
                if sys.platform != "win32":
                    entry = map_file(file.fileno(), size)
            os.replace(partial, self._path(key, "block"))
        except OSError as error:
            # A missing file only means that another process evicted the entry before it was renamed.
            if not isinstance(error, FileNotFoundError) and not self.is_failing:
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
        """Make room for an entry, and create its file at full size so that other processes count it."""
        with self._locked(self.folder / "stoker-usage") as usage:
            count = usage.read(8)
            used = int.from_bytes(count, "little") if len(count) == 8 else self.size
            if used + size > self.size:
                # Each eviction lists the folder, so it frees at least a tenth of the cache.
                used = self._evict(min(self.size - size, self.size * 9 // 10))
            usage.seek(0)
            usage.write((used + size).to_bytes(8, "little"))
            partial.touch()
            os.truncate(partial, size)
        return open(partial, "r+b")

    def _evict(self, target: int) -> int:
        """Remove the oldest entries until at most `target` bytes are in use. Returns the bytes in use."""
        entries: dict[str, tuple[int, int]] = {}
        for name in filter(_OWN_NAME.fullmatch, os.listdir(self.folder)):
            for candidate in (name, name[:32] + ".block"):  # A temporary file may have been renamed since the listing.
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
        _log.debug("Evicted blocks from %s, which now holds %d bytes", self.folder, used)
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
                _set_lock(file, False)  # Closing the file would keep the lock if a forked child has it open too.

    def _path(self, key: str, suffix: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.{suffix}"

    def _default_size(self) -> int:
        """Half of the disk's free space, where the space that the cache already takes counts as free."""
        used = 0
        with contextlib.suppress(OSError):
            used = int.from_bytes((self.folder / "stoker-usage").read_bytes()[:8], "little")
        existing = next(folder for folder in (self.folder, *self.folder.parents) if os.path.exists(folder))
        return max(min((shutil.disk_usage(existing).free + used) // 2, _LARGEST_DEFAULT), 64 << 20)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _remove_own(path: Path, process: int) -> None:
    if os.getpid() == process:
        _remove(path)


def _set_lock(file: IO[bytes], is_wanted: bool) -> bool:
    """Lock or unlock a file. Returns False only if someone else holds the lock, not if locks are unsupported."""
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
