"""`Loader`: batches from a Stoker file."""

from __future__ import annotations

import functools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..dataset_format.arguments import whole_number
from ..dataset_format.cores import worker_count
from ..dataset_format.errors import UsageError
from ..dataset_format.indices import checked_indices
from ..dataset_format.opening import DatasetSource, open_storage
from ..fields.base import Field
from ..pipeline.draws import derive_key
from ..pipeline.planner import Planner
from .buffers import Pools
from .devices import SideStreams
from .engine import Engine
from .epoch import EpochIterator, Producer
from .explain import explain_plan
from .orders import Draw, Order, OrderOption, parse_order
from .outputs import Pipelines, resolve_outputs
from .plan import Plan

# By default, batches in flight and in the caller's hands get this much memory for each worker.
_BATCH_BYTES_PER_WORKER = 128 << 20
_MOST_BATCHES_AHEAD = 3


class Loader:
    """Iterates over a dataset in batches. Each `iter()` starts the next epoch.

    A batch is a tuple of the file's fields in order, then any extra outputs. It is the caller's to
    keep: its memory is reused only once nothing refers to it.

    Args:
        fname: The dataset.
        batch_size: Samples in a batch.
        num_workers: Threads that decode; -1 is one for each core that this process may use.
        order: An `OrderOption`.
        seed: Decides the order and every random draw. By default it is drawn afresh; see `.seed`.
        indices: The samples to use. One that is listed twice is delivered twice.
        pipelines: For each field, its operations, a `PipelineSpec`, or None to drop it. An unlisted
            field is decoded to a tensor.
        custom_fields: The `Field` class of each field that is not one of Stoker's.
        drop_last: Whether to leave out a last batch that is short.
        batches_ahead: Batches to prepare while the caller works. By default 3, or fewer if they are
            large for the number of workers.
        recompile: Whether users' operations generate and compile their code anew for each epoch.
        with_indices: Whether to append the samples' indices to each batch.
        as_dict: Whether batches are dicts, keyed by output name and "indices".
    """

    def __init__(
        self,
        fname: DatasetSource,
        batch_size: int = 32,
        num_workers: int = -1,
        os_cache: bool = True,
        order: OrderOption | str = OrderOption.SEQUENTIAL,
        distributed: bool = False,
        seed: int | None = None,
        indices: Sequence[int] | None = None,
        pipelines: Pipelines | None = None,
        custom_fields: Mapping[str, type[Field]] | None = None,
        drop_last: bool = False,
        batches_ahead: int | None = None,
        recompile: bool = False,
        *,
        with_indices: bool = False,
        as_dict: bool = False,
    ) -> None:
        if distributed:
            raise UsageError("distributed=True is not available yet")
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.num_workers = worker_count(num_workers)
        self.seed = secrets.randbits(63) if seed is None else whole_number("seed", seed)
        self.drop_last = drop_last
        self._storage = storage = open_storage(fname)
        subset = None if indices is None else checked_indices(indices, len(storage))
        self._order = Order(parse_order(order), self.seed, len(storage), subset)
        self._chains = resolve_outputs(storage, {} if pipelines is None else pipelines, custom_fields)
        names = [chain.name for chain in self._chains]
        if as_dict and with_indices and "indices" in names:
            raise UsageError("with_indices and as_dict need the key 'indices', but an output has that name")
        self._assemble = functools.partial(_assemble, names, with_indices, as_dict)
        self._planner, self._pools, self._streams = Planner(recompile), Pools(), SideStreams()
        self._engine: Engine | None = None
        self._next_epoch = 0
        plan = self._plan()  # So that a pipeline that cannot work fails here.
        self.batches_ahead = (
            self._affordable_batches_ahead(plan)
            if batches_ahead is None
            else whole_number("batches_ahead", batches_ahead, 0)
        )
        self._pools.keep = self.batches_ahead + 2

    @property
    def classes(self) -> list[str] | None:
        """The class names that the file stores."""
        return self._storage.description.classes

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        full, rest = divmod(len(self._order), self.batch_size)
        return full + bool(rest and not self.drop_last)

    def __iter__(self) -> EpochIterator:
        plan, epoch = self._plan(), self._next_epoch
        if self._engine is None or self._engine.process != os.getpid():
            self._engine = Engine(self.num_workers, self.batches_ahead + 1)
        self._next_epoch += 1
        self._streams.begin_epoch(plan.cuda_devices)
        producer = Producer(plan, self._engine, self._streams, derive_key("samples", self.seed, epoch))
        draws = self._order.batches(epoch, self.batch_size, len(self))
        return EpochIterator(producer, draws, len(self), self.batches_ahead, self._assemble)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` runs. Those after it count on from there."""
        self._next_epoch = whole_number("epoch", epoch, 0)

    def explain(self) -> str:
        """Print the stages that a batch goes through, with shapes and buffers. Also returns the text."""
        text = explain_plan(self._plan(), self.batch_size, self.num_workers, self.batches_ahead)
        print(text)
        return text

    def _plan(self) -> Plan:
        """Planned anew for each epoch, since operations may have changed. That compiles nothing twice."""
        chains = [self._planner.plan(chain) for chain in self._chains]
        return Plan(chains, self._storage, self._pools, min(self.batch_size, len(self._order)), self.num_workers)

    def _affordable_batches_ahead(self, plan: Plan) -> int:
        batch_bytes = self.batch_size * sum(step.state.nbytes for step in plan.last_steps if step.state.on_cpu)
        # The caller holds one batch while it waits for another.
        return max(1, min(_BATCH_BYTES_PER_WORKER * self.num_workers // max(batch_bytes, 1) - 2, _MOST_BATCHES_AHEAD))


def _assemble(names: list[str], with_indices: bool, as_dict: bool, values: dict[str, Any], draw: Draw) -> Any:
    outputs = [(name, values[name]) for name in names]
    if with_indices:
        outputs.append(("indices", torch.from_numpy(draw.indices)))
    return dict(outputs) if as_dict else tuple(value for _, value in outputs)
