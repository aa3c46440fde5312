"""Storages that map no file, and instead read each batch's samples into memory shortly before they are needed.

`DiskStorage` serves `os_cache=False`. The remote storage builds on `StreamedStorage` too.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from ..common.memory import Array
from ..description import Description
from ..files.local_file import LocalFile
from ..layout import KEY_FIELD, Buffer
from ..sample import StoredSample
from ..shard import Shard
from .blocks import block_length, power_of_two_within
from .piece import Piece, Runs
from .read_ahead import HeldBatch, PendingRead, ReadAhead, ReadAheadLimits, RunLimits, plan_window, stop_reading
from .storage import SCAN_LENGTH, SEGMENT, BatchT, Claim, IndexBatch, Resident, Storage, scan_batches, visit_batches

DEFAULT_MEMORY = 1 << 30
# At this size, the fixed cost of a read is small beside the time that its bytes take.
_BLOCK_BYTES = 8 << 20
# Planning a window holds up the training loop, for about a tenth of a second at this length.
_LONGEST_WINDOW = 1 << 19
_PLAN_BYTES_PER_SAMPLE = 128
_DISK_THREADS = 4
_FULLY_SERVED_PARTS = 4


class StreamedStorage(Storage):
    """Reads ahead into at most `memory` bytes, in requests of at most about `block_bytes`."""

    def __init__(self, name: str, description: Description, shards: list[Shard], memory: int, block_bytes: int) -> None:
        super().__init__(name, description, shards)
        self._memory = memory
        self._held: weakref.WeakValueDictionary[int, HeldBatch] = weakref.WeakValueDictionary()
        self.block_length = block_length(description, block_bytes)
        # The number of storages that are read as parts of one dataset.
        self._num_sharing = 1

    @property
    def longest_window(self) -> int:
        return self.exact_policy().window_length

    def share_limits(self, count: int, total_size: int) -> None:
        self._num_sharing = count

    def own_threads(self, threads: int) -> int:
        """This storage's share of reader threads. A few parts each get all, since one may hold most bytes."""
        return max(1, min(threads, _FULLY_SERVED_PARTS * threads // self._num_sharing))

    def close(self) -> None:
        super().close()
        stop_reading(self)

    @abstractmethod
    def exact_policy(self) -> ReadAheadLimits:
        """How to read exactly the wanted samples into memory, as opposed to whole blocks."""

    def read_ahead(self, batches: Iterator[BatchT], own_share: bool = False) -> Iterator[tuple[BatchT, Claim]]:
        return ReadAhead(self, self.exact_policy(), self._held).claims(batches)

    def acquire(self, indices: Array) -> Resident:
        if not len(indices):
            return Resident(np.zeros(0, SEGMENT), np.zeros(0, np.int64), None)
        reader = ReadAhead(self, self.exact_policy()._replace(budget=math.inf), self._held)
        ((_, claim),) = reader.claims(iter([IndexBatch(indices)]))
        return claim()

    def sample(self, index: int) -> StoredSample:
        self.check_open()
        for reference in self._held.valuerefs():
            if (held := reference()) is not None and (sample := held.sample(self, index)) is not None:
                return sample
        return self._unannounced_sample(index)

    def visit(self, order: Array | None = None) -> Iterator[int]:
        batches = scan_batches(len(self), order, min(SCAN_LENGTH, self.block_length))
        reader = self.read_ahead(batches) if order is not None else StreamedStorage.read_ahead(self, batches)
        return visit_batches(reader)

    def window_length(self, budget: int) -> int:
        """The number of samples in a window, which is the stretch of an order whose reads are planned together.

        A window gets a third of the budget, because two windows overlap and sample sizes vary.
        """
        return max(1, min(budget // (3 * (self.sample_size + _PLAN_BYTES_PER_SAMPLE)), _LONGEST_WINDOW))

    def exact_run_limits(self, threads: int, groups_runs: bool) -> RunLimits:
        """Keep tasks short enough that those being read take at most one window's share of the budget."""
        longest = power_of_two_within(self.window_length(self._memory) // threads)
        return RunLimits(min(self.block_length, longest), groups_runs=groups_runs)

    def _unannounced_sample(self, index: int) -> StoredSample:
        """Read a sample that no batch in progress holds."""
        return super().sample(index)


class DiskStorage(StreamedStorage):
    """Local files, read into at most `memory` bytes."""

    # A read costs about as much as 16 kB of data, and skipping a value saves only the whole pages within it.
    smallest_skip = max(32 << 10, 4 * mmap.PAGESIZE)

    def __init__(
        self, name: str, description: Description, shards: list[Shard], files: Sequence[LocalFile], memory: int
    ) -> None:
        super().__init__(name, description, shards, memory, _BLOCK_BYTES)
        self._files = files

    def read(self, shard_number: int, start: int, stop: int) -> Buffer:
        with self._reading():
            data = self._files[shard_number].read(start, stop)
            self._files[shard_number].check_unchanged()
        return data

    def verified_sample(self, index: int, fields: Collection[int]) -> StoredSample:
        self.check_open()
        # Fields that lie wholly in the index row would select none of the sample's bytes. Selecting the sample's key
        # (its name) as well ensures that the values' headers are read, which `verify` needs.
        if (selection := self._selection_of({*fields, KEY_FIELD})) is None:
            return super().verified_sample(index, fields)
        rows = np.frombuffer(self.read_rows(self.shard_number(index), index, 1), np.uint8)
        piece = self._fill(Piece(self, Runs(np.array([index]), np.array([1])), rows, selection))
        sample = piece.sample(self, 0, index)
        sample.verify(fields)
        return sample

    def close(self) -> None:
        super().close()
        self._files[0].close()

    def exact_policy(self) -> ReadAheadLimits:
        run_limits = self.exact_run_limits(_DISK_THREADS, groups_runs=True)
        return ReadAheadLimits(
            run_limits,
            self._prepare_read,
            self.own_threads(_DISK_THREADS),
            self.window_length(self._memory),
            self._memory,
        )

    def _find_keys(self, indices: Array) -> Sequence[str | None]:
        self.check_open()
        selection = self._selection_of({KEY_FIELD})
        window = plan_window(self, indices, self.exact_run_limits(_DISK_THREADS, groups_runs=True))
        firsts, counts = window.runs
        found: list[str | None] = []
        for start, stop in pairwise(window.task_bounds.tolist()):
            runs = Runs(firsts[start:stop], counts[start:stop])
            found += self._fill(Piece(self, runs, self._rows_of(runs), selection)).keys(
                self.description.row_type.itemsize
            )
        places = (np.cumsum(counts) - counts - firsts)[window.run_of] + indices
        return [found[place] for place in places.tolist()]

    def _prepare_read(self, runs: Runs) -> PendingRead:
        piece = Piece(self, runs, self._rows_of(runs))
        size = piece.cost + len(piece.rows) + _PLAN_BYTES_PER_SAMPLE * len(runs.firsts)
        return PendingRead(size, partial(self._fill, piece))

    def _rows_of(self, runs: Runs) -> Array:
        row_size, numbers = self.description.row_type.itemsize, self.shard_numbers(runs.firsts).tolist()
        rows, place = np.empty(int(runs.counts.sum()) * row_size, np.uint8), 0
        with self._reading():
            for number, first, count in zip(numbers, runs.firsts.tolist(), runs.counts.tolist(), strict=True):
                start, stop = self.shards[number].row_range(first, count, row_size)
                self._files[number].read_into(rows.data[place : place + stop - start], start)
                place += stop - start
        return rows

    def _fill(self, piece: Piece) -> Piece:
        with self._reading():
            piece.fill(lambda number, start, out: self._files[number].read_into(out, start))
            for number in set(piece.shard_numbers.tolist()):
                self._files[number].check_unchanged()
        return piece

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Files are opened on demand, so a read during which the storage was closed must close them again."""
        try:
            yield
        finally:
            if self.is_closed:
                self._files[0].close()
