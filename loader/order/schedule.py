"""From an epoch's global order to one rank's batches.

Rank `r` takes every `world_size`-th position, from `start + r` on. So after any number of steps the
ranks together have consumed a prefix of the order, and one number says where any other set of ranks,
with any batch size, must go on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import derive_key
from .orders import Arrangement, Draw, Order

#: The position after an epoch's last step.
FINISHED = -1
# NumPy gives up the GIL at most calls, so positions are turned into samples many batches at a time.
_SAMPLES_AT_ONCE = 1 << 14
# Padding goes round the order again. Its occurrences lie above all others, so it is augmented afresh.
LAP_BITS = 48


class RankSlice(NamedTuple):
    """How one rank takes its batches from an order."""

    batch_size: int
    rank: int
    world_size: int
    pad: bool
    drop_last: bool

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    def terms(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        return {name: value for name, value in self._asdict().items() if name != "rank"}

    def positions(self, start: int, stop: int) -> range:
        """Those of this rank. Padding lies at or beyond `stop`."""
        share, rest = divmod(max(stop - start, 0), self.world_size)
        share += bool(rest) if self.pad else self.rank < rest and not self.drop_last
        share -= share % self.batch_size if self.drop_last else 0
        return range(start + self.rank, start + self.rank + share * self.world_size, self.world_size)

    def num_steps(self, start: int, stop: int) -> int:
        return -(-len(self.positions(start, stop)) // self.batch_size)

    def shares(self, draws: Iterator[Draw], start: int, stop: int) -> Iterator[RankBatch]:
        """Each with the position after its step, which is the same on all ranks, even if some lack the last step."""
        last, size = self._replace(rank=0).num_steps(start, stop), self.step_size
        for step, draw in enumerate(draws, 1):
            yield RankBatch(draw.indices, draw.occurrences, FINISHED if step == last else start + step * size)


class RankBatch(NamedTuple):
    """One rank's batch of one step."""

    indices: Array
    occurrences: Array
    #: The position in the order after this step.
    reached: int


class RemainingBatches(NamedTuple):
    """The rest of one epoch, for one rank."""

    batches: Iterator[RankBatch]
    num_steps: int | None
    largest_batch: int
    #: For any large number, the index of one of the epoch's samples. It stands in for a damaged one.
    spare: Callable[[int], int]
    #: Tells this epoch's order from others, where seed and epoch cannot be trusted to.
    check: str = ""


class Schedule(Protocol):
    """A loader's epochs."""

    #: A saved state fits only a schedule of the same name.
    name: str
    #: Whether each rank keeps to blocks of its own.
    keeps_to_blocks: bool

    def terms(self) -> dict[str, Any]:
        """What all ranks must agree on."""

    def num_steps(self, cut: RankSlice) -> int: ...

    def route(self, seed: int, epoch: int, start: int, cut: RankSlice) -> RemainingBatches: ...


class OrderSchedule:
    def __init__(self, order: Order) -> None:
        self._order, self.name = order, f"{order.name}, of {order.population}"
        self.keeps_to_blocks = order.keeps_to_blocks

    def terms(self) -> dict[str, Any]:
        return {"order": self.name}

    def num_steps(self, cut: RankSlice) -> int:
        return cut.num_steps(0, self._order.length)

    def route(self, seed: int, epoch: int, start: int, cut: RankSlice) -> RemainingBatches:
        return route_through(self._order.arrange(derive_key("order", seed, epoch)), self._order.length, start, cut)


def route_through(arrangement: Arrangement, length: int, start: int, cut: RankSlice) -> RemainingBatches:
    draws = _batches(arrangement, length, cut.positions(start, length), cut.batch_size)
    return RemainingBatches(
        batches=cut.shares(draws, start, length),
        num_steps=cut.num_steps(start, length),
        largest_batch=min(cut.batch_size, length),
        spare=lambda number: int(arrangement(np.array([number % length], np.int64)).indices[0]),
    )


def _batches(arrangement: Arrangement, length: int, positions: range, batch_size: int) -> Iterator[Draw]:
    at_once = batch_size * max(_SAMPLES_AT_ONCE // batch_size, 1)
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
