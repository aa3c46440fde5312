"""Encoded samples on their way into a file. They hold no offset into any file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .description import Description
from .layout import KEY_FIELD, Array, Buffer
from .sample import StoredSample


class EncodedSample(NamedTuple):
    row: Buffer  # Its checksum and offset are the builder's to fill.
    pieces: list[Buffer]
    field_sizes: list[int]
    has_key: bool

    @classmethod
    def from_stored(cls, sample: StoredSample) -> EncodedSample:
        """Check a sample of another file, and take it over without decoding."""
        sample.verify()
        field_sizes, has_key = [0] * len(sample.description.fields), False
        for value in sample.values():
            if value.field_number == KEY_FIELD:
                has_key = True
            elif value.field_number < len(field_sizes):
                field_sizes[value.field_number] += len(value.data)
        return cls(sample.row.view(np.uint8).tobytes(), [sample.data], field_sizes, has_key)


class Chunk(NamedTuple):
    """Consecutive samples, joined so that they cross between processes cheaply."""

    rows: Buffer
    data: Buffer
    field_sizes: Array  # One row a sample, one column a field.
    keyed: Array  # Whether each sample has a key.

    @classmethod
    def join(cls, samples: Iterable[EncodedSample], description: Description) -> Chunk:
        listed = list(samples)
        return cls(
            rows=b"".join(sample.row for sample in listed),
            data=b"".join(piece for sample in listed for piece in sample.pieces),
            field_sizes=np.array([sample.field_sizes for sample in listed], np.int64).reshape(
                len(listed), len(description.fields)
            ),
            keyed=np.array([sample.has_key for sample in listed], bool),
        )

    def split(self, room: int, description: Description, least: int) -> tuple[Chunk, Chunk]:
        """The first samples, whose rows and bytes fit in `room` but which are at least `least`, and the others."""
        row_size = description.row_type.itemsize
        sizes = np.frombuffer(self.rows, description.row_type)["size"].astype(np.int64)
        count = max(int(np.searchsorted(np.cumsum(sizes + row_size), room, "right")), least)
        rows_end, data_end = count * row_size, int(sizes[:count].sum())
        rows, data = memoryview(self.rows), memoryview(self.data)
        return (
            Chunk(rows[:rows_end], data[:data_end], self.field_sizes[:count], self.keyed[:count]),
            Chunk(rows[rows_end:], data[data_end:], self.field_sizes[count:], self.keyed[count:]),
        )
