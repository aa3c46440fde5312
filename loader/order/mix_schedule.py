"""The epochs of a mixture, which are consecutive pieces of its stream.

An epoch starts where the one before it stopped. So padding takes the stream's next samples and not repeated ones, and
what `drop_last` leaves out starts the next epoch. Where an epoch lies therefore depends on the ranks and batch sizes
that earlier ones had, and on changes of the weights. A saved state holds all that matters of this as a `Bookmark`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from .mix_stream import Cursor, SequentialStream
from .mixture import SourceMixture
from .orders import Draw, fingerprint
from .schedule import RankSlice, RemainingBatches, remaining_batches

# The places of this many epochs are remembered, for iterators that still run and for `set_epoch` to go back to.
_EPOCHS_KEPT = 100


def no_times() -> Array:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class EpochPlacement:
    """Where an epoch lies in the stream that starts at `cursor`."""

    cursor: Cursor
    #: The time of the epoch's position 0. It is negative if the stream started within the epoch.
    origin: int
    #: The position from which buckets cut the epoch into steps: 0, or where it was resumed with other settings.
    base: int = 0
    #: The times of the samples that buckets had held back by then. They take the positions from `base` on.
    backlog: Array = field(default_factory=no_times)

    @property
    def backlog_end(self) -> int:
        return self.base + len(self.backlog)

    def times(self, positions: Array) -> Array:
        times = self.origin + positions
        if len(self.backlog):
            is_late = positions < self.backlog_end
            times[is_late] = self.backlog[positions[is_late] - self.base]
        return times


class Bookmark(NamedTuple):
    """A place in a run, with what is needed to go on from it under the same settings and under others."""

    epoch: int
    position: int
    #: The length of the epoch.
    length: int
    #: A digest of the sources and their weights. While it stays the same, the stream goes on.
    weights: str
    #: The settings by which buckets cut the epoch into steps. While they stay the same too, so does `placement`.
    cut: str
    placement: EpochPlacement
    #: The times of the samples that buckets have held back. They are the backlog if the epoch is cut anew.
    held_back: Array
    #: Where the stream starts if the weights have changed.
    cursor: Cursor


class BegunEpoch(NamedTuple):
    placement: EpochPlacement
    length: int
    #: The position at which it ends: its length, with padding added or a short step dropped.
    stop: int
    rank_slice: RankSlice


class MixSchedule:
    """Gives each rank its batches of a mixture. Its subclasses rearrange them into buckets."""

    buckets: Sequence[tuple[int, int]] = ()
    #: Where the run was last restored or set back to, or else its start, and the epochs that have begun since then.
    _bookmark: Bookmark
    _begun: dict[int, BegunEpoch]

    def __init__(self, mixture: SourceMixture, num_samples: int | None, stream_type: type[SequentialStream]) -> None:
        self.mixture, self._num_samples, self._stream_type = mixture, num_samples, stream_type
        self._length = num_samples or mixture.length
        self.name = f"{stream_type.name}, of a mixture"
        self.keeps_to_blocks = stream_type.keeps_to_blocks
        self._weights = fingerprint(np.frombuffer(ascii((mixture.identities, mixture.weights)).encode(), np.uint8))
        start = Cursor.at_start(len(mixture.sources))
        self.start_from(Bookmark(0, 0, self._length, self._weights, "", EpochPlacement(start, 0), no_times(), start))

    def terms(self) -> dict[str, Any]:
        return {"order": self.name, "epoch's length": self._length}

    def position_after(self, seed: int, epoch: int, steps: int, rank_slice: RankSlice) -> int:
        return steps * rank_slice.step_size

    def num_steps(self, rank_slice: RankSlice, seed: int = 0, epoch: int = 0) -> int:
        return rank_slice.num_steps(0, self._length)

    def remaining(self, seed: int, epoch: int, start: int, rank_slice: RankSlice, check: str = "") -> RemainingBatches:
        if epoch < self._bookmark.epoch:
            # This epoch may start at a change of weights, as the bookmark's does. That one must then come after it.
            self._bookmark = self.bookmark(seed, epoch, 0, rank_slice)
        begun, before = self._begin(epoch, start, rank_slice), self._begun.get(epoch)
        # Each epoch starts where the one before it ends. If this one's end has changed, later ones must be forgotten.
        if before is None or _end_of(before) != _end_of(begun):
            self._begun = {number: each for number, each in self._begun.items() if 0 < epoch - number < _EPOCHS_KEPT}
        self._begun[epoch] = begun
        return self._batches(seed, begun, start)._replace(spare=self._spare)

    def bookmark(self, seed: int, epoch: int, position: int, rank_slice: RankSlice) -> Bookmark:
        """`rank_slice` is used only if the epoch has not begun."""
        is_new = position == 0 or epoch not in self._begun
        begun = self._begin(epoch, position, rank_slice) if is_new else self._begun[epoch]
        held_back = np.sort(begun.placement.times(self._held_back(seed, begun, position))) if position else no_times()
        time = begun.placement.origin + position + len(held_back)
        cursor = self._stream(seed, begun.placement).cursor(time, held_back)
        cut = self._cut(begun.length, begun.rank_slice)
        return Bookmark(epoch, position, begun.length, self._weights, cut, begun.placement, held_back, cursor)

    def start_from(self, bookmark: Bookmark, begun: dict[int, BegunEpoch] | None = None) -> None:
        self._bookmark, self._begun = bookmark, dict(begun or {})

    def snapshot(self) -> tuple[Bookmark, dict[int, BegunEpoch]]:
        """The arguments of `start_from` that make another schedule do what this one would."""
        return self._bookmark, dict(self._begun)

    def _begin(self, epoch: int, start: int, rank_slice: RankSlice) -> BegunEpoch:
        """Place an epoch in the stream, counting from the nearest whose place is known. This changes nothing."""
        if (epoch, start) == self._bookmark[:2]:
            return self._resume(rank_slice)
        known = {self._bookmark.epoch: self._resume(rank_slice), **self._begun}
        nearest = max((number for number in known if number <= epoch), default=min(known))
        whole, placement = self._stop(0, self._length, rank_slice), known[nearest].placement
        origin = placement.origin + (epoch - nearest) * whole
        if nearest < epoch:
            origin += known[nearest].stop - whole
        # An epoch from before the stream started, when the weights were others, starts with the stream.
        return BegunEpoch(EpochPlacement(placement.cursor, max(origin, 0)), self._length, whole, rank_slice)

    def _resume(self, rank_slice: RankSlice) -> BegunEpoch:
        bookmark, position = self._bookmark, self._bookmark.position
        # The default length follows the weights. New ones must not end, or prolong, the epoch that is under way.
        length = bookmark.length if position and self._num_samples is None else self._length
        stop = self._stop(position, length, rank_slice)
        if bookmark.weights != self._weights or position + len(bookmark.held_back) > stop:
            placement = EpochPlacement(bookmark.cursor, -position, position)
        elif bookmark.cut != self._cut(length, rank_slice):
            placement = replace(bookmark.placement, base=position, backlog=bookmark.held_back)
        else:
            placement = bookmark.placement
        return BegunEpoch(placement, length, stop, rank_slice)

    def _stream(self, seed: int, placement: EpochPlacement) -> SequentialStream:
        return self._stream_type(self.mixture, seed, placement.cursor)

    def _spare(self, number: int) -> int:
        return number % self.mixture.length

    def _stop(self, start: int, length: int, rank_slice: RankSlice) -> int:
        """The position at which an epoch ends, if the ranks take it from `start` on."""
        if rank_slice.pad or rank_slice.drop_last:
            return start + len(rank_slice.positions(start, length)) * rank_slice.world_size
        return max(start, length)

    def _cut(self, length: int, rank_slice: RankSlice) -> str:
        return ""

    def _held_back(self, seed: int, begun: BegunEpoch, position: int) -> Array:
        """The positions that later ones have overtaken, when `position` samples have been delivered.

        Together with those that were delivered, they must be all positions up to some point.
        """
        return no_times()

    def _batches(self, seed: int, begun: BegunEpoch, start: int) -> RemainingBatches:
        stream = self._stream(seed, begun.placement)

        def arrangement(positions: Array) -> Draw:
            return stream.at(begun.placement.times(positions))

        return remaining_batches(arrangement, begun.stop, start, begun.rank_slice, stream.window)


def _end_of(begun: BegunEpoch) -> tuple[Cursor, int]:
    return begun.placement.cursor, begun.placement.origin + begun.stop
