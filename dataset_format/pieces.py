"""Runs of consecutive samples, read into memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .layout import HEADER, Array
from .sample import StoredSample
from .storage import SEGMENT, Storage

# Rows that ask for more than this are checked first, so that one flipped bit cannot ask for all memory.
_LARGEST_UNCHECKED_READ = 32 << 20


class Runs(NamedTuple):
    """Runs of samples, each within one file."""

    firsts: Array
    counts: Array


class Piece:
    """The rows and bytes of some runs, one run after another. `rows` is given first, and tells which bytes to read."""

    #: Whether the bytes are sound and mapped from the disk cache, so that keeping the piece costs no memory.
    is_cached = False

    def __init__(self, storage: Storage, runs: Runs, rows: Array) -> None:
        self.rows, self.shard_numbers = rows, storage.shard_numbers(runs.firsts)
        self.segments = segments = np.zeros(len(runs.firsts), SEGMENT)
        first_rows, flag_bytes = _starts(runs.counts), runs.counts // 8 + 1
        self._verified = np.zeros(int(flag_bytes.sum()), np.uint8)
        segments["first_index"], segments["count"] = runs
        segments["first_position"] = runs.firsts - storage.shard_bounds[self.shard_numbers]
        segments["rows"] = rows.ctypes.data + first_rows * storage.description.row_type.itemsize
        segments["verified"] = self._verified.ctypes.data + _starts(flag_bytes)
        self._find_bytes(storage, first_rows)
        sizes = segments["stop"] - segments["start"]
        self.places, self.data_size = _starts(sizes), int(sizes.sum())

    def attach(self, data: Array) -> None:
        """Give the bytes: each run's `start` to `stop` of its file, at its entry of `places`."""
        self._verified[:] = 0
        self.data = data
        self.segments["data"] = data.ctypes.data + self.places

    def sample(self, storage: Storage, run: int, index: int) -> StoredSample:
        segment, row_type = self.segments[run], storage.description.row_type
        shard = storage.shards[self.shard_numbers[run]]
        row_start = segment["rows"] - self.rows.ctypes.data + (index - segment["first_index"]) * row_type.itemsize
        row = shard.check_row(self.rows.data[row_start : row_start + row_type.itemsize], index, row_type)
        start = int(self.places[run] - segment["start"]) + int(row["offset"][0])
        data = self.data.data[start : start + int(row["size"][0])]
        return StoredSample(storage.description, shard.name, index, row, data)

    def _find_bytes(self, storage: Storage, first_rows: Array) -> None:
        """Each run's bytes are those of its sound rows. A damaged row is reported when its sample is used."""
        segments, rows = self.segments, self.rows.view(storage.description.row_type)
        ends = np.array([storage.shards[number].index_offset for number in self.shard_numbers.tolist()], np.int64)
        limits = np.repeat(ends, segments["count"])
        offsets, sizes = rows["offset"].astype(np.int64), rows["size"].astype(np.int64)
        usable = (sizes >= 0) & (offsets >= HEADER.size) & (offsets <= limits - sizes)

        def span() -> int:
            segments["stop"] = np.maximum.reduceat(np.where(usable, offsets + sizes, HEADER.size), first_rows)
            starts = np.minimum.reduceat(np.where(usable, offsets, limits), first_rows)
            segments["start"] = np.minimum(starts, segments["stop"])
            return int((segments["stop"] - segments["start"]).sum())

        if span() > _LARGEST_UNCHECKED_READ:
            for segment, number, first in zip(segments, self.shard_numbers, first_rows, strict=True):
                own = slice(first, first + segment["count"])
                row_bytes, first_index = rows[own].view(np.uint8).data, int(segment["first_index"])
                usable[own] &= storage.shards[number].intact_rows(row_bytes, first_index, rows.dtype)
            span()


def _starts(sizes: Array) -> Array:
    starts: Array = np.cumsum(sizes) - sizes
    return starts
