"""Opening one file: constant time, and every offset validated before anything else is read."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import NamedTuple

from . import limits
from .description import Description
from .errors import CorruptDatasetError
from .layout import HEADER, TRAILER, Trailer, check_header
from .shard import Shard
from .shard_sets import Membership, take_membership


class Outline(NamedTuple):
    """Where a file's parts are, and what they hold."""

    version: int
    file_size: int
    index_offset: int
    description: Description
    membership: Membership | None

    def shard(self, name: str, first_index: int) -> Shard:
        return Shard(name, self.version, self.file_size, self.index_offset, first_index, self.description.num_samples)


def read_outline(read: Callable[[int, int], bytes], file_size: int, path: str) -> Outline:
    """Validate everything but the rows and the samples. `read(start, stop)` gives the file's bytes."""
    version = check_header(read(0, min(HEADER.size, file_size)), path)
    end = file_size - TRAILER.size
    trailer = Trailer.unpack(read(max(end, HEADER.size), file_size), file_size, path)
    limits.SCHEMA_BYTES.check(end - trailer.description_offset, f"{path}: the schema has")
    text = read(trailer.description_offset, end)
    if zlib.crc32(text) != trailer.description_checksum:
        raise CorruptDatasetError("the description fails its checksum. Copy or write the file again", path)
    description = Description.from_bytes(text, path)
    index_size = trailer.description_offset - trailer.index_offset
    if index_size != description.num_samples * description.row_type.itemsize:
        raise CorruptDatasetError(
            f"an index of {index_size} bytes cannot hold {description.num_samples} samples. Write the file again", path
        )
    return Outline(version, file_size, trailer.index_offset, description, take_membership(description.metadata, path))
