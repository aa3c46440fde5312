"""Byte strings parked on disk, to be read in another order."""

from __future__ import annotations

import contextlib
import tempfile
from array import array
from typing import IO

from ...dataset_format.errors import StokerError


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
