"""A tensor that stays in its file, so that it may be larger than memory."""

from __future__ import annotations

import math
import mmap
from collections import deque
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...dataset_format.layout import Array
from ...pipeline.interop import array_dtype
from .unpacked import UnpackedFiles

#: Each mapping holds a file descriptor, and a source may have thousands of files.
_MOST_MAPPED = 128


class MappedFile:
    """A file that each process maps when it first reads it."""

    def __init__(self, path: Path, mapped: deque[MappedFile]) -> None:
        """`mapped` is shared by a source's files, and lists those that are mapped now."""
        self.path, self._mapped = path.absolute(), mapped
        self._mapping: mmap.mmap | None = None

    def bytes(self) -> mmap.mmap:
        if self._mapping is None:
            if len(self._mapped) >= _MOST_MAPPED:
                self._mapped.popleft()._mapping = None
            with open(self.path, "rb") as file:
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapped.append(self)
        return self._mapping

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapping": None}


class MappedTensor:
    """`origin` is the file that the user named. `dtype` is NumPy's, or the name of a type that NumPy lacks."""

    def __init__(
        self,
        origin: Path,
        name: str,
        dtype: Any,
        shape: tuple[int, ...],
        file: MappedFile,
        offset: int,
        order: Literal["C", "F"] = "C",
    ) -> None:
        self.origin, self.name, self.dtype, self.shape = origin, name, dtype, shape
        self.file, self.offset, self.order = file, offset, order
        self.held = array_dtype(dtype)
        self.nbytes = math.prod(shape) * self.held.itemsize

    def row(self, index: int) -> Array:
        """One sample: a view of the file if it is aligned there, and otherwise a copy."""
        data = np.frombuffer(self.file.bytes(), np.uint8, self.nbytes, self.offset)
        row = np.ndarray(self.shape, self.held, data, order=self.order)[index, ...]
        return row if row.flags.aligned else row.copy()

    def __str__(self) -> str:
        return f"{self.name!r} in {self.origin}"


class Files:
    """The files of one source."""

    def __init__(self) -> None:
        self._mapped: deque[MappedFile] = deque()
        self.unpacked = UnpackedFiles()

    def open(self, path: Path) -> MappedFile:
        return MappedFile(path, self._mapped)
