"""Which samples an epoch has, and in which order. An order is the same on every rank.

A random permutation that is computed, not stored: any position costs the same, at any length.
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
from ...pipeline.jit.kernels import brief_kernel, inline
from ...pipeline.simd.scalars import i64

# A Feistel network on a few bits needs many rounds and a domain of some size to look uniform.
_ROUNDS = 8
_FEWEST_BITS = 8


def permute(positions: Array, length: int, key: int) -> Array:
    """Where the permutation of `range(length)` that `key` names takes each position."""
    result = np.array(positions, np.int64)
    _permute_in_place(result, length, max((length - 1).bit_length(), _FEWEST_BITS), np.uint64(key))
    return result


@inline
def _encrypt(value: int, bits: int, key: Key) -> int:
    """A bijection on integers of `bits` bits."""
    low_bits = bits // 2
    for round_number in range(_ROUNDS):
        low, high, high_bits = value & (1 << low_bits) - 1, value >> low_bits, bits - low_bits
        noise = i64(random_bits(key, low * _ROUNDS + round_number))
        value, low_bits = low << high_bits | (high + noise) & (1 << high_bits) - 1, high_bits
    return value


@brief_kernel
def _permute_in_place(positions: Array, length: int, bits: int, key: Key) -> None:
    for i in range(len(positions)):
        value = _encrypt(positions[i], bits, key)
        while value >= length:  # Its cycle leads back into the range.
            value = _encrypt(value, bits, key)
        positions[i] = value


class OrderOption(Enum):
    """The order of an epoch's samples. Each depends only on the seed and the epoch."""

    #: As stored, or as `indices` lists them.
    SEQUENTIAL = auto()
    #: A uniform shuffle.
    RANDOM = auto()
    #: A shuffle that reads the file in blocks, for data that is larger than memory or remote.
    QUASI_RANDOM = auto()


class Draw(NamedTuple):
    """Samples of an epoch. A sample's occurrence tells its repeats apart, so each gets its own randomness."""

    indices: Array
    occurrences: Array

    def at(self, where: Array | slice) -> Draw:
        return Draw(self.indices[where], self.occurrences[where])


#: The samples at some positions of one epoch.
Arrangement: TypeAlias = Callable[[Array], Draw]


class Population:
    """The samples that a loader may use: the whole dataset, or those in `indices`. They are its members."""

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
        """From a value for each sample of the dataset, one for each member."""
        return values if self.indices is None else values[self.indices]


class Order(ABC):
    """An order that can be computed at any position, so that ranks and resumed runs skip for free."""

    #: With the population, it tells orders apart: a saved state fits only an order of the same name.
    name: str
    keeps_to_blocks = False

    def __init__(self, population: Population, length: int | None = None) -> None:
        self.population = population
        self.length = len(population) if length is None else length

    @abstractmethod
    def arrange(self, key: int) -> Arrangement:
        """The epoch that `key` names."""


class SequentialOrder(Order):
    name = "sequential"

    def arrange(self, key: int) -> Arrangement:
        return self.population.draw


class RandomOrder(Order):
    name = "random"

    def arrange(self, key: int) -> Arrangement:
        return lambda positions: self.population.draw(permute(positions, self.length, key))


def count_occurrences(indices: Array) -> Array:
    """For each position, how often its index came before."""
    order = np.argsort(indices, kind="stable")
    in_order, occurrences = indices[order], np.empty(len(indices), np.int64)
    occurrences[order] = np.arange(len(indices)) - np.searchsorted(in_order, in_order)
    return occurrences


def fingerprint(values: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()[:16]
