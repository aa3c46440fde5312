"""Which source of a mixture takes each position, so that the weights hold in every stretch.

The sources are the leaves of a binary tree. Each node deals its positions to its two children: it cuts them into
*strata* of equal length, one for each turn of the lighter child, and that child takes one position of each stratum.
So neither child is ever a whole turn ahead of its share, and any position is found without those before it.

The position within a stratum is random. If it were fixed, two sources of equal weight would alternate, and each of two
ranks would see only one of them.

The tree is Huffman's, in which weights grow at least like the Fibonacci numbers from a leaf to the root. The errors of
all nodes above a source therefore add up to less than 1 + 1 + 1/2 + 1/3 + 1/5 + ... < 3.4 turns.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count
from typing import TypeAlias

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import Key, random_bits
from ...pipeline.jit.kernels import brief_kernel, inline, kernel
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, span_of

#: Each part's weight, and None if it is a source, or the weights of its own parts if it is itself a mixture.
Weights: TypeAlias = tuple[tuple[float, "Weights | None"], ...]

#: The least share that a part may have of its mixture, unless it has none.
LEAST_SHARE = 1e-9
# A node's lighter child takes TURNS of every PERIOD positions. Two such numbers must multiply within 63 bits.
_LONGEST_PERIOD = 2**31 - 1
# The columns of the tree's table. It has a row for each source, and then for each node, children before parents.
_TURNS, _PERIOD, _LIGHTER, _HEAVIER, _PARENT = range(5)
_NONE = -1


class Turns:
    """An endless sequence of sources, numbered in the order in which `weights` lists them. Each `key` gives another."""

    def __init__(self, weights: Weights) -> None:
        #: The fraction of all positions that each source takes.
        self.shares = np.array(list(_shares(weights, 1.0)))
        rows = [[0, 0, _NONE, _NONE, _NONE] for _ in self.shares]
        self._root = _grow(weights, rows, count())
        self._tree = np.array(rows, np.int64)

    def at(self, positions: Array, key: int) -> tuple[Array, Array]:
        """The source at each position, and the number of turns that it has had before."""
        turns = np.array(positions, np.int64)
        sources = np.empty_like(turns)
        _deal(self._tree, self._root, np.uint64(key), turns, sources)
        return sources, turns

    def between(self, start: int, stop: int, key: int) -> tuple[Array, Array]:
        """As `at`, for all positions of a stretch."""
        sources, turns = np.empty((2, stop - start), np.int64)
        scratch = np.empty((2, stop - start), np.int32), np.zeros(stop - start, np.uint8)
        counts = self._counts(start, key), self._counts(stop, key)
        _deal_stretch(self._tree, np.uint64(key), *counts, *scratch, sources, turns)
        return sources, turns

    def position_of(self, sources: Array, turns: Array, key: int) -> Array:
        """The inverse of `at`. The sources must have a weight."""
        positions = np.array(turns, np.int64)
        _climb(self._tree, np.uint64(key), np.array(sources, np.int64), positions)
        return positions

    def counts_before(self, position: int, key: int) -> Array:
        """The number of turns that each source has before a position."""
        return self._counts(position, key)[: len(self.shares)]

    def _counts(self, position: int, key: int) -> Array:
        counts = np.zeros(len(self._tree), np.int64)
        counts[self._root] = position
        _count(self._tree, np.uint64(key), counts)
        return counts


def _shares(weights: Weights, whole: float) -> Iterator[float]:
    total = math.fsum(weight for weight, _ in weights)
    for weight, inner in weights:
        share = whole * (weight / total)
        yield from [share] if inner is None else _shares(inner, share)


def _grow(weights: Weights, rows: list[list[int]], sources: Iterator[int]) -> int:
    """Add the nodes of a mixture to `rows`, and return its root. A part of weight 0 is not joined to the others."""
    roots = [next(sources) if inner is None else _grow(inner, rows, sources) for _, inner in weights]
    total = math.fsum(weight for weight, _ in weights)
    heap = [(round(weight / total * 2**60), root) for (weight, _), root in zip(weights, roots, strict=True) if weight]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, lighter), (heavy, heavier) = heapq.heappop(heap), heapq.heappop(heap)
        # This also undoes the rounding of floats, so that 0.7 and 0.3 give exactly 7 and 3 of every 10.
        share = Fraction(light, light + heavy).limit_denominator(_LONGEST_PERIOD)
        rows[lighter][_PARENT] = rows[heavier][_PARENT] = len(rows)
        heapq.heappush(heap, (light + heavy, len(rows)))
        rows.append([share.numerator, share.denominator, lighter, heavier, _NONE])
    return heap[0][1]


@inline
def _place_in_stratum(node_key: Key, turn: int, length: int) -> int:
    return int(i64(random_bits(node_key, turn) >> np.uint64(33)) * length >> 31)


@inline
def _lighter_turn(tree: Array, node: int, key: Key, turn: int) -> int:
    """The position, among a node's own, of a turn of its lighter child."""
    turns, period = tree[node, _TURNS], tree[node, _PERIOD]
    periods, stratum = divmod(turn, turns)
    first, stop = stratum * period // turns, (stratum + 1) * period // turns
    return int(periods * period + first + _place_in_stratum(random_bits(key, node), turn, stop - first))


@inline
def _stratum_of(number: int, turns: int, period: int) -> int:
    """The stratum that holds a number, if every `period` numbers are cut into `turns` strata."""
    periods, within = divmod(number, period)
    return periods * turns + ((within + 1) * turns - 1) // period


@brief_kernel
def _deal(tree: Array, root: int, key: Key, positions: Array, sources: Array) -> None:
    """Turn each position into the number of its turn, in place, on the way from the root down to its source."""
    for i in range(len(positions)):
        node, position = root, positions[i]
        while tree[node, _LIGHTER] != _NONE:
            stratum = _stratum_of(position, tree[node, _TURNS], tree[node, _PERIOD])
            taken = _lighter_turn(tree, node, key, stratum)
            if position == taken:
                node, position = tree[node, _LIGHTER], stratum
            else:
                node, position = tree[node, _HEAVIER], position - stratum - (position > taken)
        sources[i], positions[i] = node, position


@inline
def _mark_lighter_turns(tree: Array, node: int, key: Key, start: int, stop: int, marks: Span, offset: int) -> None:
    """Set `marks[_lighter_turn(...) - offset]` for a range of turns. Each stratum follows from the last, undivided."""
    turns, period, node_key = tree[node, _TURNS], tree[node, _PERIOD], random_bits(key, node)
    least_length, extra = divmod(period, turns)
    periods, stratum = divmod(start, turns)
    first, remainder = divmod(stratum * period, turns)
    first += periods * period - offset
    for turn in range(start, stop):
        is_longer = remainder + extra >= turns
        remainder += extra - turns * is_longer
        marks[first + _place_in_stratum(node_key, turn, least_length + is_longer)] = 1
        first += least_length + is_longer


@kernel
def _deal_stretch(
    tree: Array, key: Key, starts: Array, stops: Array, scratch: Array, marks: Array, sources: Array, turns: Array
) -> None:
    """Deal a stretch node by node, given each node's count of positions at the stretch's start and at its stop.

    The positions of each node are kept together in `places`, from `firsts[node]` on, and those of its heavier child
    are moved to the front. No step depends on the one before it, so this is several times as fast as `_deal`.
    """
    places, lighter_places, is_lighter = span_of(scratch[0]), span_of(scratch[1]), span_of(marks)
    firsts = np.zeros(len(tree), np.int64)
    for place in range(len(places)):
        places[place] = place
    for node in range(len(tree) - 1, -1, -1):
        first, size, lighter = firsts[node], stops[node] - starts[node], tree[node, _LIGHTER]
        if lighter == _NONE:
            for i in range(size):
                span_of(sources)[places[first + i]] = node
            continue
        _mark_lighter_turns(tree, node, key, starts[lighter], stops[lighter], is_lighter, starts[node])
        taken = 0
        for i in range(size):  # Writing each place to both lists avoids a branch that cannot be predicted.
            place, is_taken = places[first + i], is_lighter[i]
            lighter_places[taken], places[first + i - taken], is_lighter[i] = place, place, 0
            taken += is_taken
        firsts[tree[node, _HEAVIER]], firsts[lighter] = first, first + size - taken
        for i in range(taken):
            places[first + size - taken + i] = lighter_places[i]
    for i in range(len(sources)):
        turns[i] = starts[sources[i]]
        starts[sources[i]] += 1


@brief_kernel
def _climb(tree: Array, key: Key, sources: Array, turns: Array) -> None:
    """Turn the number of each turn into its position, in place, on the way from its source up to the root."""
    for i in range(len(turns)):
        child, turn = sources[i], turns[i]
        while tree[child, _PARENT] != _NONE:
            node = tree[child, _PARENT]
            if child == tree[node, _LIGHTER]:
                turn = _lighter_turn(tree, node, key, turn)
            else:
                stratum = _stratum_of(turn, tree[node, _TURNS], tree[node, _PERIOD] - tree[node, _TURNS])
                turn += stratum + (turn + stratum >= _lighter_turn(tree, node, key, stratum))
            child = node
        turns[i] = turn


@brief_kernel
def _count(tree: Array, key: Key, counts: Array) -> None:
    """Divide each node's count of positions between its children."""
    for node in range(len(tree) - 1, -1, -1):
        if tree[node, _LIGHTER] != _NONE:
            stratum = _stratum_of(counts[node], tree[node, _TURNS], tree[node, _PERIOD])
            lighter = stratum + (counts[node] > _lighter_turn(tree, node, key, stratum))
            counts[tree[node, _LIGHTER]], counts[tree[node, _HEAVIER]] = lighter, counts[node] - lighter
