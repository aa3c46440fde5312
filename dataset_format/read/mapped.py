"""The storage for local files that are mapped into memory, which is the default."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ..common.memory import Array, reserve
from ..description import Description
from ..files.local_file import LocalFile
from ..layout import HEADER, KEY_FIELD, Buffer, record_name
from ..shard import Shard
from .keys import find_keys
from .selection import stores_values
from .storage import SEGMENT, Resident, Storage, attach_flags


class MappedStorage(Storage):
    """Local files, each mapped whole as one segment. The system decides which of their pages stay in memory."""

    def __init__(self, name: str, description: Description, shards: list[Shard], files: Sequence[LocalFile]) -> None:
        super().__init__(name, description, shards)
        self._bytes = [file.map() for file in files]
        files[0].close()  # A mapping needs no descriptor.
        self._segments = np.array([self._segment(number) for number in range(len(shards))], SEGMENT)
        self._flags = attach_flags(self._segments, reserve)
        self._is_index_checked = False

    def select(self, fields: Collection[int]) -> None:
        """Check no values if only index rows are used, as for labels. Checking would read pages from disk in vain."""
        if not any(number == KEY_FIELD or stores_values(self.description.fields[number]) for number in fields):
            self._segments["verified"] = 0

    def acquire(self, indices: Array) -> Resident:
        return Resident(self._segments, self.shard_numbers(indices), (self._mappings(), self._flags))

    def read(self, shard_number: int, start: int, stop: int) -> Buffer:
        return self._mappings()[shard_number].data[start:stop]

    def close(self) -> None:
        super().close()
        self._bytes = []

    def read_records(self, field_number: int) -> Array:
        """The records of a single file are a view of its index, and take no memory."""
        if len(self.shards) > 1:
            return super().read_records(field_number)
        rows, row_type = self.read_rows(0, 0, len(self)), self.description.row_type
        if not self._is_index_checked:
            self.shards[0].check_rows(rows, 0, row_type)
            self._is_index_checked = True
        return np.frombuffer(rows, row_type)[record_name(field_number)]

    def _find_keys(self, indices: Array) -> Sequence[str | None]:
        keys, numbers = np.full(len(indices), None, object), self.shard_numbers(indices)
        for number in np.unique(numbers).tolist():
            shard, own = self.shards[number], np.flatnonzero(numbers == number)
            positions = indices[own] - shard.first_index
            index = np.frombuffer(self.read_rows(number, shard.first_index, shard.num_samples), np.uint8)
            rows = index.reshape(shard.num_samples, -1)[positions]
            keys[own] = find_keys(self._mappings()[number][: shard.index_offset], rows, positions)
        return list(keys)

    def _mappings(self) -> list[Array]:
        mappings = self._bytes  # Taken before the check, since another thread may close the storage at any moment.
        self.check_open()
        return mappings

    def _segment(self, number: int) -> tuple[int, ...]:
        shard, base = self.shards[number], self._bytes[number].ctypes.data
        rows, data = base + shard.index_offset, base + HEADER.size
        return shard.first_index, 0, shard.num_samples, rows, data, HEADER.size, shard.index_offset, 0, 0
