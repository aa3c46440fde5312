"""The storage for local files that are mapped into memory, which is the default."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ..common.memory import Array, array_address, reserve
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
        self._checks_values, self._is_index_checked = True, False
        self._table: tuple[Array, Array] | None = None

    def select(self, fields: Collection[int]) -> None:
        """Check no values if only index rows are used, as for labels. Checking would read pages from disk in vain."""
        self._checks_values = any(n == KEY_FIELD or stores_values(self.description.fields[n]) for n in fields)

    def acquire(self, indices: Array) -> Resident:
        # Two threads may each make a table. That is harmless, since a batch keeps the one that it uses alive.
        mappings = self.mappings()
        self._table = segments, flags = self._table or segment_table([self])
        return Resident(segments, self.shard_numbers(indices), (mappings, flags))

    def mappings(self) -> list[Array]:
        """The bytes of each file. They stay mapped as long as the list is kept."""
        mappings = self._bytes  # Taken before the check, since another thread may close the storage at any moment.
        self.check_open()
        return mappings

    def read(self, shard_number: int, start: int, stop: int) -> Buffer:
        return self.mappings()[shard_number].data[start:stop]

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
            keys[own] = find_keys(self.mappings()[number][: shard.index_offset], rows, positions)
        return list(keys)


def segment_table(storages: Sequence[MappedStorage]) -> tuple[Array, Array]:
    """A segment for each file of these storages, and the memory of their flags. The caller must keep the mappings.

    A mixture makes one table for all of its sources. Flags for each would double the number of the process's mappings,
    which the system limits.
    """
    files = [pair for storage in storages for pair in zip(storage.shards, storage.mappings(), strict=True)]
    segments = np.array([_segment(shard, array_address(mapping)) for shard, mapping in files], SEGMENT)
    flags = attach_flags(segments, reserve)
    segments["verified"] *= np.array([storage._checks_values for storage in storages for _ in storage.shards], bool)
    return segments, flags


def _segment(shard: Shard, base: int) -> tuple[int, ...]:
    rows, data = base + shard.index_offset, base + HEADER.size
    return shard.first_index, 0, shard.num_samples, rows, data, HEADER.size, shard.index_offset, 0, 0
