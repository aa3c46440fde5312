"""`ffcv.loader.Loader`: Stoker's loader with FFCV's defaults and attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..dataset_format.access.opening import DatasetSource, open_storage
from ..dataset_format.common.errors import UsageError
from ..dataset_format.common.memory import Array
from ..fields.base import Field
from ..fields.image.field import ImageField
from ..fields.scalar_fields import ScalarField
from ..loader import loader
from ..loader.epoch import EpochIterator
from ..loader.order.options import make_schedule
from ..loader.order.orders import OrderOption
from ..loader.order.schedule import RankSlice
from ..loader.order.torch_samplers import SamplerSchedule
from ..pipeline.operation import Operation, PipelineSpec
from ..pipeline.transforms.tensors import ToTensor
from .decoders import for_image_field
from .reading import STOCK_ORDERS, OrderSampler, Reader, StockOrder, TraversalOrder

__all__ = ["DEFAULT_OS_CACHE", "DEFAULT_PROCESS_CACHE", "ORDER_MAP", "ORDER_TYPE", "EpochIterator", "Loader"]

#: What `order` takes, for annotations, and the class behind each option.
ORDER_TYPE = TraversalOrder | OrderOption
ORDER_MAP = STOCK_ORDERS
DEFAULT_OS_CACHE, DEFAULT_PROCESS_CACHE = True, 0


class Loader(loader.Loader):
    """`stoker.Loader` with FFCV's defaults and attributes. It also takes Stoker's keyword arguments."""

    _REBUILT = (*loader.Loader._REBUILT, "reader", "_sampler")
    _sampler: OrderSampler | None = None

    def __init__(
        self,
        fname: DatasetSource,
        batch_size: int,
        num_workers: int = -1,
        os_cache: bool = True,
        order: Any = OrderOption.SEQUENTIAL,
        distributed: bool = False,
        seed: int | None = None,
        indices: Sequence[int] | Array | None = None,
        pipelines: Mapping[str, Any] | None = None,
        custom_fields: Mapping[str, type[Field]] | None = None,
        drop_last: bool = True,
        batches_ahead: int = 3,
        recompile: bool = False,
        **options: Any,
    ) -> None:
        if seed is None and distributed:
            seed = 0
        elif seed is None and options.get("world_size") is None:  # FFCV's scripts rely on `np.random.seed`.
            seed = int(np.random.randint(2**31 - 1))
        reader = Reader.__new__(Reader)
        remote = {name: options[name] for name in ("cache_size", "cache_dir", "storage_options") if name in options}
        reader._describe(fname, open_storage(fname, **remote), custom_fields)
        specs = _specs(reader.handlers, pipelines or {})
        is_own_order = isinstance(order, type) and issubclass(order, TraversalOrder)
        super().__init__(
            fname,
            batch_size,
            num_workers if num_workers > 0 else -1,
            bool(os_cache),
            OrderOption.SEQUENTIAL if is_own_order else order,
            bool(distributed),
            seed,
            indices,
            _with_fitting_decoders(reader.handlers, specs),
            reader._custom_fields,
            drop_last,
            batches_ahead,
            bool(recompile),
            **options,
        )
        self.distributed, self.recompile = distributed, recompile
        self.pipeline_specs = {name: spec for name, spec in specs.items() if spec is not None}
        self.field_name_to_f_ix = {name: number for number, name in enumerate(reader.field_names)}
        if is_own_order:
            self.traversal_order = order(self)

    @cached_property
    def reader(self) -> Reader:
        """What the dataset holds."""
        reader = Reader.__new__(Reader)
        reader._describe(self.fname, self._storage, self._arguments["custom_fields"])
        return reader

    @cached_property
    def traversal_order(self) -> TraversalOrder:
        """It may be replaced, and its `indices` changed, between epochs."""
        if self._arguments["order"] not in STOCK_ORDERS or isinstance(self._schedule, SamplerSchedule):
            raise UsageError("only a loader whose order is an OrderOption has a traversal_order")
        return STOCK_ORDERS[self._arguments["order"]](self)

    @property
    def indices(self) -> Array:
        """The samples that epochs are made from. They may be replaced between epochs."""
        order = vars(self).get("traversal_order")
        return super().indices if order is None else np.asarray(getattr(order, "indices", super().indices))

    @indices.setter
    def indices(self, indices: Array) -> None:
        self.traversal_order.indices = np.array(indices)

    @cached_property
    def first_traversal_order(self) -> Sequence[int] | Array:
        """This rank's indices in epoch 0."""
        return self.traversal_order.sample_order(0)

    def next_traversal_order(self) -> Sequence[int] | Array:
        """This rank's indices in the next epoch."""
        return self.traversal_order.sample_order(self.next_epoch)

    def generate_code(self) -> None:
        """Make users' operations generate and compile their code anew, once."""
        self._batch_maker._planner._generated.clear()
        self._plan()

    def filter(self, field_name: str, condition: Callable[[Any], Any]) -> Self:
        self._follow_traversal_order()
        filtered = super().filter(field_name, condition)
        if self._sampler is not None:
            filtered.traversal_order = type(self.traversal_order)(filtered)
        return filtered

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._follow_traversal_order()
        super().load_state_dict(state)

    def __len__(self) -> int:
        self._follow_traversal_order()
        return super().__len__()

    def __iter__(self) -> EpochIterator:
        self._follow_traversal_order()
        return super().__iter__()

    def _follow_traversal_order(self) -> None:
        """Apply any change that the caller has made to `traversal_order` since the last call."""
        order = vars(self).get("traversal_order")
        if order is None or (self._sampler is not None and self._sampler.order is order):
            return
        if isinstance(order, StockOrder) and type(order) in STOCK_ORDERS.values() and "sample_order" not in vars(order):
            self._population, self._sampler = order._population(), None
            self._arguments |= {"indices": self._population.indices, "order": order._option}
            self._schedule = make_schedule(self._population, order._option, None, None, self._rank_slice())
        else:
            self._sampler = OrderSampler(order, self.next_epoch)
            self._schedule = SamplerSchedule(self._sampler, False, len(self._storage), 1)
        self._progress._schedule = self._schedule

    def _own_rank_slice(self) -> RankSlice:
        return super()._rank_slice()

    def _rank_slice(self) -> RankSlice:
        """A user's order lists only this rank's samples, so it is not divided among the ranks again."""
        return (
            self._own_rank_slice() if self._sampler is None else self._own_rank_slice()._replace(rank=0, world_size=1)
        )

    def _like(self, **changes: Any) -> Self:
        other = super()._like(**changes)
        for name in ("traversal_order", "first_traversal_order", "_sampler"):
            vars(other).pop(name, None)
        return other


def _specs(fields: Mapping[str, Field], pipelines: Any) -> dict[str, Any]:
    """A spec for each output, with the decoder that FFCV would choose. Mistakes pass through, for Stoker to report."""
    if not isinstance(pipelines, Mapping):
        raise UsageError(f"pipelines must be a dict from field names to lists of operations, not {pipelines!r}")
    specs = {}
    for name, given in {**{name: [] for name in fields}, **pipelines}.items():
        spec = PipelineSpec(name, transforms=given) if isinstance(given, Sequence) else given
        if isinstance(spec, PipelineSpec) and isinstance(spec.source, str) and spec.source in fields:
            spec = _with_decoder(spec, fields[spec.source])
        if given is not None or name in fields:
            specs[name] = spec
    return specs


def _with_decoder(spec: PipelineSpec, field: Field) -> PipelineSpec:
    transforms, decoder_class = list(spec.transforms or ()), field.get_decoder_class()
    if spec.decoder is not None or (not transforms and not isinstance(field, ScalarField | ImageField)):
        return spec
    if transforms and (isinstance(transforms[0], decoder_class) or getattr(transforms[0], "is_decoder", False)):
        return PipelineSpec(spec.source, transforms[0], transforms[1:])
    return PipelineSpec(spec.source, decoder_class(), transforms or [ToTensor()])


def _with_fitting_decoders(fields: Mapping[str, Field], specs: dict[str, Any]) -> dict[str, Any]:
    """The specs, with an adapter around each image decoder that was written for FFCV's records."""
    given = {name: spec for name, spec in specs.items() if isinstance(spec, PipelineSpec)}
    fitted: dict[int, Any] = {
        id(spec.decoder): for_image_field(spec.decoder)
        for spec in given.values()
        if isinstance(spec.decoder, Operation) and isinstance(fields.get(str(spec.source)), ImageField)
    }
    return specs | {
        name: replace(
            spec, source=fitted.get(id(spec.source), spec.source), decoder=fitted.get(id(spec.decoder), spec.decoder)
        )
        for name, spec in given.items()
    }
