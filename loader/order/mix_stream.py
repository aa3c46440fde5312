"""The endless stream of a mixture's samples, which epochs are cut from.

A source's *draws* are numbered from 0 for the whole run. With `n` samples, the draws from 0 to `n - 1` are its first
*pass*, which has each sample once, the next `n` are its second pass, and so on. Which sample a draw is depends only on
the seed and the source, and not on the weights or the other sources. So a `Cursor`, which says what draws have been
made, lets any other weights go on without repeating or skipping a sample.

A stream starts at a cursor and has fixed weights. Its positions are called *times*, to tell them from an epoch's.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.read.blocks import power_of_two_within
from ...pipeline.jit.draws import derive_key, random_bits
from ...pipeline.jit.kernels import brief_kernel, inline, kernel
from ...pipeline.simd.scalars import i64
from .mixture import LISTING_KEY, SourceMixture
from .orders import Draw, permuted

# The quasi-random order follows from these numbers, so saved states depend on them. A source is cut into at least this
# many runs, so that a window takes a small part of it.
_FEWEST_RUNS = 1024
# The most samples in a run, and the most that a lane has in a window; the quasi-random stream below defines these
# terms. Every rank computes whole windows, so a larger number would cost each of them time and memory.
_LONGEST_RUN = 128
# The number of lanes is three times a power of two, so that the usual numbers of ranks divide it.
_FEWEST_LANES, _MOST_LANES, _SAMPLES_PER_LANE = 384, 3072, 256
# A window is transposed in strips of this many lanes, which stay in the CPU's cache.
_LANES_AT_ONCE = 32

#: A cursor as compiled code takes it: its members, and where each source's waiting draws start.
_CursorArrays: TypeAlias = tuple[Array, Array, Array, Array]


@dataclass(frozen=True, eq=False)
class Cursor:
    """How far each source has come: all of its draws below `drawn` have been delivered, apart from those that wait.

    Draws wait only in the orders that rearrange the stream: those with buckets, and the quasi-random one.
    """

    drawn: Array
    #: The number of each source's waiting draws.
    num_waiting: Array
    #: The waiting draws, by source and then in rising order.
    waiting: Array

    @classmethod
    def at_start(cls, num_sources: int) -> Self:
        return cls(np.zeros(num_sources, np.int64), np.zeros(num_sources, np.int64), np.zeros(0, np.int64))

    @classmethod
    def of(cls, drawn: Array, sources: Array, waiting: Array) -> Self:
        """A cursor from waiting draws in any order, and the source of each."""
        return cls(drawn, np.bincount(sources, minlength=len(drawn)), waiting[np.lexsort((waiting, sources))])

    def draws(self, sources: Array, turns: Array) -> Array:
        """The draw that each turn of a source makes after this cursor."""
        _draw_each(self.arrays(), sources, draws := turns.copy())
        return draws

    def arrays(self) -> _CursorArrays:
        return self.drawn, self.num_waiting, self.waiting, self._firsts()

    def after(self, turns: Array, sources: Array, draws: Array) -> Cursor:
        """The cursor after each source has had a number of turns, of which the `draws` of `sources` were held back."""
        owners = self._owners()
        still = np.arange(len(owners)) - self._firsts()[owners] >= turns[owners]
        drawn = self.drawn + np.maximum(turns - self.num_waiting, 0)
        return Cursor.of(drawn, np.append(owners[still], sources), np.append(self.waiting[still], draws))

    def moved(self, places: Array, num_sources: int) -> Cursor:
        """This cursor in a mixture that has its sources at `places`. Any others are at their start."""
        drawn, num_waiting = np.zeros((2, num_sources), np.int64)
        drawn[places], num_waiting[places] = self.drawn, self.num_waiting
        return Cursor(drawn, num_waiting, self.waiting[np.argsort(places[self._owners()], kind="stable")])

    def _firsts(self) -> Array:
        return np.asarray(np.cumsum(self.num_waiting) - self.num_waiting)

    def _owners(self) -> Array:
        return np.repeat(np.arange(len(self.drawn)), self.num_waiting)


class SequentialStream:
    """Each pass goes through its source as stored. From the start, this is the mixture's listing."""

    name = "sequential"
    keeps_to_blocks = False
    #: The number of times that are computed together, or None if each is computed by itself.
    window: int | None = None

    def __init__(self, mixture: SourceMixture, seed: int, start: Cursor) -> None:
        self.mixture, self.start = mixture, start
        # Each stream has turns of its own. Otherwise a run whose weights change at every step would see only the first
        # few turns of one sequence, and a rare source might never have one.
        self._key = self._turns_key(seed, sum(start.drawn.tolist()) - len(start.waiting))

    def at(self, times: Array) -> Draw:
        """The samples at these times. A sample's occurrence is the number of its pass, so it is augmented afresh."""
        sources, draws = self._draws(times)
        passes, places = np.divmod(draws, self.mixture.lengths[sources])
        return Draw(self.mixture.index_of(sources, self._samples(sources, passes, places), passes), passes)

    def cursor(self, time: int, held_back: Array) -> Cursor:
        """The cursor when the samples before `time` have been delivered, apart from those at the times `held_back`."""
        return self.start.after(self.mixture.turns.counts_before(time, self._key), *self._draws(held_back))

    def _turns_key(self, seed: int, delivered: int) -> int:
        return derive_key("listing", delivered) if delivered else LISTING_KEY

    def _draws(self, times: Array) -> tuple[Array, Array]:
        sources, turns = self.mixture.turns.at(times, self._key)
        return sources, self.start.draws(sources, turns)

    def _samples(self, sources: Array, passes: Array, places: Array) -> Array:
        """The sample at each place in a pass through a source."""
        return places


class RandomStream(SequentialStream):
    """Each pass is another uniform shuffle of its source."""

    name = "random"

    def __init__(self, mixture: SourceMixture, seed: int, start: Cursor) -> None:
        super().__init__(mixture, seed, start)
        self._keys = np.array([derive_key("source", seed, identity) for identity in mixture.identities], np.uint64)
        self._run_lengths = np.ones(len(mixture.sources), np.int64)

    def _turns_key(self, seed: int, delivered: int) -> int:
        return derive_key("turns", seed, delivered)

    def _samples(self, sources: Array, passes: Array, places: Array) -> Array:
        _shuffle(self.mixture.lengths, self._run_lengths, self._keys, sources, passes, places)
        return places


class _DealtWindow(NamedTuple):
    number: int
    sources: Array
    #: A time makes the draw of its source's turn `turn_offsets[source] + table[lane, row]`.
    turn_offsets: Array
    table: Array


class QuasiRandomStream(RandomStream):
    """Each pass is a shuffle of runs of consecutive samples, which are read in blocks.

    Taking a pass in order would fill a batch from a few runs, and spread each run over all ranks. So the stream is cut
    into windows, and the draws that a source makes in a window are dealt anew to the times at which it makes them. A
    *lane* is every `lanes`-th time of a window. Each lane gets consecutive draws, and so do the lanes of one rank
    together, if the number of ranks divides that of the lanes. Neighbours in the stream then come from unrelated runs.
    """

    name = "quasi-random"
    keeps_to_blocks = True

    def __init__(self, mixture: SourceMixture, seed: int, start: Cursor) -> None:
        super().__init__(mixture, seed, start)
        longest = [min(each.length // _FEWEST_RUNS, each.block_length, _LONGEST_RUN) for each in mixture.sources]
        self._run_lengths = np.array([power_of_two_within(length) for length in longest], np.int64)
        self._lanes = _lanes_by_rank(sum(source.length for source in mixture.sources))
        self.window: int = len(self._lanes) * min(2 * int(self._run_lengths.max()), _LONGEST_RUN)
        self._latest: _DealtWindow | None = None

    def cursor(self, time: int, held_back: Array) -> Cursor:
        stop = time + -time % self.window
        return super().cursor(stop, np.append(held_back, np.arange(time, stop)))

    def _draws(self, times: Array) -> tuple[Array, Array]:
        sources, turns = np.empty_like(times), np.empty_like(times)
        windows, within = np.divmod(times, self.window)
        for number in np.unique(windows).tolist():
            own, window = windows == number, self._window(number)
            rows, lanes = np.divmod(within[own], len(self._lanes))
            sources[own] = window.sources[within[own]]
            turns[own] = window.turn_offsets[sources[own]] + window.table[lanes, rows]
        return sources, self.start.draws(sources, turns)

    def _window(self, number: int) -> _DealtWindow:
        latest = self._latest  # Another thread may replace it, when it saves a state.
        if latest is None or latest.number != number:
            self._latest = latest = self._deal_window(number)
        return latest

    def _deal_window(self, number: int) -> _DealtWindow:
        turns, ends = self.mixture.turns, (number * self.window, (number + 1) * self.window)
        before, after = (turns.counts_before(time, self._key) for time in ends)
        firsts = np.cumsum(after - before) - (after - before)
        table = np.empty((len(self._lanes), self.window // len(self._lanes)), np.int32)
        window = _DealtWindow(number, turns.between(*ends, self._key), before - firsts, table)
        _deal_to_lanes(self._lanes, self.mixture.lengths, self.start.arrays(), firsts, *window[1:])
        return window

    def _samples(self, sources: Array, passes: Array, places: Array) -> Array:
        samples = super()._samples(sources, passes, places)
        for number, stored_order in self.mixture.stored_orders().items():
            own = sources == number
            samples[own] = stored_order[samples[own]]
        return samples


def _lanes_by_rank(num_samples: int) -> Array:
    """The lanes of a mixture, in an order that has those of any one rank in at most three stretches.

    Numbers that leave the same remainder on division by a power of two are neighbours when they are sorted by their
    lowest bit, then by the next, and so on.
    """
    count = min(_FEWEST_LANES * power_of_two_within(num_samples // (_FEWEST_LANES * _SAMPLES_PER_LANE)), _MOST_LANES)
    lanes, bits = np.arange(count), (count // 3).bit_length() - 1
    return np.lexsort([*(lanes >> bit & 1 for bit in reversed(range(bits))), lanes % 3])


@brief_kernel
def _shuffle(lengths: Array, run_lengths: Array, keys: Array, sources: Array, passes: Array, places: Array) -> None:
    """Turn each place in a pass into its sample, in place. Whole runs move, and each starts at a random sample."""
    for i in range(len(places)):
        length, run_length = lengths[sources[i]], run_lengths[sources[i]]
        key = random_bits(keys[sources[i]], passes[i])
        # The last run is short and is not shuffled. This rotation makes it come at another time in each pass.
        place = (places[i] + i64(random_bits(key, 0) >> np.uint64(2)) % length) % length
        run, runs = place // run_length, length // run_length
        if run < runs:
            offset = i64(random_bits(random_bits(key, 1), run) >> np.uint64(2))
            place = permuted(run, runs, random_bits(key, 2)) * run_length + (place + offset) % run_length
        places[i] = place


@inline
def _draw(cursor: _CursorArrays, source: int, turn: int) -> int:
    """The draw that a turn of a source makes after a cursor. Waiting draws come first."""
    drawn, num_waiting, waiting, firsts = cursor
    beyond = turn - num_waiting[source]
    return int(drawn[source] + beyond if beyond >= 0 else waiting[firsts[source] + turn])


@brief_kernel
def _draw_each(cursor: _CursorArrays, sources: Array, turns: Array) -> None:
    for i in range(len(turns)):
        turns[i] = _draw(cursor, sources[i], turns[i])


@kernel
def _deal_to_lanes(
    lanes: Array,
    lengths: Array,
    cursor: _CursorArrays,
    firsts: Array,
    sources: Array,
    turn_offsets: Array,
    table: Array,
) -> None:
    """Fill a window's table, so that the draws of each pass through a source rise lane by lane.

    A draw stays within its pass, so that no sample is repeated before its source is used up. This is a counting sort:
    a source's turns take the slots from `firsts` on, and each pass then hands its slots out in turn. The table is by
    lane and row, so that a lane lies together in memory.
    """
    pass_at, next_slot, rows = np.empty(len(sources), np.int32), np.empty(len(sources), np.int32), table.shape[1]
    filled, pass_start, pass_end = firsts.copy(), np.empty_like(firsts), np.zeros_like(firsts)
    for time in range(len(sources)):
        source = sources[time]
        slot = filled[source]
        filled[source], draw = slot + 1, _draw(cursor, source, slot + turn_offsets[source])
        if draw >= pass_end[source]:
            pass_start[source], pass_end[source] = slot, (draw // lengths[source] + 1) * lengths[source]
            next_slot[slot] = slot
        pass_at[time] = pass_start[source]  # A pass is known by its first slot.
    for first in range(0, len(lanes), _LANES_AT_ONCE):
        for row in range(rows):
            for lane in range(first, first + _LANES_AT_ONCE):
                table[lane, row] = pass_at[row * len(lanes) + lane]
    for lane in lanes:
        for row in range(rows):
            own_pass = table[lane, row]
            table[lane, row] = next_slot[own_pass]
            next_slot[own_pass] += 1
