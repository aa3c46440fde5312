"""A file that goes to the disk while it is still being written, so that its last sync has little left to do."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from typing import Any

#: The least that is worth a sync. A slow disk gets more at a time, since only one is under way at once.
_SYNC_BYTES = 16 << 20


class SyncingFile(io.BufferedWriter):
    """A new file. Merely starting the kernel's write-back would leave the bytes in a virtual disk's own cache."""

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
            with contextlib.suppress(RuntimeError):  # Where no thread can start, the last sync does it all.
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
        except OSError as error:  # Linux reports a failure once, so the last sync would pass.
            self._error = error

    def _wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _raise_sync_error(self) -> None:
        if self._error is not None:
            raise self._error
