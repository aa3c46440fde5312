"""The part of a loader that makes batches: its pipelines, memory and threads. It knows nothing of order.

Taking one batch through an epoch's stages, on a runner.

When the next batch starts: as early as keeps the workers busy, in as few buffers as that takes.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.read.storage import Claim, Storage
from ...pipeline.jit.draws import fill_sample_keys
from ...pipeline.memory import STATE_COLUMNS
from ...pipeline.planning.mixing_plan import plan_with_mixing
from ...pipeline.planning.planner import Chain, Planner
from ..order.orders import Draw
from .batch import Batch, Cancellation
from .buffers import Pools
from .damage import DamageLog, DamageReplacer
from .devices import SideStreams
from .plan import Plan
from .threads import ThreadPools


class FinishedBatch(NamedTuple):
    values: dict[str, Any]
    indices: Array
    #: The times before reading, after it, and after each stage.
    marks: list[float]

    @property
    def decoding(self) -> tuple[float, float]:
        """The times around the first stage, in which the workers decode."""
        return self.marks[1], self.marks[2]


@dataclass
class Producer:
    """What the runners need of an epoch. It does not refer to the iterator, whose end cancels it."""

    plan: Plan
    engine: ThreadPools
    streams: SideStreams
    key: int
    mender: DamageReplacer | None
    cancellation: Cancellation = field(default_factory=Cancellation)

    def produce(self, draw: Draw, claim: Claim, ticket: int) -> FinishedBatch:
        if self.mender is None:
            return self._run(ticket, draw, claim)
        return self.mender.produce(partial(self._run, ticket), draw, claim)

    def _run(self, ticket: int, draw: Draw, claim: Claim) -> FinishedBatch:
        self.cancellation.check()
        marks, count = [perf_counter()], len(draw.indices)
        keys = np.empty(count, np.uint64)
        fill_sample_keys(np.uint64(self.key), draw.indices, draw.occurrences, keys)
        # `np.zeros` would give up the GIL.
        storage_state: Array = np.ndarray((count, STATE_COLUMNS), np.int64, bytearray(8 * count * STATE_COLUMNS))
        batch = Batch(draw.indices, keys, claim(), storage_state, self.engine, ticket, self.cancellation)
        with self.streams.working():
            for stage in self.plan.stages:
                marks.append(perf_counter())
                self.cancellation.check()
                stage.run(batch)
        marks.append(perf_counter())
        return FinishedBatch(batch.values, draw.indices, marks)


# By default, batches in flight and in the caller's hands get this much memory for each worker.
_BATCH_BYTES_PER_WORKER = 128 << 20
_MOST_BATCHES_AHEAD = 3

# Taking turns ends after so many long pauses in a row. A pause takes under a millisecond if nothing
# holds it up, and over five beside a busy GIL. It is long only if it also costs a share of the work.
_LONG_PAUSE_SECONDS, _LONG_PAUSE_SHARE, _LONG_PAUSES = 0.003, 0.02, 4
# A loop drops its last batch microseconds after it gets the next; one that keeps batches loses this much.
_DROP_SECONDS, _POLL_SECONDS = 0.005, 0.00005


class Pacer:
    """Normally a batch is started before the caller waits for an earlier one, so that the workers never pause.

    That takes a third buffer beside the awaited batch and the caller's last. Where batches are large for the
    number of workers, the pause is too short to be worth it, and two buffers *take turns*: the next batch starts
    in the one that the caller drops. If the pauses prove long (a busy GIL, slow storage, Python stages), that ends.
    """

    def __init__(self, batches_ahead: int, pools: Pools, takes_turns: bool = False) -> None:
        self.batches_ahead, self.takes_turns = batches_ahead, takes_turns
        self._pools, self._long_pauses, self._paused_at = pools, 0, math.inf
        pools.keep = 2 if takes_turns else batches_ahead + 2

    @classmethod
    def affordable(cls, plan: Plan, batch_size: int, num_workers: int, pools: Pools) -> Pacer:
        batch_bytes = batch_size * sum(step.state.nbytes for step in plan.last_steps if step.state.on_cpu)
        ahead = _BATCH_BYTES_PER_WORKER * num_workers // max(batch_bytes, 1) - 2
        return cls(max(1, min(ahead, _MOST_BATCHES_AHEAD)), pools, takes_turns=ahead <= 1)

    @property
    def in_flight_while_waiting(self) -> int:
        return self.batches_ahead + (not self.takes_turns)

    def observe(self, asked: float, product: FinishedBatch) -> None:
        """Note a batch that the caller `asked` for then. A pause is a loss only after one that it had to wait for."""
        start, end = product.decoding
        is_long = start - self._paused_at > max(_LONG_PAUSE_SECONDS, _LONG_PAUSE_SHARE * (end - start))
        self._long_pauses = self._long_pauses + 1 if is_long else 0
        self._paused_at = end if asked < product.marks[-1] else math.inf
        if self._long_pauses == _LONG_PAUSES:
            self.takes_turns, self._pools.keep = False, self.batches_ahead + 2

    def after_drop(self, produce: Callable[..., FinishedBatch], *arguments: Any) -> FinishedBatch:
        deadline = time.perf_counter() + _DROP_SECONDS
        while not self._pools.has_spare() and time.perf_counter() < deadline:
            time.sleep(_POLL_SECONDS)
        return produce(*arguments)


class BatchMaker:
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
        self._engine: ThreadPools | None = None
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
            self._engine = ThreadPools(self._num_workers, self.batches_ahead + 1)
        self._streams.begin_epoch(plan.cuda_devices)
        fields = {chain.source.number for chain in self._chains}
        mender = None if log is None else DamageReplacer(log, self._storage, fields, spare, key)
        return Producer(plan, self._engine, self._streams, key, mender)


class Assembler:
    """Gives a batch the form that the caller asked for."""

    def __init__(self, names: list[str], with_indices: bool, as_dict: bool) -> None:
        if as_dict and with_indices and "indices" in names:
            raise UsageError("with_indices and as_dict need the key 'indices', but an output has that name")
        self.names, self._with_indices, self._as_dict = names, with_indices, as_dict

    def __call__(self, product: FinishedBatch) -> Any:
        outputs = [(name, product.values[name]) for name in self.names]
        if self._with_indices:
            outputs.append(("indices", torch.from_numpy(product.indices)))
        return dict(outputs) if self._as_dict else tuple([value for _, value in outputs])
