"""The part of a loader that makes batches: its pipelines, memory and threads. It knows nothing of order."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..dataset_format.arguments import whole_number
from ..dataset_format.errors import UsageError
from ..dataset_format.storage import Storage
from ..pipeline.mixing_plan import plan_with_mixing
from ..pipeline.planner import Chain, Planner
from .buffers import Pools
from .damage import DamageLog, Mender
from .devices import SideStreams
from .engine import Engine
from .pacing import Pacer
from .plan import Plan
from .producer import Producer, Product


class Runtime:
    def __init__(
        self,
        storage: Storage,
        chains: Sequence[Chain],
        batch_size: int,
        num_workers: int,
        batches_ahead: int | None,
        recompile: bool,
    ) -> None:
        self._storage, self._chains, self._num_workers = storage, chains, num_workers
        self._planner, self._pools, self._streams = Planner(recompile), Pools(), SideStreams()
        self._engine: Engine | None = None
        plan = self.plan(batch_size)  # So that a pipeline that cannot work fails here.
        if batches_ahead is None:
            self.pacer = Pacer.affordable(plan, batch_size, num_workers, self._pools)
        else:
            self.pacer = Pacer(whole_number("batches_ahead", batches_ahead, 0), self._pools)
        self.batches_ahead = self.pacer.batches_ahead

    def plan(self, batch_size: int) -> Plan:
        """Planned anew for each epoch, since operations may have changed. That compiles nothing twice."""
        chains = plan_with_mixing(self._chains, self._planner.plan)
        return Plan(chains, self._storage, self._pools, batch_size, self._num_workers)

    def producer(self, batch_size: int, key: int, log: DamageLog | None, spare: Callable[[int], int]) -> Producer:
        """For one epoch. With a `log`, a `spare` sample takes each damaged one's place."""
        plan = self.plan(batch_size)
        if self._engine is None or self._engine.process != os.getpid():
            self._engine = Engine(self._num_workers, self.batches_ahead + 1)
        self._streams.begin_epoch(plan.cuda_devices)
        fields = {chain.source.number for chain in self._chains}
        mender = None if log is None else Mender(log, self._storage, fields, spare, key)
        return Producer(plan, self._engine, self._streams, key, mender)


class Assembler:
    """Gives a batch the form that the caller asked for."""

    def __init__(self, names: list[str], with_indices: bool, as_dict: bool) -> None:
        if as_dict and with_indices and "indices" in names:
            raise UsageError("with_indices and as_dict need the key 'indices', but an output has that name")
        self.names, self._with_indices, self._as_dict = names, with_indices, as_dict

    def __call__(self, product: Product) -> Any:
        outputs = [(name, product.values[name]) for name in self.names]
        if self._with_indices:
            outputs.append(("indices", torch.from_numpy(product.indices)))
        return dict(outputs) if self._as_dict else tuple([value for _, value in outputs])
