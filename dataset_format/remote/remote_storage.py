"""A dataset in object storage, and the choice of what to fetch for an order.

A *block* is a power of two of consecutive samples. It is fetched with one request and kept in the disk cache. If
large values are to be skipped, each sample needs requests of its own anyway, and is fetched and cached by itself.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from ..common.errors import StokerError
from ..common.memory import Array
from ..common.threads import Memo, ranks_on_node
from ..description import Description
from ..layout import KEY_FIELD, Buffer
from ..read.blocks import power_of_two_within
from ..read.piece import Piece, Runs
from ..read.read_ahead import (
    PendingRead,
    ReadAhead,
    ReadAheadLimits,
    RunLimits,
    draw_window,
    longest_dense_block,
    whole_blocks,
)
from ..read.selection import Selection
from ..read.storage import BatchT, Claim, Resident, Storage
from ..read.streamed import DEFAULT_MEMORY, StreamedStorage
from ..sample import StoredSample
from ..shard import Shard
from .calls import RemoteError
from .disk_cache import DiskCache
from .fetcher import Fetcher, SegmentCheck
from .objects import RemoteFile
from .range_cache import RangeCache
from .rules import MOST_REQUESTS

_log = logging.getLogger(__name__)

# One request costs s3fs as much CPU time as receiving several megabytes. Larger blocks would delay the first batch.
_BLOCK_BYTES = 16 << 20
# In a dataset up to this size, the first few shuffled batches need most blocks anyway, so blocks are twice as large.
_SMALL_DATASET_BYTES = 4 << 30
# Each block in use is memory-mapped, and the system limits the number of mappings in a process.
_MOST_BLOCKS = 8192
# A smaller block is not worth a file in the disk cache.
_SMALLEST_BLOCK_BYTES = 128 << 10
# For a smaller block, making the request costs more than receiving its bytes.
_EFFICIENT_BLOCK_BYTES = 1 << 20
# Enough to cover 100 ms of latency at 1 GB/s. More would slow down the blocks that are needed first.
_BYTES_IN_FLIGHT = 128 << 20
# Single samples are cached only up to this number, since each is a file that every eviction has to list.
_MOST_CACHED_SAMPLES = 1 << 18
# The disk space that a file of the cache may take beyond its size.
_FILE_OVERHEAD = 4096
# Each epoch checks the versions of this many shards, taking them in turn.
_SHARDS_COMPARED_EACH_EPOCH = 4


class RemoteStorage(StreamedStorage):
    """Fetches whole blocks into the disk cache or, if an order would use little of each block, only its samples."""

    # Skipping a value costs a request. 32 requests at once that take 50 ms each make 640 a second, so skipping values
    # of this size is faster than fetching them on links of up to about 330 MB/s, and skipping larger ones on faster.
    smallest_skip = 512 << 10

    def __init__(
        self,
        name: str,
        description: Description,
        shards: list[Shard],
        files: Sequence[RemoteFile],
        cache: DiskCache,
        check: SegmentCheck | None,
    ) -> None:
        # The bytes of the disk cache that this rank may plan to fill.
        self._share = max(cache.size // ranks_on_node(), 1)
        scale = 2 if sum(file.size for file in files) <= _SMALL_DATASET_BYTES else 1
        super().__init__(name, description, shards, min(self._share, DEFAULT_MEMORY), scale * _BLOCK_BYTES)
        self._bytes_in_flight = scale * _BYTES_IN_FLIGHT
        self._files, self._cache, self._fetcher = files, cache, Fetcher(files, cache, check)
        self._ranges = RangeCache(files, cache, description.digest)
        self._fits = self.size <= cache.size
        # An evicted block takes disk space for as long as it is mapped, so blocks stay mapped only if all of them fit.
        self._blocks: Memo[Piece] = Memo(_MOST_BLOCKS if self._fits else 1)
        self._last_block: Memo[Piece] = Memo(1)
        # The samples in a block. The first epoch chooses it, and later ones keep it to find the same cache entries.
        self._cached_length: int | None = None
        self._next_compared, self._last_index = itertools.cycle(files), -2

    def share_cache(self, ranks: int) -> None:
        self._share = max(self._cache.size // ranks, 1)
        self._memory = min(self._share, DEFAULT_MEMORY)

    def share_limits(self, count: int, total_size: int) -> None:
        """The parts share one disk cache, and the process's mappings."""
        super().share_limits(count, total_size)
        self._fits = total_size <= self._cache.size
        self._blocks = Memo(max(_MOST_BLOCKS * self.size // total_size, 1) if self._fits else 1)

    def select(self, fields: Collection[int]) -> None:
        super().select(fields)
        if self.selection is not None:  # No blocks of samples will be kept, but those of index rows may.
            self._blocks = Memo(_MOST_BLOCKS)

    def verified_sample(self, index: int, fields: Collection[int]) -> StoredSample:
        self.check_open()
        # With the key among the fields, the values' headers are always read, and the sample can be checked as usual.
        if (selection := self._selection_of({*fields, KEY_FIELD})) is None:
            return super().verified_sample(index, fields)
        piece = self._filled(self._fetcher.locate(self, _single(index), selection), selection)
        sample = piece.sample(self, 0, index)
        sample.verify(fields)
        return sample

    def close(self) -> None:
        self._fetcher.close()  # First, so that reader threads stop waiting for their replies.
        super().close()
        self._blocks.clear()
        self._last_block.clear()

    def read(self, shard_number: int, start: int, stop: int) -> Buffer:
        return self._files[shard_number].read(start, stop)

    def read_range(self, shard_number: int, start: int, stop: int, is_retry: bool) -> Buffer:
        if is_retry:
            self._ranges.forget(shard_number, start, stop)
            self._files[shard_number].check_unchanged()
        elif self._fits and not self._cache.is_failing:  # Otherwise a page would be evicted before it is used again.
            return self._ranges.read(shard_number, start, stop)
        return self.read(shard_number, start, stop)

    def read_rows(self, shard_number: int, index: int, count: int) -> Buffer:
        return self._fetcher.rows(self, shard_number, index, count)

    def read_ahead(self, batches: Iterator[BatchT], own_share: bool = False) -> Iterator[tuple[BatchT, Claim]]:
        files = list(itertools.islice(self._next_compared, min(len(self._files), _SHARDS_COMPARED_EACH_EPOCH)))
        watch = _VersionWatch(files)
        if self._is_undecided() and (drawn := draw_window(batches, self.longest_window)):
            self.expect(np.concatenate([each.indices for each in drawn]), own_share)
            batches = itertools.chain(drawn, batches)
        return watch.guard(ReadAhead(self, self._policy(), self._held).claims(batches))

    @property
    def longest_window(self) -> int:
        return self.window_length(self._share) if self._is_undecided() else self._policy().window_length

    def expect(self, wanted: Array, own_share: bool) -> None:
        if self._is_undecided():
            self._cached_length = self._choose_length(wanted, own_share)
            _log.debug("Caching %s in %s, %d samples a block", self.name, self._cache.folder, self._cached_length)

    def _is_undecided(self) -> bool:
        return self.selection is None and self._cached_length is None

    def _policy(self) -> ReadAheadLimits:
        if self.selection is not None:
            return self._index_policy() if self._keeps_index() else self.exact_policy()
        length = 0 if self._cache.is_failing else self._cached_length
        return self._block_policy(length) if length else self.exact_policy()

    def read_keys(self, indices: Array) -> list[str | None]:
        """Each key of a large sample takes requests of its own, so many are made at once."""
        with ThreadPoolExecutor(MOST_REQUESTS, "stoker-keys") as pool:
            found = pool.map(super().read_keys, np.array_split(indices, max(min(len(indices), 8 * MOST_REQUESTS), 1)))
            return [key for keys in found for key in keys]

    def exact_policy(self) -> ReadAheadLimits:
        has_gaps = self.selection is not None and self.selection.has_values
        cut = RunLimits(1) if has_gaps else self.exact_run_limits(MOST_REQUESTS, groups_runs=False)
        # Each run gets its own task object, which takes more memory than a tiny sample, so their number is capped.
        length = min(self.window_length(self._memory), 1 << 16)
        return ReadAheadLimits(cut, self._prepare_run, self._threads_for(cut.block_length), length, self._memory)

    def _selection_of(self, fields: Collection[int]) -> Selection | None:
        """Giving up blocks pays only if a typical sample has something to skip, and not just a few samples."""
        selection = super()._selection_of(fields)
        return selection if selection is not None and (selection.mean_gaps or not selection.has_values) else None

    def _keeps_index(self) -> bool:
        """Whether only the index is wanted, as for labels, and all of it fits in memory."""
        return self.selection is not None and not self.selection.has_values and self.selected_size <= self._memory

    def _index_policy(self) -> ReadAheadLimits:
        def fetch(run: Runs) -> Piece:
            return self._filled(self._fetcher.locate(self, run), self.selection)

        def is_intact(piece: Piece) -> bool:
            shard, first = self.shards[piece.shard_numbers[0]], int(piece.segments["first_index"][0])
            return bool(shard.intact_rows(piece.rows.data, first, self.description.row_type).all())

        def prepare(run: Runs) -> PendingRead:
            return PendingRead(0, partial(self._blocks.get, _key(run), partial(fetch, run), is_intact))

        return self._block_policy(self._covering_length())._replace(prepare=prepare)

    def _covering_length(self) -> int:
        """A length of blocks at which all of them can be kept at once."""
        return max(self.block_length, 2 * power_of_two_within(len(self) // _MOST_BLOCKS))

    def _choose_length(self, wanted: Array, own_share: bool) -> int:
        """How many samples a block should have, given the first indices of the order. 0 means to fetch no blocks."""
        length = longest_dense_block(wanted, len(self), self.block_length)
        if self._fits and not own_share and length * self.sample_size < _EFFICIENT_BLOCK_BYTES:
            return self._covering_length()
        return length if length * self.sample_size >= _SMALLEST_BLOCK_BYTES else 0

    def _block_policy(self, length: int) -> ReadAheadLimits:
        window_length = min(self.window_length(self._share), length * _MOST_BLOCKS // 2)
        cut = RunLimits(length, whole_blocks=True)
        return ReadAheadLimits(cut, self._prepare_block, self._threads_for(length), window_length, self._share)

    def _threads_for(self, length: int) -> int:
        return self.own_threads(max(2, min(self._bytes_in_flight // (length * self.sample_size), MOST_REQUESTS)))

    def _prepare_block(self, run: Runs) -> PendingRead:
        size = 0 if self._fits else int(run.counts[0]) * self.sample_size
        if self._cache.is_failing:  # The block will be held in memory, so scale its size to that smaller budget.
            size = int(run.counts[0]) * self.sample_size * self._share // self._memory
        return PendingRead(size, partial(self._block, run))

    def _block(self, run: Runs) -> Piece:
        return self._blocks.get(_key(run), partial(self._fetcher.block, self, run), keeps=lambda piece: piece.is_cached)

    def _prepare_run(self, run: Runs) -> PendingRead:
        piece = self._fetcher.locate(self, run)
        return PendingRead(piece.cost + len(piece.rows), partial(self._filled, piece, self.selection))

    def _filled(self, piece: Piece, selection: Selection | None = None) -> Piece:
        if selection is None:
            self._fetcher.fill(self, piece)
        else:
            disk_space = self.size + (_FILE_OVERHEAD - sum(selection.mean_gaps)) * len(self)
            fits = selection.has_values and len(self) <= _MOST_CACHED_SAMPLES and disk_space <= self._cache.size
            self._fetcher.fill_selected(self, piece, selection, uses_cache=fits)
        return piece

    def _unannounced_sample(self, index: int) -> StoredSample:
        """A sample that no epoch has read ahead. Its whole block is fetched if the rest is likely to be used."""
        if self.selection is not None:  # Blocks would bring the unwanted values of other samples too.
            return Storage.sample(self, index)
        is_in_sequence, self._last_index = 0 <= index - self._last_index <= 1, index
        if (self._fits and not self._cache.is_failing) or is_in_sequence:
            run = whole_blocks(self, _single(index).firsts, self.block_length)
            piece = self._last_block.get(_key(run), partial(self._block, run))
        else:
            piece = self._filled(self._fetcher.locate(self, _single(index)))
        return piece.sample(self, 0, index)


def _single(index: int) -> Runs:
    return Runs(np.array([index], np.int64), np.ones(1, np.int64))


def _key(run: Runs) -> tuple[int, int]:
    return int(run.firsts[0]), int(run.counts[0])


class _VersionWatch:
    """Checks on a background thread whether objects have changed, which a fully cached epoch would never notice."""

    def __init__(self, files: Sequence[RemoteFile]) -> None:
        self._error: StokerError | None = None
        self._thread = threading.Thread(target=self._compare, args=(files,), name="stoker-watch", daemon=True)
        self._thread.start()

    def guard(self, claims: Iterator[tuple[BatchT, Claim]]) -> Iterator[tuple[BatchT, Claim]]:
        """Make each claim raise the error, once a change is found. The last claim waits for the check to finish."""
        current = next(claims, None)
        while current is not None:
            following = next(claims, None)
            yield current[0], partial(self._claim, current[1], following is None)
            current = following

    def _claim(self, claim: Claim, waits: bool) -> Resident:
        if waits:
            self._thread.join()
        if self._error is not None:
            raise self._error
        return claim()

    def _compare(self, files: Sequence[RemoteFile]) -> None:
        try:
            with contextlib.suppress(RemoteError):  # A run whose data is cached can go on while the store is down.
                for file in files:
                    file.check_unchanged(retries=False)
        except StokerError as error:
            self._error = error
