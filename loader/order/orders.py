"""Which samples an epoch has, and in which order. An order is the same on every rank.

Orders are computed and not stored: the sample at any position can be found without those before it. So a rank
or a resumed run skips ahead at no cost, and memory does not grow with the dataset.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.read.storage import Storage
from ...pipeline.jit.draws import Key, random_bits
from ...pipeline.jit.kernels import brief_kernel, compile_for, inline
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import cast, span_of, stack_span

# A Feistel network on a few bits needs many rounds and a domain of some size to look uniform.
_ROUNDS = 8
_FEWEST_BITS = 8
_TOGETHER_BYTES = 8 * 256


def permute(positions: Array, length: int, key: int) -> Array:
    """The values at `positions` of a random permutation of `range(length)`. Each `key` gives another permutation."""
    result = np.array(positions, np.int64)
    _permute_in_place(result, length, np.uint64(key))
    return result


def load_permutation() -> None:
    """Ask for the kernel of `permute` ahead of its first call, so that it can be compiled beside others."""
    compile_for(_permute_in_place, np.zeros(1, np.int64), 1, np.uint64(0))


@inline
def _domain_bits(length: int) -> int:
    bits = _FEWEST_BITS
    while (length - 1) >> bits > 0:
        bits += 1
    return bits


@inline
def _feistel_round(value: int, bits: int, key: Key, round_number: int) -> int:
    """One round of a Feistel network. All rounds together map the integers of `bits` bits onto themselves."""
    low_bits = (bits + round_number % 2) // 2
    low, high, high_bits = value & (1 << low_bits) - 1, value >> low_bits, bits - low_bits
    noise = i64(random_bits(key, low * _ROUNDS + round_number))
    return low << high_bits | (high + noise) & (1 << high_bits) - 1


@inline
def permuted(position: int, length: int, key: Key) -> int:
    """`permute` for one position, in compiled code."""
    bits = _domain_bits(length)
    while True:
        for round_number in range(_ROUNDS):
            position = _feistel_round(position, bits, key, round_number)
        if position < length:  # Otherwise, encrypting again leads back into the range in the end ("cycle walking").
            return position


@brief_kernel
def _permute_in_place(positions: Array, length: int, key: Key) -> None:
    """Like `permuted` for each position. Taking many through a round together lets the CPU overlap their work."""
    bits, values, unfinished = _domain_bits(length), span_of(positions), cast(stack_span(_TOGETHER_BYTES), np.int64)
    for start in range(0, len(values), len(unfinished)):
        count = min(len(unfinished), len(values) - start)
        for n in range(count):
            unfinished[n] = start + n
        while count:
            for round_number in range(_ROUNDS):
                for n in range(count):
                    values[unfinished[n]] = _feistel_round(values[unfinished[n]], bits, key, round_number)
            kept = 0
            for n in range(count):
                unfinished[kept] = unfinished[n]
                kept += values[unfinished[n]] >= length
            count = kept


class OrderOption(Enum):
    """The order of an epoch's samples. Each depends only on the seed and the epoch."""

    #: As stored, or as `indices` lists them.
    SEQUENTIAL = auto()
    #: A uniform shuffle.
    RANDOM = auto()
    #: A shuffle that reads the file in blocks, for data that is larger than memory or remote.
    QUASI_RANDOM = auto()


class Draw(NamedTuple):
    """Some of an epoch's samples.

    A sample can come several times in an epoch. Each time it has another number in `occurrences`, which goes
    into its random key, so that each copy is augmented differently.
    """

    indices: Array
    occurrences: Array

    def at(self, where: Array | slice) -> Draw:
        return Draw(self.indices[where], self.occurrences[where])


#: One epoch's order, as a function from an array of positions to the samples at those positions.
Arrangement: TypeAlias = Callable[[Array], Draw]


class Population:
    """The samples that a loader may use: the whole dataset, or those in `indices`.

    Orders work with *members*: the numbers from 0 to `len(population) - 1`. `draw` turns them into sample indices.
    """

    def __init__(self, storage: Storage, indices: Array | None) -> None:
        self.storage, self.indices = storage, indices
        self._subset = None if indices is None else Draw(indices, count_occurrences(indices))

    def __len__(self) -> int:
        return len(self.storage if self.indices is None else self.indices)

    def __str__(self) -> str:
        return "all samples" if self.indices is None else f"{len(self)} indices ({fingerprint(self.indices)})"

    def all_indices(self) -> Array:
        return np.arange(len(self)) if self.indices is None else self.indices.copy()

    def draw(self, members: Array) -> Draw:
        return Draw(members, np.zeros(len(members), np.int64)) if self._subset is None else self._subset.at(members)

    def select(self, values: Array) -> Array:
        """Given a value for each sample of the dataset, keep those of the samples that are in use."""
        return values if self.indices is None else values[self.indices]


class Order(ABC):
    """A rule that arranges a population anew for each epoch."""

    #: Describes the order and its settings. It goes into saved states, which fit only an order of the same name.
    name: str
    #: Whether the order reads the file in blocks, so that each rank needs only a part of the file.
    keeps_to_blocks = False

    def __init__(self, population: Population, length: int | None = None) -> None:
        self.population = population
        self.length = len(population) if length is None else length

    @abstractmethod
    def arrange(self, key: int) -> Arrangement:
        """The order of one epoch. `key` is a random key made from the seed and the epoch's number."""


class SequentialOrder(Order):
    name = "sequential"

    def arrange(self, key: int) -> Arrangement:
        return self.population.draw


class RandomOrder(Order):
    name = "random"

    def arrange(self, key: int) -> Arrangement:
        return lambda positions: self.population.draw(permute(positions, self.length, key))


def count_occurrences(indices: Array) -> Array:
    """For each entry of `indices`, the number of earlier entries that have the same value."""
    if (indices[1:] > indices[:-1]).all():  # As a filter gives them. Sorting would take several times their memory.
        return np.zeros(len(indices), np.int64)
    order = np.argsort(indices, kind="stable")
    in_order, occurrences = indices[order], np.empty(len(indices), np.int64)
    occurrences[order] = np.arange(len(indices)) - np.searchsorted(in_order, in_order)
    return occurrences


def fingerprint(values: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()[:16]
