"""Byte strings parked on disk, to be read in another order.

Temporary files for compressed sources that workers must read in any order.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from array import array
from pathlib import Path
from typing import IO

from ...dataset_format.common.errors import StokerError


class Spool:
    """The file has no name, so even a killed process leaves nothing behind. It is made on first use."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._bounds = array("q", [0])

    def append(self, data: bytes) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - `close` does it.
            self._file.seek(self._bounds[-1])
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise StokerError(
                f"cannot keep the samples in a temporary file in {folder}: {error.strerror}. "
                "Putting them in another order needs room for one more copy"
            ) from error
        self._bounds.append(self._bounds[-1] + len(data))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        assert self._file is not None
        self._file.seek(self._bounds[index])
        return self._file.read(self._bounds[index + 1] - self._bounds[index])

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # A full disk has been reported already.
                self._file.close()


class UnpackedFiles:
    """They have names, so that any worker can open them, and last as long as this object does in this process."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def create(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="stoker-"))
            weakref.finalize(self, _remove, self._folder, os.getpid())
        descriptor, name = tempfile.mkstemp(dir=self._folder)
        os.close(descriptor)
        return Path(name)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker that ends must leave it to the others.
        shutil.rmtree(folder, ignore_errors=True)
