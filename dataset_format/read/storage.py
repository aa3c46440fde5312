"""`Storage`, the interface through which loaders and datasets get samples, and the segments that it hands out."""

from __future__ import annotations

import logging
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from ..common.errors import CorruptDatasetError, UsageError
from ..common.memory import Array, zeros_keeping_gil
from ..common.threads import Memo
from ..description import Description
from ..layout import PART_SIZE, Buffer, record_name
from ..sample import StoredSample
from ..shard import Shard
from .selection import Selection, memory_saved

_log = logging.getLogger(__name__)

#: A segment tells compiled code where the rows and bytes of some consecutive samples of one file lie in memory.
SEGMENT = np.dtype(
    [
        ("first_index", "<i8"),  # The first sample's index in the dataset,
        ("first_position", "<i8"),  # and in its own file.
        ("count", "<i8"),
        ("rows", "<i8"),  # The address of `count` index rows.
        ("data", "<i8"),  # The address of the file's bytes `start` to `stop`.
        ("start", "<i8"),
        ("stop", "<i8"),
        # The address of one bit for each sample, which is set once its values are checked. The address is 0 if the
        # loader reads only index rows, so that there are no values to check.
        ("verified", "<i8"),
        # The address of bits that are set as parts of large values are checked, or 0 if all have been checked.
        ("part_flags", "<i8"),
    ]
)

#: A sample's part flags start at the byte numbered by its offset in the segment, divided by this. That leaves twice
#: the room that its parts need, so that two samples never share a byte.
BYTES_PER_FLAG_BYTE = 4 * PART_SIZE
# The index is read this many bytes at a time when one field's records are collected.
_INDEX_SLICE_BYTES = 16 << 20
_KEYS_AT_ONCE = 1 << 14
#: A scan brings this many samples into memory at a time.
SCAN_LENGTH = 64


class Routes(NamedTuple):
    """What a batch of a composed dataset needs besides. The first two have an entry for each lane and sample."""

    origin_of: Array  # The number of the origin that holds it; see `compose/lanes.py`.
    stored_indices: Array  # Its index there.
    rows: Array  # Zeroed memory, in which the samples' index rows are put together.


class Resident(NamedTuple):
    """Segments that hold a batch's samples. Their addresses are valid while `owner` lives."""

    segments: Array
    segment_of: Array  # For each sample of the batch, its place in `segments`, as int64.
    owner: object
    routes: Routes | None = None  # With these, `segment_of` has an entry for each lane and sample.


#: A call that brings one batch's samples into memory. It may block. Their memory stays in use until it is dropped.
Claim: TypeAlias = Callable[[], Resident]


class HasIndices(Protocol):
    @property
    def indices(self) -> Array: ...


BatchT = TypeVar("BatchT", bound=HasIndices)


class IndexBatch(NamedTuple):
    indices: Array


def scan_batches(length: int, order: Array | None, step: int) -> Iterator[IndexBatch]:
    total = length if order is None else len(order)
    places = (np.arange(start, min(start + step, total)) for start in range(0, total, step))
    return (IndexBatch(own if order is None else order[own]) for own in places)


def visit_batches(claims: Iterator[tuple[IndexBatch, Claim]]) -> Iterator[int]:
    for batch, claim in claims:
        resident = claim()
        yield from batch.indices.tolist()
        del resident


def attach_flags(segments: Array, zeros: Callable[[int], Array]) -> Array:
    """Give the segments zeroed `verified` and `part_flags` bits. The caller must keep the returned memory alive."""
    sizes = np.append(segments["count"] // 8, (segments["stop"] - segments["start"]) // BYTES_PER_FLAG_BYTE) + 1
    flags = zeros(int(sizes.sum()))
    addresses = flags.ctypes.data + np.cumsum(sizes) - sizes
    segments["verified"], segments["part_flags"] = addresses[: len(segments)], addresses[len(segments) :]
    return flags


class Storage(ABC):
    """A dataset's samples, by index. Methods may be called from several threads at once."""

    #: An unwanted value of this many bytes is worth a further read to skip it. None if reading it costs nothing.
    smallest_skip: int | None = None
    #: The datasets that this one is made of. Files have none.
    parts: tuple[Storage, ...] = ()
    #: If the samples are rows that are cut from documents, their length and a checksum of the places of the cuts.
    cuts: tuple[int, int] | None = None

    def __init__(self, name: str, description: Description, shards: list[Shard]) -> None:
        #: What errors call this dataset. It holds no credentials.
        self.name = name
        self.description, self.shards = description, shards
        self._firsts = [shard.first_index for shard in shards]
        #: Each shard's first index, and then the dataset's length.
        self.shard_bounds = np.array([*self._firsts, description.num_samples], np.int64)
        #: The bytes of all samples with their index rows, and the mean for one sample.
        self.size = sum(shard.index_offset for shard in shards) + len(self) * description.row_type.itemsize
        self.sample_size = max(self.size // max(len(self), 1), 1)
        #: The bytes that one pass over all samples reads. This and `sample_size` shrink if `select` skips values.
        self.selected_size = self.size
        #: What `select` chose, if that skips anything.
        self.selection: Selection | None = None
        #: Fields that only some parts have, or have in the same form, each with a sentence that says so.
        self.left_out: Mapping[str, str] = {}
        self.is_closed = False
        self._read_in_ranges: frozenset[int] = frozenset()
        self._records: Memo[Array] = Memo(len(description.fields))

    def __len__(self) -> int:
        return self.description.num_samples

    @property
    def longest_window(self) -> int | None:
        """The most samples whose reads should be planned at once, or None if this storage does not read ahead."""
        return None

    def lane_number(self, field_number: int) -> int:
        """Which of a sample's entries in a `Resident` holds a field. Only composed datasets have more than one."""
        return 0

    def leave_in_file(self, fields: Collection[int]) -> None:
        """Say, before `select`, that these fields' decoders use a little of each value, and can `read` that themselves.

        If the values are large enough to skip, they are then treated like those of a field that is not selected.
        """
        sizes = {number: self.description.fields[number].size_range.high for number in fields}
        self._read_in_ranges = frozenset(n for n, size in sizes.items() if size >= (self.smallest_skip or math.inf))

    def skips_values_of(self, field_number: int) -> bool:
        return self.selection is not None and field_number not in self.selection.fields

    def select(self, fields: Collection[int]) -> None:
        """Promise, once and before any sample is read, to use the values of these fields only.

        The large values of other fields are then neither read nor held. Records and keys stay available.
        """
        self.selection = selection = self._selection_of(set(fields) - self._read_in_ranges)
        if selection is None:
            return
        _log.debug("%s: reading only the values of the fields %s", self.name, sorted(fields))
        # The description is not trusted, so no estimate may fall below the size of the index.
        row_size = self.description.row_type.itemsize
        skipped = sum(selection.mean_gaps) if selection.has_values else self.sample_size
        saved = sum(map(memory_saved, selection.mean_gaps)) if selection.has_values else self.sample_size
        self.selected_size = max(self.size - skipped * len(self), row_size * len(self))
        self.sample_size = max(self.sample_size - saved, row_size)

    def share_cache(self, ranks: int) -> None:  # noqa: B027 - only a storage with a disk cache needs it.
        """Say how many ranks on this machine read the dataset, so that each plans on its part of the disk cache."""

    def share_limits(self, count: int, total_size: int) -> None:  # noqa: B027 - only for storages that read ahead.
        """Say that `count` storages of `total_size` bytes, this one included, are read as parts of one dataset."""

    def expect(self, wanted: Array, own_share: bool) -> None:  # noqa: B027 - only a remote storage needs it.
        """Show the first indices of an order, from which a storage may choose how to read all of it."""

    def close(self) -> None:
        """Stop reading ahead and release files, mappings and caches. Closing twice is harmless.

        Nothing is unmapped by force. A view, a `StoredSample` or a `Resident` keeps its own memory valid, and that
        memory is released when the last of them is dropped. Subclasses extend this method.
        """
        _log.debug("closing %s", self.name)
        self.is_closed = True
        self._records.clear()

    def check_open(self) -> None:
        if self.is_closed:
            raise UsageError(f"{self.name} was closed. Make a new Loader or Dataset to read it again")

    @abstractmethod
    def acquire(self, indices: Array) -> Resident:
        """Bring these samples into memory for compiled code, which checks them. May block."""

    def read(self, shard_number: int, start: int, stop: int) -> Buffer:
        """Bytes of one file, unchecked. A storage without files overrides the methods that call this."""
        raise NotImplementedError

    def read_range(self, shard_number: int, start: int, stop: int, is_retry: bool) -> Buffer:
        """As `read`, for a part of a value that was left in its file. A retry follows a failed checksum."""
        return self.read(shard_number, start, stop)

    def read_ahead(self, batches: Iterator[BatchT], own_share: bool = False) -> Iterator[tuple[BatchT, Claim]]:
        """Pair each batch with the call that acquires it. A storage that reads ahead draws from `batches` early.

        `own_share` says that other nodes read the rest of the dataset, so that little else should be fetched.
        """
        return ((batch, partial(self.acquire, batch.indices)) for batch in batches)

    def sample(self, index: int) -> StoredSample:
        """One sample, for Python code. Its row is checked; its values are not yet."""
        self.check_open()
        number, row_type = self.shard_number(index), self.description.row_type
        shard = self.shards[number]
        row = shard.check_row(self.read_rows(number, index, 1), index, row_type)
        start = int(row["offset"][0])
        data = self.read(number, start, start + int(row["size"][0]))
        return StoredSample(self.description, shard.name, index, row, memoryview(data))

    def verified_sample(self, index: int, fields: Collection[int]) -> StoredSample:
        """One sample with the values of these fields checked. Those of other fields may be missing."""
        sample = self.sample(index)
        sample.verify(fields)
        return sample

    def sample_with(self, index: int, field_number: int) -> StoredSample:
        """As `sample`. A composed dataset's fields may lie in different files, so this says which field is wanted."""
        return self.sample(index)

    def checked_samples(self, index: int, fields: Collection[int]) -> dict[int, StoredSample]:
        """For each of these fields, the stored sample that holds it, with the field's values checked."""
        sample = self.sample(index)
        sample.verify(fields)
        return dict.fromkeys(fields, sample)

    def read_keys(self, indices: Array) -> list[str | None]:
        """The checked keys of these samples."""
        if not self.description.has_keys:
            return [None] * len(indices)
        keys: list[str | None] = []
        for start in range(0, len(indices), _KEYS_AT_ONCE):
            own = indices[start : start + _KEYS_AT_ONCE]
            # Where none was found, reading the sample by itself tells a missing key from damage.
            pairs = zip(own.tolist(), self._find_keys(own), strict=True)
            keys += [self.verified_sample(index, []).key() if key is None else key for index, key in pairs]
        return keys

    def scan(self, order: Array | None = None) -> Iterator[StoredSample]:
        """The samples that `order` lists, by default all, read ahead where that helps."""
        return map(self.sample, self.visit(order))

    def visit(self, order: Array | None = None) -> Iterator[int]:
        """The indices that `order` lists, by default all. Each sample stays in memory until the next is asked for."""
        if self.longest_window is None:
            return iter(range(len(self))) if order is None else map(int, order)
        return visit_batches(self.read_ahead(scan_batches(len(self), order, SCAN_LENGTH)))

    def records(self, field_number: int) -> Array:
        """One field's checked records for all samples, read-only. The first call reads the whole index."""
        self.check_open()
        return self._records.get(field_number, partial(self.read_records, field_number))

    def read_records(self, field_number: int) -> Array:
        """As `records`, for a caller that needs them once: the storage does not keep them in memory."""
        records = self.copy_records(field_number)
        records.flags.writeable = False
        return records

    def copy_records(self, field_number: int) -> Array:
        """One field's checked records for all samples, in a new array."""
        records, done = np.empty(len(self), self.description.fields[field_number].record_type), 0
        for own, intact in self.record_slices(field_number):
            if not intact.all():
                raise self.row_error(done + int(np.argmin(intact)), field_number)
            records[done : done + len(own)] = own
            done += len(own)
        return records

    def record_slices(self, field_number: int) -> Iterator[tuple[Array, Array]]:
        """One field's records in order, some at a time, and for each record whether its row passes its checksum."""
        row_type, name = self.description.row_type, record_name(field_number)
        step = max(_INDEX_SLICE_BYTES // row_type.itemsize, 1)
        for number, shard in enumerate(self.shards):
            end = shard.first_index + shard.num_samples
            for first in range(shard.first_index, end, step):
                self.check_open()
                rows = self.read_rows(number, first, min(step, end - first))
                yield np.frombuffer(rows, row_type)[name], shard.intact_rows(rows, first, row_type)

    def read_rows(self, shard_number: int, index: int, count: int) -> Buffer:
        """The index rows of consecutive samples of one file."""
        start, stop = self.shards[shard_number].row_range(index, count, self.description.row_type.itemsize)
        return self.read(shard_number, start, stop)

    def shard_number(self, index: int) -> int:
        return bisect_right(self._firsts, index) - 1

    def shard_numbers(self, indices: Array) -> Array:
        if len(self.shards) == 1:  # A search would release the GIL.
            return zeros_keeping_gil(indices.shape, np.dtype(np.int64))
        return np.searchsorted(self.shard_bounds[1:-1], indices, "right").astype(np.int64, copy=False)

    def path_of(self, index: int, field_number: int | None = None) -> str:
        """The file that holds a sample, or one field of it, for errors."""
        return self.shards[self.shard_number(index)].name

    def row_error(self, index: int, field_number: int) -> CorruptDatasetError:
        """The error for a sample that `record_slices` found to be damaged."""
        return CorruptDatasetError("its index row fails its checksum", self.path_of(index), index)

    def _find_keys(self, indices: Array) -> Sequence[str | None]:
        """Those of these samples' keys that can be found together, and None for the others."""
        return [None] * len(indices)

    def _selection_of(self, fields: Collection[int]) -> Selection | None:
        selection = None if self.smallest_skip is None else Selection(self.description, fields, self.smallest_skip)
        return selection if selection is not None and selection.skips else None
