"""Opening one file: constant time, and every offset validated before anything is mapped."""

from __future__ import annotations

import mmap
import os
import stat
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .description import Description
from .errors import CorruptDatasetError, UsageError
from .layout import ALIGNMENT, HEADER, TRAILER, Array, Buffer, Trailer, check_header, record_name, row_checksum
from .sample import StoredSample
from .storage import SEGMENT, Resident, Storage


class Outline(NamedTuple):
    """Where a file's parts are, and what they hold."""

    version: int
    file_size: int
    index_offset: int
    description: Description

    def check_row(self, row: Buffer, position: int, path: str) -> Array:
        """Parse the index row of the sample at `position`, and check that it lies among the samples."""
        parsed = np.frombuffer(row, self.description.row_type)
        if row_checksum(row, position) != parsed["checksum"][0]:
            raise CorruptDatasetError("its index row fails its checksum", path, position)
        offset, size = int(parsed["offset"][0]), int(parsed["size"][0])
        if not HEADER.size <= offset <= self.index_offset - size or (offset | size) % ALIGNMENT:
            raise CorruptDatasetError("its index row points outside the samples", path, position)
        return parsed


def read_outline(read: Callable[[int, int], bytes], file_size: int, path: str) -> Outline:
    """Validate everything but the rows and the samples. `read(start, stop)` gives the file's bytes."""
    version = check_header(read(0, min(HEADER.size, file_size)), path)
    end = file_size - TRAILER.size
    trailer = Trailer.unpack(read(max(end, HEADER.size), file_size), file_size, path)
    text = read(trailer.description_offset, end)
    if zlib.crc32(text) != trailer.description_checksum:
        raise CorruptDatasetError("the description fails its checksum. Copy or write the file again", path)
    description = Description.from_bytes(text, path)
    index_size = trailer.description_offset - trailer.index_offset
    if index_size != description.num_samples * description.row_type.itemsize:
        raise CorruptDatasetError(
            f"an index of {index_size} bytes cannot hold {description.num_samples} samples. Write the file again", path
        )
    return Outline(version, file_size, trailer.index_offset, description)


class DatasetFile(Storage):
    """A local file, mapped whole. The mapping lasts as long as any view of it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        # Opening a named pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(self.name).st_mode):
            raise UsageError(f"{self.name} is not a file. To convert a folder, run `write_dataset FOLDER OUT.stoker`")
        with open(self.name, "rb") as file:

            def read(start: int, stop: int) -> bytes:
                file.seek(start)
                return file.read(stop - start)

            self.outline = read_outline(read, os.fstat(file.fileno()).st_size, self.name)
            self._bytes = memoryview(mmap.mmap(file.fileno(), self.outline.file_size, access=mmap.ACCESS_READ))
        self.description = self.outline.description
        self._verified = np.zeros(len(self) // 8 + 1, np.uint8)

    def acquire(self, indices: Array) -> Resident:
        return Resident(self.segment, np.zeros(len(indices), np.int64), self)

    def sample(self, index: int) -> StoredSample:
        row = self.outline.check_row(self._row_bytes(index), index, self.name)
        start = int(row["offset"][0])
        return StoredSample(self.description, self.name, index, row, self._bytes[start : start + int(row["size"][0])])

    def records(self, field_number: int) -> Array:
        return self._checked_rows[record_name(field_number)]

    @cached_property
    def segment(self) -> Array:
        """The whole file as a table of one segment."""
        base, index_offset = np.frombuffer(self._bytes, np.uint8).ctypes.data, self.outline.index_offset
        rows, data, verified = base + index_offset, base + HEADER.size, self._verified.ctypes.data
        return np.array([(0, 0, len(self), rows, data, HEADER.size, index_offset, verified)], SEGMENT)

    @cached_property
    def _checked_rows(self) -> Array:
        rows = np.frombuffer(self._bytes, self.description.row_type, len(self), self.outline.index_offset)
        found = np.fromiter((row_checksum(self._row_bytes(i), i) for i in range(len(self))), np.uint32, len(self))
        for damaged in np.flatnonzero(found != rows["checksum"]):
            self.sample(int(damaged))
        return rows

    def _row_bytes(self, index: int) -> memoryview:
        size = self.description.row_type.itemsize
        start = self.outline.index_offset + index * size
        return self._bytes[start : start + size]
