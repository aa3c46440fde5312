"""`BatchMaker`: the part of a loader that turns lists of sample indices into batches, whatever their order."""

from __future__ import annotations

import os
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
from ...pipeline.jit.kernels import compile_for, compile_together
from ...pipeline.planning.clip_plan import fields_read_in_ranges
from ...pipeline.planning.mixing_plan import plan_with_mixing
from ...pipeline.planning.planner import Chain, Planner
from ..order.orders import Draw, load_permutation
from ..order.schedule import RankBatch
from ..workers.locator import storage_states
from ..workers.workers import load_kernels
from .batch import Batch, Cancellation
from .buffers import Pools
from .damage import DamageLog, DamageReplacer
from .devices import SideStreams
from .groups import largest_group, split_group
from .plan import Plan
from .threads import ThreadPools

_MOST_BATCHES_AHEAD = 3
# Fewer batches are prepared ahead by default if all that are held at once would take more than this for each worker.
_BATCH_BYTES_PER_WORKER = 128 << 20
# Besides the batches ahead, a loop holds two: the one that it waits for, and the one that it received last.
_HELD_BY_LOOP = 2


class FinishedBatch(NamedTuple):
    values: dict[str, Any]
    indices: Array
    #: The times before reading, after it, and after each stage.
    marks: list[float]


@dataclass
class PreparedEpoch:
    """All that a runner needs to make a batch of one epoch.

    It holds no reference to the epoch's iterator, so that dropping the iterator cancels the batches in flight.
    """

    plan: Plan
    threads: ThreadPools
    streams: SideStreams
    #: The epoch's random key, from which each sample's key is derived.
    key: int
    replacer: DamageReplacer | None
    cancellation: Cancellation = field(default_factory=Cancellation)

    def make_batch(self, batch: RankBatch, claim: Claim, ticket: int) -> list[FinishedBatch]:
        """The batch as a group of one. A `replacer` mends it if it is damaged."""
        run, draw = partial(self._run, ticket, batch.bucket, [len(batch.indices)]), Draw(*batch[:2])
        return run(draw, claim) if self.replacer is None else self.replacer.produce(run, draw, claim)

    def make_group(self, batches: Sequence[RankBatch], ticket: int) -> list[FinishedBatch]:
        """If this fails, the caller must make the batches one by one, to learn which of them is at fault."""
        indices, occurrences, *_ = zip(*batches, strict=True)
        draw, lengths = Draw(np.concatenate(indices), np.concatenate(occurrences)), list(map(len, indices))
        return self._run(ticket, None, lengths, draw, partial(self.plan.storage.acquire, draw.indices))

    def _run(
        self, ticket: int, bucket: tuple[int, int] | None, lengths: Sequence[int], draw: Draw, claim: Claim
    ) -> list[FinishedBatch]:
        self.cancellation.check()
        marks, count = [perf_counter()], len(draw.indices)
        keys = np.empty(count, np.uint64)
        fill_sample_keys(np.uint64(self.key), draw.indices, draw.occurrences, keys)
        resident = claim()
        storage_state = storage_states(resident)
        no_frames = storage_state[:count, :0]
        group = Batch(
            draw.indices, keys, resident, storage_state, self.threads, ticket, self.cancellation, bucket, no_frames
        )
        first, *later = self.plan.stages
        finished = []
        with self.streams.working():
            marks.append(perf_counter())
            self.cancellation.check()
            first.run(group)
            for batch in split_group(group, lengths):
                for stage in later:
                    marks.append(perf_counter())
                    self.cancellation.check()
                    stage.run(batch)
                finished.append(FinishedBatch(batch.values, batch.indices, marks))
                marks.append(now := perf_counter())
                marks = [now, now]  # The first batch has counted the time for reading and for the first stage.
        finished[-1].marks[-1] = perf_counter()  # This adds the wait for a GPU.
        return finished


class BatchMaker:
    """Owns a loader's pipelines, buffers and threads, all of which last from epoch to epoch."""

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
        self._threads: ThreadPools | None = None
        self._makes_groups = batches_ahead is None  # Groups work further ahead than a caller may have asked for.
        plan = compile_together(partial(self._first_plan, batch_size))
        if batches_ahead is None:
            batch_bytes = batch_size * sum(step.state.nbytes for step in plan.last_steps if step.state.on_cpu)
            affordable = _BATCH_BYTES_PER_WORKER * num_workers // max(batch_bytes, 1) - _HELD_BY_LOOP
            batches_ahead = max(1, min(affordable, _MOST_BATCHES_AHEAD))
        self.batches_ahead = whole_number("batches_ahead", batches_ahead, 0)
        self._pools.keep = self.batches_ahead + _HELD_BY_LOOP

    def _first_plan(self, batch_size: int) -> Plan:
        """A plan that is never run. It makes a faulty pipeline fail now, and asks for the kernels that epochs need."""
        plan, numbers = self.plan(batch_size), np.zeros(1, np.int64)
        load_kernels()
        load_permutation()
        compile_for(fill_sample_keys, np.uint64(0), numbers, numbers, numbers.view(np.uint64))
        return plan

    def plan(self, batch_size: int, in_groups: bool = False) -> Plan:
        """Plan the stages. Each epoch does so, since operations' settings may have changed; nothing compiles twice."""
        chains = plan_with_mixing(self._chains, self._planner.plan)
        group_size = largest_group(chains, self._storage, batch_size) if in_groups else 1
        return Plan(chains, self._storage, self._pools, batch_size, group_size, self._num_workers)

    def prepare_epoch(
        self, batch_size: int, key: int, log: DamageLog | None, spare: Callable[[int], int]
    ) -> PreparedEpoch:
        """Plan an epoch and start the threads. With a `log`, a sample from `spare` replaces each damaged one."""
        plan = self.plan(batch_size, in_groups=self._makes_groups and (log is None or not log.errors))
        if self._threads is None or self._threads.process != os.getpid():
            self._threads = ThreadPools(self._num_workers, self.batches_ahead + 1)
        self._streams.begin_epoch(plan.cuda_devices)
        # Examining a sample would read all of its video, of which a batch needs only a clip.
        fields = None if fields_read_in_ranges(self._chains) else {chain.source.number for chain in self._chains}
        replacer = None if log is None else DamageReplacer(log, self._storage, fields, spare, key)
        return PreparedEpoch(plan, self._threads, self._streams, key, replacer)

    def close(self) -> None:
        """End the threads and free the idle buffers. The epochs in progress must have been cancelled."""
        if self._threads is not None:
            self._threads.close()
        self._threads, self._pools = None, Pools()


class Assembler:
    """Turns a finished batch into the tuple or the dict that the caller gets."""

    def __init__(self, names: list[str], with_indices: bool, as_dict: bool) -> None:
        if as_dict and with_indices and "indices" in names:
            raise UsageError("with_indices and as_dict need the key 'indices', but an output has that name")
        self.names, self._with_indices, self._as_dict = names, with_indices, as_dict

    def __call__(self, finished: FinishedBatch) -> Any:
        outputs = [(name, finished.values[name]) for name in self.names]
        if self._with_indices:
            outputs.append(("indices", torch.from_numpy(finished.indices)))
        return dict(outputs) if self._as_dict else tuple([value for _, value in outputs])
