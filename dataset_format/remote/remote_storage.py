"""A dataset in object storage, and the choice of what to fetch for an order.

A *block* is a power of two of consecutive samples. It is fetched with one request and kept in the disk cache.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ..common.errors import StokerError
from ..common.memory import Array
from ..common.threads import Memo, ranks_on_node
from ..description import Description
from ..layout import Buffer
from ..read.read_ahead import (
    PendingRead,
    Piece,
    ReadAhead,
    ReadAheadLimits,
    RunLimits,
    Runs,
    draw_window,
    longest_dense_block,
    whole_blocks,
)
from ..read.storage import BatchT, Claim, Resident, power_of_two_within
from ..read.streamed import DEFAULT_MEMORY, StreamedStorage
from ..sample import StoredSample
from ..shard import Shard
from .calls import RemoteError
from .disk_cache import DiskCache
from .fetcher import Fetcher, SegmentCheck
from .objects import RemoteFile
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
# Each epoch checks the versions of this many shards, taking them in turn.
_SHARDS_COMPARED_EACH_EPOCH = 4


class RemoteStorage(StreamedStorage):
    """Fetches whole blocks into the disk cache or, if an order would use little of each block, only its samples."""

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
        self._fits = self.size <= cache.size
        # An evicted block takes disk space for as long as it is mapped, so blocks stay mapped only if all of them fit.
        self._blocks: Memo[Piece] = Memo(_MOST_BLOCKS if self._fits else 1)
        self._last_block: Memo[Piece] = Memo(1)
        # The samples in a block. The first epoch chooses it, and later ones keep it to find the same cache entries.
        self._cached_length: int | None = None
        self._next_compared, self._last_index = itertools.cycle(files), -2

    def close(self) -> None:
        self._fetcher.close()  # First, so that reader threads stop waiting for their replies.
        super().close()
        self._blocks.clear()
        self._last_block.clear()

    def read(self, shard_number: int, start: int, stop: int) -> Buffer:
        return self._files[shard_number].read(start, stop)

    def read_rows(self, shard_number: int, index: int, count: int) -> Buffer:
        return self._fetcher.rows(self, shard_number, index, count)

    def read_ahead(self, batches: Iterator[BatchT], own_share: bool = False) -> Iterator[tuple[BatchT, Claim]]:
        files = list(itertools.islice(self._next_compared, min(len(self._files), _SHARDS_COMPARED_EACH_EPOCH)))
        watch = _VersionWatch(files)
        if self._cached_length is None and (drawn := draw_window(batches, self.window_length(self._share))):
            self._cached_length = self._choose_length(np.concatenate([batch.indices for batch in drawn]), own_share)
            _log.debug("Caching %s in blocks of %d samples in %s", self.name, self._cached_length, self._cache.folder)
            batches = itertools.chain(drawn, batches)
        length = 0 if self._cache.is_failing else self._cached_length
        policy = self._block_policy(length) if length else self.exact_policy()
        claims = ReadAhead(self, policy, self._held).claims(batches)
        return watch.guard(claims)

    def exact_policy(self) -> ReadAheadLimits:
        cut = self.exact_run_limits(MOST_REQUESTS, groups_runs=False)
        # Each run gets its own task object, which takes more memory than a tiny sample, so their number is capped.
        length = min(self.window_length(self._memory), 1 << 16)
        return ReadAheadLimits(cut, self._prepare_run, self._threads_for(cut.block_length), length, self._memory)

    def _choose_length(self, wanted: Array, own_share: bool) -> int:
        """How many samples a block should have, given the first indices of the order. 0 means to fetch no blocks."""
        length = longest_dense_block(wanted, len(self), self.block_length)
        if self._fits and not own_share and length * self.sample_size < _EFFICIENT_BLOCK_BYTES:
            return max(self.block_length, 2 * power_of_two_within(len(self) // _MOST_BLOCKS))
        return length if length * self.sample_size >= _SMALLEST_BLOCK_BYTES else 0

    def _block_policy(self, length: int) -> ReadAheadLimits:
        window_length = min(self.window_length(self._share), length * _MOST_BLOCKS // 2)
        cut = RunLimits(length, whole_blocks=True)
        return ReadAheadLimits(cut, self._prepare_block, self._threads_for(length), window_length, self._share)

    def _threads_for(self, length: int) -> int:
        return max(2, min(self._bytes_in_flight // (length * self.sample_size), MOST_REQUESTS))

    def _prepare_block(self, run: Runs) -> PendingRead:
        size = 0 if self._fits else int(run.counts[0]) * self.sample_size
        if self._cache.is_failing:  # The block will be held in memory, so scale its size to that smaller budget.
            size = int(run.counts[0]) * self.sample_size * self._share // self._memory
        return PendingRead(size, partial(self._block, run))

    def _block(self, run: Runs) -> Piece:
        return self._blocks.get(_key(run), partial(self._fetcher.block, self, run), keeps=lambda piece: piece.is_cached)

    def _prepare_run(self, run: Runs) -> PendingRead:
        piece = self._fetcher.locate(self, run)
        return PendingRead(piece.data_size + len(piece.rows), partial(self._filled, piece))

    def _filled(self, piece: Piece) -> Piece:
        self._fetcher.fill(self, piece)
        return piece

    def _unannounced_sample(self, index: int) -> StoredSample:
        """A sample that no epoch has read ahead. Its whole block is fetched if the rest is likely to be used."""
        is_in_sequence, self._last_index = 0 <= index - self._last_index <= 1, index
        indices = np.array([index], np.int64)
        if (self._fits and not self._cache.is_failing) or is_in_sequence:
            run = whole_blocks(self, indices, self.block_length)
            piece = self._last_block.get(_key(run), partial(self._block, run))
        else:
            piece = self._filled(self._fetcher.locate(self, Runs(indices, np.ones(1, np.int64))))
        return piece.sample(self, 0, index)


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
