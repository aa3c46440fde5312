"""One file of a dataset: reading its outline when it is opened, and checking its index rows when they are used.

Opening takes the same time for any number of samples, and validates each offset before it is followed.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .common import limits
from .common.errors import CorruptDatasetError
from .common.memory import Array
from .description import Description
from .layout import ALIGNMENT, HEADER, TRAILER, Buffer, Trailer, check_header, row_checksum
from .row_checks import are_intact
from .shard_sets import Membership, take_membership

#: The entry of a file's metadata that names the dataset from which it was computed.
PARTNER_KEY = "stoker.partner"

# Rows are checked together in stretches of this size, which stay in the CPU's cache.
_CHECKED_BYTES = 512 << 10
_FEWEST_CHECKED_TOGETHER = 64


class Shard(NamedTuple):
    """A file of a dataset. A *position* counts samples in the file, and an *index* in the dataset."""

    name: str
    version: int
    file_size: int
    index_offset: int
    first_index: int
    num_samples: int
    digest: str
    #: What its metadata holds under `PARTNER_KEY`, unchecked, or None.
    partner: Any

    def row_range(self, index: int, count: int, row_size: int) -> tuple[int, int]:
        start = self.index_offset + (index - self.first_index) * row_size
        return start, start + count * row_size

    def check_row(self, row: Buffer, index: int, row_type: np.dtype[Any]) -> Array:
        """Parse a sample's index row, and check that it points between the file's header and its index."""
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
        intact, step = np.ones(len(view) // size, bool), max(_CHECKED_BYTES // size, 1)
        for start in range(0, len(intact), step):
            own = view[start * size : (start + step) * size]
            count = len(own) // size
            if count < _FEWEST_CHECKED_TOGETHER or not are_intact(own, first + start, size):
                found = (row_checksum(own[i * size : (i + 1) * size], first + start + i) for i in range(count))
                intact[start : start + step] = np.fromiter(found, np.uint32) == np.frombuffer(own, row_type)["checksum"]
        return intact

    def check_rows(self, rows: Buffer, first_index: int, row_type: np.dtype[Any]) -> None:
        for damaged in np.flatnonzero(~self.intact_rows(rows, first_index, row_type))[:1].tolist():
            raise CorruptDatasetError("its index row fails its checksum", self.name, first_index + damaged)


class Outline(NamedTuple):
    """What a file's header, trailer and description say. `membership` is its place in a set of shards, if any."""

    version: int
    file_size: int
    index_offset: int
    description: Description
    membership: Membership | None

    def shard(self, name: str, first_index: int) -> Shard:
        own = self.description
        place = self.version, self.file_size, self.index_offset, first_index
        return Shard(name, *place, own.num_samples, own.digest, own.metadata.get(PARTNER_KEY))


def read_outline(read: Callable[[int, int], bytes], file_size: int, path: str) -> Outline:
    """Validate everything but the rows and the samples. `read(start, stop)` gives the file's bytes."""
    version, features = check_header(read(0, min(HEADER.size, file_size)), path)
    end = file_size - TRAILER.size
    trailer = Trailer.unpack(read(max(end, HEADER.size), file_size), file_size, path)
    limits.SCHEMA_BYTES.check(end - trailer.description_offset, f"{path}: the schema has")
    text = read(trailer.description_offset, end)
    if zlib.crc32(text) != trailer.description_checksum:
        raise CorruptDatasetError("the description fails its checksum. Copy or write the file again", path)
    description = Description.from_bytes(text, path, features)
    index_size = trailer.description_offset - trailer.index_offset
    if index_size != description.num_samples * description.row_type.itemsize:
        raise CorruptDatasetError(
            f"an index of {index_size} bytes cannot hold {description.num_samples} samples. Write the file again", path
        )
    return Outline(version, file_size, trailer.index_offset, description, take_membership(description.metadata, path))
