"""Which samples an epoch has, and in which order."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ..dataset_format.errors import UsageError
from ..dataset_format.layout import Array
from ..pipeline.draws import derive_key
from .permutation import permute


class OrderOption(Enum):
    """The order of an epoch's samples."""

    #: As stored, or as `indices` lists them.
    SEQUENTIAL = auto()
    #: A uniform shuffle that depends only on the seed and the epoch.
    RANDOM = auto()


class Draw(NamedTuple):
    """Samples of an epoch. A sample's occurrence tells its repeats apart, so each gets its own randomness."""

    indices: Array
    occurrences: Array


def parse_order(order: OrderOption | str) -> OrderOption:
    if isinstance(order, str) and order.upper() in OrderOption.__members__:
        return OrderOption[order.upper()]
    if not isinstance(order, OrderOption):
        raise UsageError(f"order must be one of {', '.join(map(str, OrderOption))}; got {order!r}")
    return order


class Order:
    """An order of a dataset's samples, or of those in `indices`."""

    def __init__(self, option: OrderOption, seed: int, num_samples: int, indices: Array | None) -> None:
        self._option, self._seed = option, seed
        self._subset = None if indices is None else Draw(indices, count_occurrences(indices))
        self._length = num_samples if indices is None else len(indices)

    def __len__(self) -> int:
        return self._length

    def batches(self, epoch: int, batch_size: int, num_batches: int) -> Iterator[Draw]:
        key = derive_key("order", self._seed, epoch)
        for start in range(0, num_batches * batch_size, batch_size):
            positions = np.arange(start, min(start + batch_size, self._length), dtype=np.int64)
            if self._option is OrderOption.RANDOM:
                positions = permute(positions, self._length, key)
            if self._subset is None:
                yield Draw(positions, np.zeros(len(positions), np.int64))
            else:
                yield Draw(self._subset.indices[positions], self._subset.occurrences[positions])


def count_occurrences(indices: Array) -> Array:
    """For each position, how often its index came before."""
    order = np.argsort(indices, kind="stable")
    in_order, occurrences = indices[order], np.empty(len(indices), np.int64)
    occurrences[order] = np.arange(len(indices)) - np.searchsorted(in_order, in_order)
    return occurrences
