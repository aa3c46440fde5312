"""A mixture's epochs in buckets, by length or by aspect ratio.

Both rearrange the random stream only nearby, so the weights still hold over stretches of some steps, and few samples
have been overtaken at any time. A saved state lists those, which lets the rest be cut into steps of another size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import format_size
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import derive_key
from .aspect_buckets import fewest_taken, warn_of_small_buckets
from .mix_schedule import BegunEpoch, MixSchedule, no_times
from .mix_stream import RandomStream
from .mixture import SourceMixture
from .orders import Draw, fingerprint, permute
from .schedule import FINISHED, LAP_BITS, RankBatch, RankSlice, RemainingBatches, remaining_batches

# An epoch's samples are sorted into aspect buckets this many at a time, to bound the memory that it takes.
_POSITIONS_AT_ONCE = 1 << 18
# Planning an epoch of aspect buckets takes about this much memory for each sample. A small weight can make the default
# epoch far longer than anyone meant, so past some length the user must ask for it.
_BYTES_TO_PLAN, _LONGEST_DEFAULT_EPOCH = 40, 1 << 30


class LengthMixSchedule(MixSchedule):
    """Sorts each pool of consecutive positions by length, cuts it into steps, and shuffles those."""

    def __init__(
        self,
        mixture: SourceMixture,
        num_samples: int | None,
        field: str,
        lengths_of: Callable[[Array], Array],
        pool: int,
    ) -> None:
        super().__init__(mixture, num_samples, RandomStream)
        self._lengths_of, self._pool = lengths_of, pool
        self.name = f"bucketed by {field!r}, of a mixture"

    def terms(self) -> dict[str, Any]:
        return super().terms() | {"pool": self._pool}

    def _cut(self, length: int, rank_slice: RankSlice) -> str:
        return f"{length} samples in pools of {self._pool} steps of {rank_slice.step_size}"

    def _held_back(self, seed: int, begun: BegunEpoch, position: int) -> Array:
        base, pool_size = begun.placement.base, self._pool * begun.rank_slice.step_size
        reached = max(position, begun.placement.backlog_end)
        stop = max(min(reached + (base - reached) % pool_size, self._sorted_end(begun)), reached)
        return self._rearranger(seed, begun)(np.arange(position, stop))

    def _batches(self, seed: int, begun: BegunEpoch, start: int) -> RemainingBatches:
        stream, rearrange = self._stream(seed, begun.placement), self._rearranger(seed, begun)

        def arrangement(positions: Array) -> Draw:
            return stream.at(begun.placement.times(rearrange(positions)))

        pool_size = self._pool * begun.rank_slice.step_size
        return remaining_batches(arrangement, begun.stop, start, begun.rank_slice, pool_size)

    def _sorted_end(self, begun: BegunEpoch) -> int:
        """A short last step stays unsorted, so that the next epoch can start anywhere in it."""
        return begun.length - (begun.length - begun.placement.base) % begun.rank_slice.step_size

    def _rearranger(self, seed: int, begun: BegunEpoch) -> Callable[[Array], Array]:
        """A function that gives, for positions in the epoch, those that their samples had before they were sorted."""
        placement, step_size, end = begun.placement, begun.rank_slice.step_size, self._sorted_end(begun)
        stream, pool_size = self._stream(seed, placement), self._pool * step_size

        @lru_cache(1)
        def sorted_pool(first: int) -> Array:
            positions = np.arange(first, min(first + pool_size, end))
            lengths = self._lengths_of(stream.at(placement.times(positions)).indices)
            steps = positions[np.argsort(lengths, kind="stable")].reshape(-1, step_size)
            key = derive_key("pool", seed, placement.origin, first)
            return steps[permute(np.arange(len(steps)), len(steps), key)].reshape(-1)

        def rearrange(positions: Array) -> Array:
            result, firsts = positions.copy(), positions - (positions - placement.base) % pool_size
            is_sorted = positions < end
            for first in np.unique(firsts[is_sorted]).tolist():
                own = is_sorted & (firsts == first)
                result[own] = sorted_pool(first)[positions[own] - first]
            return result

        return rearrange


class _BucketSteps(NamedTuple):
    """An epoch's steps, from its placement's `base` on."""

    buckets: Array
    counts: Array
    #: The position after each step.
    ends: Array
    #: The positions that the samples of all steps had before they were sorted into buckets.
    positions: Array


class AspectMixSchedule(MixSchedule):
    """Samples wait in their bucket until it has enough for a step. Short steps empty the buckets at an epoch's end."""

    def __init__(
        self,
        mixture: SourceMixture,
        num_samples: int | None,
        field: str,
        buckets_of: Callable[[Array], Array],
        buckets: Sequence[tuple[int, int]],
    ) -> None:
        super().__init__(mixture, num_samples, RandomStream)
        if num_samples is None and mixture.length > _LONGEST_DEFAULT_EPOCH:
            raise UsageError(
                f"an epoch that uses up every source of this mixture has {mixture.length:,} samples, and sorting them "
                f"into aspect buckets would take {format_size(_BYTES_TO_PLAN * mixture.length)} on each rank. Give Mix "
                "num_samples= for shorter epochs; each source goes on from one epoch to the next"
            )
        self._buckets_of, self.buckets = buckets_of, buckets
        self._buckets_digest = fingerprint(np.array(buckets, "<i8"))
        self.name = f"aspect buckets by {field!r}, of a mixture"
        self._latest: tuple[tuple[Any, ...], _BucketSteps] | None = None

    def terms(self) -> dict[str, Any]:
        return super().terms() | {"buckets": self._buckets_digest}

    def position_after(self, seed: int, epoch: int, steps: int, rank_slice: RankSlice) -> int:
        every = self._steps(seed, self._begin(epoch, 0, rank_slice))
        ends = every.ends[every.counts >= fewest_taken(rank_slice._replace(rank=0))]
        return int(ends[steps - 1]) if steps <= len(ends) else self._length

    def num_steps(self, rank_slice: RankSlice, seed: int = 0, epoch: int = 0) -> int:
        """The number of short steps, and so of all steps, differs a little from epoch to epoch."""
        counts = self._steps(seed, self._begin(epoch, 0, rank_slice)).counts
        return int(np.count_nonzero(counts >= fewest_taken(rank_slice)))

    def _stop(self, start: int, length: int, rank_slice: RankSlice) -> int:
        """Each short step is padded or dropped by itself, so an epoch always takes its own length from the stream."""
        return max(start, length)

    def _cut(self, length: int, rank_slice: RankSlice) -> str:
        return f"{length} samples in the buckets {self._buckets_digest} in steps of {rank_slice.step_size}"

    def _held_back(self, seed: int, begun: BegunEpoch, position: int) -> Array:
        if position >= begun.length:
            return no_times()
        delivered, rest = np.split(self._steps(seed, begun).positions, [position - begun.placement.base])
        return np.asarray(rest[rest <= delivered.max(initial=begun.placement.backlog_end - 1)])

    def _batches(self, seed: int, begun: BegunEpoch, start: int) -> RemainingBatches:
        placement, rank_slice = begun.placement, begun.rank_slice
        steps, stream = self._steps(seed, begun), self._stream(seed, placement)
        if not placement.base:  # Otherwise the steps are only those of the rest of the epoch.
            sizes = np.bincount(steps.buckets, steps.counts).astype(np.int64)
            warn_of_small_buckets(self.buckets, sizes, rank_slice, "all samples of some shapes out of an epoch")
        own = np.flatnonzero((steps.ends > start) & (steps.counts >= fewest_taken(rank_slice)))
        last_end = steps.ends[steps.counts >= fewest_taken(rank_slice._replace(rank=0))].max(initial=0)

        def batches() -> Iterator[RankBatch]:
            for step in own:
                count, end = int(steps.counts[step]), int(steps.ends[step])
                laps, places = np.divmod(np.array(rank_slice._replace(drop_last=False).positions(0, count)), count)
                indices, passes = stream.at(placement.times(steps.positions[end - count - placement.base + places]))
                reached = FINISHED if end == last_end else end
                yield RankBatch(indices, passes + (laps << LAP_BITS), reached, self.buckets[steps.buckets[step]])

        return RemainingBatches(batches(), len(own), min(rank_slice.batch_size, begun.length), self._spare)

    def _steps(self, seed: int, begun: BegunEpoch) -> _BucketSteps:
        """The latest result is kept, since finding it takes a pass over the epoch, and each saved state needs it."""
        placement, step_size, latest = begun.placement, begun.rank_slice.step_size, self._latest
        key = seed, placement.cursor, placement.origin, placement.base, placement.backlog.tobytes(), begun[1:]
        if latest is None or latest[0] != key:
            stream, bucket_at = self._stream(seed, placement), np.empty(begun.stop - placement.base, np.int16)
            for first in range(0, len(bucket_at), _POSITIONS_AT_ONCE):
                some = np.arange(first, min(first + _POSITIONS_AT_ONCE, len(bucket_at)))
                bucket_at[some] = self._buckets_of(stream.at(placement.times(placement.base + some)).indices)
            self._latest = latest = key, _fill_steps(bucket_at, step_size, placement.base)
        return latest[1]


def _fill_steps(bucket_at: Array, step_size: int, base: int) -> _BucketSteps:
    """Cut the positions from `base` on into steps, given the bucket of each."""
    by_bucket, sizes = np.argsort(bucket_at, kind="stable"), np.bincount(bucket_at)
    steps_in, bucket_ends = -(-sizes // step_size), np.cumsum(sizes)
    buckets = np.repeat(np.arange(len(sizes)), steps_in)
    numbers = np.arange(len(buckets)) - (np.cumsum(steps_in) - steps_in)[buckets]
    firsts = (bucket_ends - sizes)[buckets] + numbers * step_size
    counts = np.minimum(bucket_ends[buckets] - firsts, step_size)
    # Whole steps come as they fill up. The shortest come last, since some ranks may have no batch in them.
    order = np.lexsort((by_bucket[firsts + counts - 1], -counts))
    firsts, counts = firsts[order], counts[order]
    ends = np.cumsum(counts)
    places = np.repeat(firsts - (ends - counts), counts)
    places += np.arange(len(places))
    return _BucketSteps(buckets[order], counts, base + ends, base + by_bucket[places])
