"""One file's place in a dataset, and the checks of its index rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .errors import CorruptDatasetError
from .layout import ALIGNMENT, HEADER, Array, Buffer, row_checksum


class Shard(NamedTuple):
    """A file of a dataset. A *position* counts samples in the file, and an *index* in the dataset."""

    name: str
    version: int
    file_size: int
    index_offset: int
    first_index: int
    num_samples: int

    def row_range(self, index: int, count: int, row_size: int) -> tuple[int, int]:
        start = self.index_offset + (index - self.first_index) * row_size
        return start, start + count * row_size

    def check_row(self, row: Buffer, index: int, row_type: np.dtype[Any]) -> Array:
        """Parse a sample's index row, and check that it lies among the samples."""
        parsed = np.frombuffer(row, row_type)
        if row_checksum(row, index - self.first_index) != parsed["checksum"][0]:
            raise CorruptDatasetError("its index row fails its checksum", self.name, index)
        offset, size = int(parsed["offset"][0]), int(parsed["size"][0])
        if not HEADER.size <= offset <= self.index_offset - size or (offset | size) % ALIGNMENT:
            raise CorruptDatasetError("its index row points outside the samples", self.name, index)
        return parsed

    def intact_rows(self, rows: Buffer, first_index: int, row_type: np.dtype[Any]) -> Array:
        """For each of some consecutive rows, whether it passes its checksum."""
        view, size, first = memoryview(rows), row_type.itemsize, first_index - self.first_index
        found = (row_checksum(view[i * size : (i + 1) * size], first + i) for i in range(len(view) // size))
        intact: Array = np.fromiter(found, np.uint32) == np.frombuffer(view, row_type)["checksum"]
        return intact

    def check_index(self, rows: Buffer, row_type: np.dtype[Any]) -> None:
        for damaged in np.flatnonzero(~self.intact_rows(rows, self.first_index, row_type))[:1].tolist():
            raise CorruptDatasetError("its index row fails its checksum", self.name, self.first_index + damaged)
