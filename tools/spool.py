"""Temporary storage on disk, for sources that must be read in another order than the one they are stored in."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from array import array
from pathlib import Path
from typing import IO

from ..dataset_format.common.errors import StokerError


class Spool:
    """A list of byte strings in one temporary file, which is created on the first `append`.

    The file has no name, so even a killed process leaves nothing behind.
    """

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
    """Temporary files with names, so that any worker can open them. They are deleted with this object.

    `tempfile.TemporaryDirectory` is not used, because it would also delete them when a forked worker drops its copy.
    """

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
    if os.getpid() == owner:  # A forked worker must not delete files that other processes still read.
        shutil.rmtree(folder, ignore_errors=True)
