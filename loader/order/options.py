"""From a loader's `order`, `sampler` and `batch_sampler` arguments to its schedule."""

from __future__ import annotations

from typing import Any

from ...dataset_format.common.errors import UsageError
from .aspect_buckets import AspectBucketOrder
from .orders import OrderOption, Population, RandomOrder, SequentialOrder
from .sampling import QuasiRandomOrder, Sampling
from .schedule import OrderSchedule, RankSlice, Schedule
from .torch_samplers import SamplerSchedule

_ORDERS = {
    OrderOption.SEQUENTIAL: SequentialOrder,
    OrderOption.RANDOM: RandomOrder,
    OrderOption.QUASI_RANDOM: QuasiRandomOrder,
}


def make_schedule(
    population: Population, order: Any, sampler: Any, batch_sampler: Any, rank_slice: RankSlice
) -> Schedule:
    order = _parse_order(order)
    if sampler is None and batch_sampler is None:
        if isinstance(order, AspectBucketOrder):
            return order._schedule(population)
        if isinstance(order, Sampling):
            return OrderSchedule(order._order(population, rank_slice.step_size))
        return OrderSchedule(_ORDERS[order](population))
    is_batched = batch_sampler is not None
    conflicts = {
        "order": order is not OrderOption.SEQUENTIAL,
        "indices": population.indices is not None,
        "sampler": is_batched and sampler is not None,
        "drop_last": is_batched and rank_slice.drop_last,
    }
    for name in (name for name, is_given in conflicts.items() if is_given):
        raise UsageError(f"{'batch_' * is_batched}sampler already decides what `{name}` would. Leave out one of them")
    return SamplerSchedule(batch_sampler if is_batched else sampler, is_batched, len(population), rank_slice.world_size)


def _parse_order(order: Any) -> OrderOption | Sampling | AspectBucketOrder:
    if isinstance(order, str) and (name := order.upper().replace("-", "_")) in OrderOption.__members__:
        return OrderOption[name]
    if not isinstance(order, OrderOption | Sampling | AspectBucketOrder):
        raise UsageError(
            f"order must be one of {', '.join(map(str, OrderOption))}, or an instance of WeightedOrder, "
            f"ClassBalancedOrder, RepeatedOrder, BucketedOrder or AspectBucketOrder; got {order!r}. "
            "A torch Sampler goes in sampler="
        )
    return order
