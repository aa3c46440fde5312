"""From an epoch's global order to one rank's batches.

Rank `r` takes every `world_size`-th position, from `start + r` on. So after any number of steps the
ranks together have consumed a prefix of the order, and one number says where any other set of ranks,
with any batch size, must go on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import derive_key
from .orders import Arrangement, Draw, Order

#: The position after an epoch's last step.
FINISHED = -1
# Most NumPy calls release the GIL, which is slow to win back from a busy training loop. So positions are turned
# into samples for many batches at a time.
_SAMPLES_AT_ONCE = 1 << 14
# To give all ranks equal steps, an epoch is padded by starting a second lap of its order. The lap's number goes into
# the occurrence from this bit on, so that a padding sample is augmented differently from its first copy.
LAP_BITS = 48


class RankSlice(NamedTuple):
    """Which positions of an epoch's order one rank takes, and how it groups them into batches."""

    batch_size: int
    rank: int
    world_size: int
    pad: bool
    drop_last: bool

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    def terms(self) -> dict[str, Any]:
        """The settings that must be the same on all ranks, by name."""
        return {name: value for name, value in self._asdict().items() if name != "rank"}

    def positions(self, start: int, stop: int) -> range:
        """This rank's share of the positions from `start` to `stop`. Those at or beyond `stop` are padding."""
        share, rest = divmod(max(stop - start, 0), self.world_size)
        share += bool(rest) if self.pad else self.rank < rest and not self.drop_last
        share -= share % self.batch_size if self.drop_last else 0
        return range(start + self.rank, start + self.rank + share * self.world_size, self.world_size)

    def num_steps(self, start: int, stop: int) -> int:
        return -(-len(self.positions(start, stop)) // self.batch_size)

    def with_positions(self, draws: Iterator[Draw], start: int, stop: int) -> Iterator[RankBatch]:
        """Add to each batch the position that its step reaches. All ranks agree on it, even if some stop early."""
        last, size = self._replace(rank=0).num_steps(start, stop), self.step_size
        for step, draw in enumerate(draws, 1):
            yield RankBatch(draw.indices, draw.occurrences, FINISHED if step == last else start + step * size)


class RankBatch(NamedTuple):
    """One rank's batch of one step."""

    indices: Array
    occurrences: Array
    #: The position in the order after this step.
    reached: int
    #: The (height, width) of the step's images, if the order has buckets.
    bucket: tuple[int, int] | None = None


class RemainingBatches(NamedTuple):
    """The rest of one epoch, for one rank."""

    batches: Iterator[RankBatch]
    num_steps: int | None
    largest_batch: int
    #: Turns any random number into the index of one of the epoch's samples, to stand in for a damaged sample.
    spare: Callable[[int], int]
    #: A digest of this epoch's order, if it comes from a user's sampler. The seed and the epoch need not decide such an
    #: order, so a saved state holds the digest, and resuming compares it. A schedule may also keep notes here, which
    #: it gets back when the epoch is resumed, and may then extend.
    check: str = ""


class Schedule(Protocol):
    """Gives a loader the batches of each epoch, from one of Stoker's orders or from a user's sampler."""

    #: A saved state fits only a schedule of the same name.
    name: str
    #: Whether each rank reads only its own blocks of the file.
    keeps_to_blocks: bool
    #: The (height, width) of each bucket, if the schedule gives each step a size.
    buckets: Sequence[tuple[int, int]]

    def terms(self) -> dict[str, Any]:
        """The settings that must be the same on all ranks, by name."""

    def position_after(self, seed: int, epoch: int, steps: int, rank_slice: RankSlice) -> int:
        """The position that all ranks together reach in an epoch's first `steps` steps."""

    def num_steps(self, rank_slice: RankSlice) -> int: ...

    def remaining(self, seed: int, epoch: int, start: int, rank_slice: RankSlice, check: str = "") -> RemainingBatches:
        """An epoch's batches from the position `start` on. `check` is that of the batches before it."""


class OrderSchedule:
    """The schedule of one of Stoker's own orders."""

    buckets: Sequence[tuple[int, int]] = ()

    def __init__(self, order: Order) -> None:
        self._order, self.name = order, f"{order.name}, of {order.population}"
        self.keeps_to_blocks = order.keeps_to_blocks

    def terms(self) -> dict[str, Any]:
        return {"order": self.name}

    def position_after(self, seed: int, epoch: int, steps: int, rank_slice: RankSlice) -> int:
        return steps * rank_slice.step_size

    def num_steps(self, rank_slice: RankSlice) -> int:
        return rank_slice.num_steps(0, self._order.length)

    def remaining(self, seed: int, epoch: int, start: int, rank_slice: RankSlice, check: str = "") -> RemainingBatches:
        return remaining_batches(
            self._order.arrange(derive_key("order", seed, epoch)), self._order.length, start, rank_slice
        )


def remaining_batches(
    arrangement: Arrangement, length: int, start: int, rank_slice: RankSlice, window: int | None = None
) -> RemainingBatches:
    """`window` is for an arrangement that computes that many positions together, also those of other ranks."""
    samples = _SAMPLES_AT_ONCE if window is None else min(window // rank_slice.world_size, _SAMPLES_AT_ONCE)
    draws = _batches(arrangement, length, rank_slice.positions(start, length), rank_slice.batch_size, samples)
    return RemainingBatches(
        batches=rank_slice.with_positions(draws, start, length),
        num_steps=rank_slice.num_steps(start, length),
        largest_batch=min(rank_slice.batch_size, length),
        spare=lambda number: int(arrangement(np.array([number % length], np.int64)).indices[0]),
    )


def _batches(arrangement: Arrangement, length: int, positions: range, batch_size: int, samples: int) -> Iterator[Draw]:
    at_once = batch_size * max(samples // batch_size, 1)
    for first in range(0, len(positions), at_once):
        some = positions[first : first + at_once]
        array = np.arange(some.start, some.stop, some.step, dtype=np.int64)
        if some[-1] < length:
            indices, occurrences = arrangement(array)
        else:
            indices, occurrences = arrangement(array % length)
            occurrences = occurrences + (array // length << LAP_BITS)
        for start in range(0, len(some), batch_size):
            yield Draw(indices[start : start + batch_size], occurrences[start : start + batch_size])
