"""`Piece`: runs of consecutive samples in memory, for the storages that do not map their files."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ..common.memory import Array, reserve
from ..layout import HEADER, row_checksum
from ..sample import StoredSample
from .keys import find_keys
from .selection import ByteRange, Selection, memory_saved
from .storage import SEGMENT, Storage, attach_flags

#: `read(shard_number, start, out)` fills `out` with a file's bytes from the offset `start`.
ReadInto: TypeAlias = Callable[[int, int, memoryview], object]

# Before a read larger than this, the rows' checksums are verified, so that one flipped bit cannot take all memory.
_LARGEST_UNCHECKED_READ = 32 << 20


class Runs(NamedTuple):
    """Runs of samples, each within one file."""

    firsts: Array
    counts: Array


class _SampleWithGaps(NamedTuple):
    offset: int  # In its file. The gaps count from here.
    size: int
    gaps: list[ByteRange]


class Piece:
    """Runs of consecutive samples, held in memory. It is made from their index rows, which say what bytes it needs.

    Then `fill` reads those bytes, leaving out what `selection` skips (by default, the storage's selection). A caller
    that already has all the bytes gives them to `attach` instead.
    """

    #: Whether the bytes are intact and mapped from the disk cache, so that keeping the piece costs no memory.
    is_cached = False

    def __init__(self, storage: Storage, runs: Runs, rows: Array, selection: Selection | None = None) -> None:
        self.rows, self.shard_numbers = rows, storage.shard_numbers(runs.firsts)
        self.segments = segments = np.zeros(len(runs.firsts), SEGMENT)
        first_rows = _starts(runs.counts)
        segments["first_index"], segments["count"] = runs
        segments["first_position"] = runs.firsts - storage.shard_bounds[self.shard_numbers]
        segments["rows"] = rows.ctypes.data + first_rows * storage.description.row_type.itemsize
        self._find_bytes(storage, first_rows)
        sizes = segments["stop"] - segments["start"]
        self.places, self.data_size = _starts(sizes), int(sizes.sum())
        self._selection = selection = selection or storage.selection
        #: False if only the index rows are wanted. The samples' bytes are then neither read nor checked.
        self.has_values = selection is None or selection.has_values
        self._gapped = self._find_gaps(storage, first_rows)
        gaps = (gap for samples in self._gapped.values() for sample in samples for gap in sample.gaps)
        #: The memory that the bytes will take.
        self.cost = self.data_size - sum(memory_saved(stop - start) for start, stop in gaps) if self.has_values else 0
        #: What `fill` read beyond that, because a gap turned out to hold something that is needed.
        self.late_bytes = 0

    def fill(self, read: ReadInto) -> None:
        """Read the bytes that are needed. The calls of `read` depend only on the rows, the selection and the bytes."""
        if self._selection is not None and not self.has_values:
            self.places = np.zeros_like(self.places)
            self.attach(self._selection.zeros(int((self.segments["stop"] - self.segments["start"]).max())))
            self.segments["verified"] = 0
            return
        data = reserve(self.data_size) if self._gapped else allocate(self.data_size)
        view, ranges = data.data, self.segments[["start", "stop"]].tolist()
        runs = zip(self.shard_numbers.tolist(), self.places.tolist(), ranges, strict=True)
        for run, (shard_number, place, (start, stop)) in enumerate(runs):
            if run in self._gapped:
                self._read_around_gaps(run, partial(read, shard_number), start, view[place : place + stop - start])
            elif stop > start:
                read(shard_number, start, view[place : place + stop - start])
        self.attach(data)

    def attach(self, data: Array) -> None:
        """Supply the bytes. For each run, `data` holds its file's bytes `start` to `stop` at the offset in `places`."""
        self.data, self._flags = data, attach_flags(self.segments, partial(np.zeros, dtype=np.uint8))
        self.segments["data"] = data.ctypes.data + self.places

    def sample(self, storage: Storage, run: int, index: int) -> StoredSample:
        segment, row_type = self.segments[run], storage.description.row_type
        shard = storage.shards[self.shard_numbers[run]]
        row_start = segment["rows"] - self.rows.ctypes.data + (index - segment["first_index"]) * row_type.itemsize
        row = shard.check_row(self.rows.data[row_start : row_start + row_type.itemsize], index, row_type)
        start = int(self.places[run] - segment["start"]) + int(row["offset"][0])
        data = self.data.data[start : start + int(row["size"][0])]
        return StoredSample(storage.description, shard.name, index, row, data)

    def keys(self, row_size: int) -> list[str | None]:
        """What `find_keys` gives for its samples, run after run."""
        counts = self.segments["count"]
        positions = np.repeat(self.segments["first_position"] - _starts(counts), counts) + np.arange(counts.sum())
        shifts = np.repeat(self.places - self.segments["start"], counts)
        return find_keys(self.data, self.rows.reshape(-1, row_size), positions, shifts)

    def _read_around_gaps(
        self, run: int, read: Callable[[int, memoryview], object], base: int, out: memoryview
    ) -> None:
        """Fill `out`, which stands for the file's bytes from the offset `base` on."""
        assert self._selection is not None

        def read_late(offset: int, start: int, stop: int) -> None:
            read(offset + start, out[offset + start - base : offset + stop - base])
            self.late_bytes += stop - start

        samples, position, end = self._gapped[run], base, base + len(out)
        gaps = sorted(
            (sample.offset + start, sample.offset + stop) for sample in samples for start, stop in sample.gaps
        )
        for start, stop in [*gaps, (end, end)]:
            if start > position:
                read(position, out[position - base : start - base])
            position = max(position, stop)
        for offset, size, own_gaps in samples:
            self._selection.complete(out[offset - base : offset - base + size], own_gaps, partial(read_late, offset))

    def _find_gaps(self, storage: Storage, first_rows: Array) -> dict[int, list[_SampleWithGaps]]:
        """By run, the samples with bytes to skip. A damaged row gets no gaps, since they could cover its neighbours."""
        found: dict[int, list[_SampleWithGaps]] = {}
        if self._selection is None or not self.has_values:
            return found
        rows, row_bytes = self.rows.view(storage.description.row_type), self.rows.data
        large = np.flatnonzero(rows["size"] >= self._selection.smallest_skip)
        for number, run in zip(large.tolist(), (np.searchsorted(first_rows, large, "right") - 1).tolist(), strict=True):
            row, segment = row_bytes[number * rows.itemsize : (number + 1) * rows.itemsize], self.segments[run]
            offset, size = int(rows["offset"][number]), int(rows["size"][number])
            position = int(segment["first_position"] + number - first_rows[run])
            is_inside = int(segment["start"]) <= offset <= int(segment["stop"]) - size
            is_intact = is_inside and row_checksum(row, position) == rows["checksum"][number]
            if is_intact and (gaps := self._selection.gaps(row, size)):
                found.setdefault(run, []).append(_SampleWithGaps(offset, size, gaps))
        return found

    def _find_bytes(self, storage: Storage, first_rows: Array) -> None:
        """Set each run's `start` and `stop`. Damaged rows are ignored here, and reported when their sample is used."""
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


def allocate(size: int) -> Array:
    """A buffer to read into. A large one is reserved from the system, since `malloc` would keep some for each thread.

    Reading into small ones is six times as fast with `malloc`, which reuses pages.
    """
    return np.empty(size, np.uint8) if size < 256 << 10 else reserve(size, dense=True)
