"""Local files, mapped whole. The system decides which of their pages stay in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .description import Description
from .layout import HEADER, Array, Buffer
from .local_file import LocalFile
from .mapping import untouched_zeros
from .shard import Shard
from .storage import SEGMENT, Resident, Storage


class MappedStorage(Storage):
    """Each file is one segment. A mapping lasts as long as any view of it."""

    def __init__(self, name: str, description: Description, shards: list[Shard], files: Sequence[LocalFile]) -> None:
        super().__init__(name, description, shards)
        self._bytes = [file.map() for file in files]
        # Each file's bits start at a whole byte.
        self._verified = untouched_zeros(len(self) // 8 + len(shards))
        self._segments = np.array([self._segment(number) for number in range(len(shards))], SEGMENT)

    def acquire(self, indices: Array) -> Resident:
        return Resident(self._segments, self.shard_numbers(indices), self)

    def read(self, shard_number: int, start: int, stop: int) -> Buffer:
        return self._bytes[shard_number].data[start:stop]

    def _segment(self, number: int) -> tuple[int, ...]:
        shard, base = self.shards[number], self._bytes[number].ctypes.data
        verified = self._verified.ctypes.data + shard.first_index // 8 + number
        rows, data = base + shard.index_offset, base + HEADER.size
        return shard.first_index, 0, shard.num_samples, rows, data, HEADER.size, shard.index_offset, verified
