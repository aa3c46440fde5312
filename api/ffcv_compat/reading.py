"""FFCV's `Reader`, which describes a dataset, and the classes of `ffcv.traversal_order`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..dataset_format.access.opening import DatasetSource, open_storage
from ..dataset_format.common.arguments import checked_indices
from ..dataset_format.common.memory import Array
from ..dataset_format.read.storage import Storage
from ..fields import RGBImageField
from ..fields.base import Field
from ..fields.image.field import ImageField
from ..fields.registry import load_field
from ..loader.order.options import make_schedule
from ..loader.order.orders import OrderOption, Population
from .decoders import ffcv_image_records
from .helpers import ARG_TYPE

__all__ = ["QuasiRandom", "Random", "Reader", "Sequential", "TraversalOrder"]


class Reader:
    """What a dataset holds: `num_samples`, `num_fields`, `field_names`, each field in `handlers`, and `metadata`."""

    #: FFCV's default. Stoker's files have no pages, so the number describes nothing in them.
    page_size = 1 << 23

    def __init__(self, fname: DatasetSource, custom_handlers: Mapping[str, Any] | None = None) -> None:
        self._describe(fname, open_storage(fname), custom_handlers)

    def _describe(self, fname: DatasetSource, storage: Storage, custom_handlers: Mapping[str, Any] | None) -> None:
        self._fname, self._storage = fname, storage
        self.field_names = list(storage.description.field_names)
        self.num_samples, self.num_fields = len(storage), len(self.field_names)
        # FFCV ignores a class that is given for a field which the file lacks.
        given = {name: kind for name, kind in (custom_handlers or {}).items() if name in self.field_names}
        self._custom_fields: dict[str, Any] = {name: _Padding(kind) for name, kind in given.items()}
        self.handlers: dict[str, Field] = {}
        for number, name in enumerate(self.field_names):
            field = load_field(storage, number, self._custom_fields)
            if type(field) is ImageField and not field.is_deep:
                field = RGBImageField(mode=field.mode)
            self.handlers[name] = field

    @property
    def file_name(self) -> DatasetSource:
        return self._fname

    @cached_property
    def metadata(self) -> Array:
        """A row for each sample, with the fields' records under "f0", "f1" and so on."""
        columns = [
            ffcv_image_records(self._storage.records(n)) if isinstance(field, ImageField) else self._storage.records(n)
            for n, field in enumerate(self.handlers.values())
        ]
        row_type = np.dtype([(f"f{n}", column.dtype, column.shape[1:]) for n, column in enumerate(columns)], align=True)
        rows = np.zeros(self.num_samples, row_type)
        for number, column in enumerate(columns):
            rows[f"f{number}"] = column
        rows.flags.writeable = False
        return rows

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return self.metadata.dtype


class _Padding:
    """Wraps a user's field class so that `from_binary` gets 1024 bytes, as it always does in FFCV."""

    def __init__(self, kind: type[Field]) -> None:
        self._kind = kind

    def from_binary(self, binary: Array) -> Field:
        return self._kind.from_binary(np.pad(binary, (0, max(ARG_TYPE.itemsize - len(binary), 0))))


class TraversalOrder(ABC):
    """An order of a user's own. Give its class as a loader's `order`, or assign one to `loader.traversal_order`."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.indices, self.seed = loader, loader.indices, loader.seed
        self.distributed, self.sampler = loader.distributed, None

    @abstractmethod
    def sample_order(self, epoch: int) -> Sequence[int] | Array:
        """The indices of an epoch's samples, for this rank."""


class StockOrder(TraversalOrder):
    """The base of the orders that FFCV provides. Each gives the sequence of one of Stoker's `OrderOption`s."""

    _option: ClassVar[Any]

    def sample_order(self, epoch: int) -> Array:
        rank_slice = self.loader._own_rank_slice()._replace(batch_size=1 << 14, drop_last=False)
        remaining = make_schedule(self._population(), self._option, None, None, rank_slice).remaining(
            self.seed, epoch, 0, rank_slice
        )
        return np.concatenate([np.empty(0, np.int64), *(share.indices for share in remaining.batches)])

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
