"""Reading ranges of local files, with few descriptors however many files there are."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import weakref

from ..common.errors import CorruptDatasetError, StokerError, UsageError, is_out_of_files, open_files_error
from ..common.memory import Array
from ..common.threads import Memo
from .mapping import map_file

MOST_OPEN_FILES = 64


def open_file_limit() -> int:
    """How many files this process may have open, which is what `ulimit -n` sets."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else 8192  # The limit of Windows's C library.


def descriptor_table() -> Memo[Descriptor]:
    """The open files of one dataset. It takes at most an eighth of those that the process may have."""
    return Memo(max(1, min(MOST_OPEN_FILES, open_file_limit() // 8)))


def check_free_descriptor(pattern: str) -> None:
    """Call this when `glob` finds nothing, which is also its answer when it cannot open the folder."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if is_out_of_files(error):
            raise open_files_error(f"cannot look for {pattern}") from None


class Descriptor:
    """An open file. It is closed when the last reference to it is dropped, so never while a thread reads it."""

    def __init__(self, path: str) -> None:
        # Opening a named pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(
                f"{path} is not a file. To convert a folder, run `write_dataset FOLDER OUT.stoker`; "
                f"to open shards, name a glob such as {os.path.join(path, '*.stoker')!r}"
            )
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self.number, self._seek_lock = self._file.fileno(), threading.Lock()
        self.allow_read_ahead(False)  # It would read unwanted samples.

    def allow_read_ahead(self, is_allowed: bool) -> None:
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.number, 0, 0, os.POSIX_FADV_NORMAL if is_allowed else os.POSIX_FADV_RANDOM)

    def version(self) -> tuple[int, int]:
        status = os.fstat(self.number)
        return status.st_size, status.st_mtime_ns

    def read_into(self, buffer: memoryview, start: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.number, [buffer], start)
        with self._seek_lock:
            self._file.seek(start)
            return self._file.readinto(buffer) or 0


class LocalFile:
    """A file as it was when it was first opened. `descriptors` is shared among the files of a dataset."""

    def __init__(self, path: str, descriptors: Memo[Descriptor]) -> None:
        self.name, self._path, self._descriptors = path, os.path.abspath(path), descriptors
        self._version = descriptors.get(self._path, lambda: self._open(path)).version()
        self.size = self._version[0]

    def map(self) -> Array:
        descriptor = self._descriptor()
        self._check(descriptor)
        descriptor.allow_read_ahead(True)
        try:
            return map_file(descriptor.number, self.size)
        except OSError as error:
            raise StokerError(f"cannot map {self.name}: {error.strerror}. Pass os_cache=False") from error

    def read(self, start: int, stop: int) -> bytes:
        buffer = bytearray(max(stop - start, 0))
        self.read_into(memoryview(buffer), start)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, start: int) -> None:
        descriptor = self._descriptor()
        while len(buffer):
            try:
                count = descriptor.read_into(buffer, start)
            except OSError as error:
                raise StokerError(f"cannot read {self.name} at byte {start:,}: {error.strerror}") from error
            if not count:
                raise CorruptDatasetError("the file was cut short while it was in use. Restore it", self.name)
            buffer, start = buffer[count:], start + count

    def check_unchanged(self) -> None:
        """Notice a file that was rewritten in place. Checksums cannot, because its new samples are intact too."""
        self._check(self._descriptor())

    def close(self) -> None:
        """Close the descriptors of this file and of those that share its table, each once no thread is reading it."""
        self._descriptors.clear()

    def _descriptor(self) -> Descriptor:
        return self._descriptors.get(self._path, self._reopen)

    def _open(self, path: str) -> Descriptor:
        for _ in range(2):
            try:
                return Descriptor(path)
            except OSError as error:
                if not is_out_of_files(error):
                    raise
            self.close()  # The dataset's other files are opened again when they are needed.
        raise open_files_error(f"cannot open {self.name}")

    def _reopen(self) -> Descriptor:
        try:
            descriptor = self._open(self._path)
        except OSError as error:
            raise StokerError(f"cannot open {self.name} again: {error.strerror}") from error
        self._check(descriptor)
        return descriptor

    def _check(self, descriptor: Descriptor) -> None:
        size, modified = descriptor.version()
        if (size, modified) != self._version:
            change = "was cut short" if size < self.size else "changed"
            raise CorruptDatasetError(f"the file {change} while it was in use. Restore it or open it again", self.name)
