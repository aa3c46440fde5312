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
        self.tree = np.array(rows, np.int64)

    def at(self, positions: Array, key: int) -> tuple[Array, Array]:
        """The source at each position, and the number of turns that it has had before."""
        turns = np.array(positions, np.int64)
        sources = np.empty_like(turns)
        _deal(self.tree, self._root, np.uint64(key), turns, sources)
        return sources, turns

    def between(self, start: int, stop: int, key: int) -> Array:
        """The source at each position of a stretch."""
        layers, marks = np.empty((2, stop - start), np.int32), np.empty(stop - start, np.uint8)
        _deal_stretch(self.tree, np.uint64(key), self._counts(start, key), self._counts(stop, key), layers, marks)
        return np.asarray(layers[0])

    def position_of(self, sources: Array, turns: Array, key: int) -> Array:
        """The inverse of `at`. The sources must have a weight."""
        positions = np.array(turns, np.int64)
        _climb(self.tree, np.uint64(key), np.array(sources, np.int64), positions)
        return positions

    def counts_before(self, position: int, key: int) -> Array:
        """The number of turns that each source has before a position."""
        return self._counts(position, key)[: len(self.shares)]

    def _counts(self, position: int, key: int) -> Array:
        counts = np.zeros(len(self.tree), np.int64)
        counts[self._root] = position
        _count(self.tree, np.uint64(key), counts)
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
def _deal_stretch(tree: Array, key: Key, starts: Array, stops: Array, layers: Array, marks: Array) -> None:
    """Put a stretch's sources into `layers[0]`, given each node's count of positions at its start and at its stop.

    Each node merges its children's sequences of sources, as in a merge sort. Its own lies from `firsts[node]` on, in
    the layer that theirs are not in. No division is needed, so this is many times as fast as `_deal`.
    """
    sizes, firsts, layer_of = stops - starts, np.zeros(len(tree), np.int64), np.zeros(len(tree), np.int64)
    for node in range(len(tree) - 1, -1, -1):
        lighter, heavier = tree[node, _LIGHTER], tree[node, _HEAVIER]
        if lighter != _NONE:
            firsts[lighter], firsts[heavier] = firsts[node], firsts[node] + sizes[lighter]
            layer_of[lighter] = layer_of[heavier] = 1 - layer_of[node]
    is_lighter = span_of(marks)
    for node in range(len(tree)):
        merged, children = span_of(layers[layer_of[node]]), span_of(layers[1 - layer_of[node]])
        first, size, lighter = firsts[node], sizes[node], tree[node, _LIGHTER]
        if lighter == _NONE:
            for i in range(size):
                merged[first + i] = node
            continue
        for i in range(size):
            is_lighter[i] = 0
        _mark_lighter_turns(tree, node, key, starts[lighter], stops[lighter], is_lighter, starts[node])
        next_lighter, next_heavier = first, first + sizes[lighter]
        for i in range(size):  # Choosing by arithmetic avoids a branch that cannot be predicted.
            mark = is_lighter[i]
            merged[first + i] = children[next_heavier ^ (next_heavier ^ next_lighter) & -mark]
            next_lighter, next_heavier = next_lighter + mark, next_heavier + 1 - mark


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
