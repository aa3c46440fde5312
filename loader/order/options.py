"""From a loader's `order`, `sampler` and `batch_sampler` arguments to its schedule."""

from __future__ import annotations

from typing import Any

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.read.storage import Storage
from .aspect_buckets import AspectBucketOrder
from .mix_buckets import AspectMixSchedule, LengthMixSchedule
from .mix_progress import MixProgress
from .mix_schedule import MixSchedule
from .mix_storage import MixedStorage, by_index, mixed_storage_of
from .mix_stream import QuasiRandomStream, RandomStream, SequentialStream
from .orders import OrderOption, Population, RandomOrder, SequentialOrder
from .progress import Progress
from .sampling import BucketedOrder, QuasiRandomOrder, Sampling
from .schedule import OrderSchedule, RankSlice, Schedule
from .torch_samplers import SamplerSchedule

_ORDERS = {
    OrderOption.SEQUENTIAL: SequentialOrder,
    OrderOption.RANDOM: RandomOrder,
    OrderOption.QUASI_RANDOM: QuasiRandomOrder,
}
_STREAMS = {
    OrderOption.SEQUENTIAL: SequentialStream,
    OrderOption.RANDOM: RandomStream,
    OrderOption.QUASI_RANDOM: QuasiRandomStream,
}


def make_schedule(
    population: Population, order: Any, sampler: Any, batch_sampler: Any, rank_slice: RankSlice
) -> Schedule:
    order = _parse_order(order)
    if sampler is None and batch_sampler is None:
        if population.indices is None and (mixed := mixed_storage_of(population.storage)) is not None:
            return _mix_schedule(population.storage, mixed, order)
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


def make_progress(storage: Storage, schedule: Schedule, seed: int, rank_slice: RankSlice) -> Progress:
    if isinstance(schedule, MixSchedule):
        return MixProgress(storage, schedule, seed, rank_slice)
    return Progress(storage, schedule, seed)


def _mix_schedule(storage: Storage, mixed: MixedStorage, order: OrderOption | Sampling | AspectBucketOrder) -> Schedule:
    """`storage` is `mixed` itself, or a join that adds fields to it."""
    mixture, num_samples = mixed.mixture, mixed.num_samples
    if isinstance(order, OrderOption):
        return MixSchedule(mixture, num_samples, _STREAMS[order])
    if isinstance(order, AspectBucketOrder | BucketedOrder) and order.field in storage.left_out:
        raise UsageError(f"{storage.name}: {storage.left_out[order.field]}. Bucket by a field that all sources share")
    if isinstance(order, AspectBucketOrder):
        return AspectMixSchedule(
            mixture, num_samples, order.field, by_index(storage, order._bucket_numbers), order.buckets
        )
    if isinstance(order, BucketedOrder):
        pool = whole_number("pool", order.pool, 1)
        return LengthMixSchedule(mixture, num_samples, order.field, by_index(storage, order._lengths), pool)
    raise UsageError(
        f"{storage.name} is a mixture. Its weights already decide how often a sample comes, as {type(order).__name__} "
        "would. Use another order or, to apply this one to the samples of one epoch, load Dataset(mix)[:]"
    )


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
