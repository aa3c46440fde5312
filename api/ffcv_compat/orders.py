"""`ffcv.traversal_order`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..dataset_format.indices import checked_indices
from ..dataset_format.layout import Array
from ..loader.orders import OrderOption, Population
from ..loader.scheduling import make_schedule

if TYPE_CHECKING:
    from .loading import Loader

__all__ = ["QuasiRandom", "Random", "Sequential", "TraversalOrder"]


class TraversalOrder(ABC):
    """An order of a user's own. Give its class as a loader's `order`, or assign one to `loader.traversal_order`."""

    def __init__(self, loader: Loader) -> None:
        self.loader, self.indices, self.seed = loader, loader.indices, loader.seed
        self.distributed, self.sampler = loader.distributed, None

    @abstractmethod
    def sample_order(self, epoch: int) -> Sequence[int] | Array:
        """The indices of an epoch's samples, for this rank."""


class StockOrder(TraversalOrder):
    _option: ClassVar[Any]

    def sample_order(self, epoch: int) -> Array:
        cut = self.loader._rank_cut()._replace(batch_size=1 << 14, drop_last=False)
        route = make_schedule(self._population(), self._option, None, None, cut).route(self.seed, epoch, 0, cut)
        return np.concatenate([np.empty(0, np.int64), *(share.indices for share in route.batches)])

    def _population(self) -> Population:
        storage = self.loader._storage
        indices = checked_indices(self.indices, len(storage))
        return Population(storage, None if np.array_equal(indices, np.arange(len(storage))) else indices)


class Sequential(StockOrder):
    """`OrderOption.SEQUENTIAL`."""

    _option = OrderOption.SEQUENTIAL


class Random(StockOrder):
    """`OrderOption.RANDOM`."""

    _option = OrderOption.RANDOM


class QuasiRandom(StockOrder):
    """`OrderOption.QUASI_RANDOM`."""

    _option = OrderOption.QUASI_RANDOM


STOCK_ORDERS = {kind._option: kind for kind in (Sequential, Random, QuasiRandom)}


class OrderSampler:
    """A `TraversalOrder` as a torch sampler. It asks once for each epoch, since an order may keep state."""

    def __init__(self, order: TraversalOrder, epoch: int) -> None:
        self.order, self._epoch = order, epoch
        self._indices: list[int] | None = None

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._indices = epoch, None

    def __len__(self) -> int:
        return len(self._listed())

    def __iter__(self) -> Iterator[int]:
        return iter(self._listed())

    def _listed(self) -> list[int]:
        if self._indices is None:
            self._indices = list(np.asarray(self.order.sample_order(self._epoch)).tolist())
        return self._indices
