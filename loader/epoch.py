"""One pass over a loader: keeping batches in flight, and delivering them in order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..dataset_format.errors import UsageError
from ..pipeline.draws import fill_sample_keys
from ..pipeline.memory import STATE_COLUMNS
from .batch import Batch, Cancellation
from .devices import SideStreams
from .engine import Engine
from .orders import Draw
from .plan import Plan

# Some systems cannot interrupt a wait that has no time limit.
_INTERRUPT_SECONDS = 0.2


@dataclass
class Producer:
    """What the runners need of an epoch. It does not refer to the iterator, whose end cancels it."""

    plan: Plan
    engine: Engine
    streams: SideStreams
    key: int
    cancellation: Cancellation = field(default_factory=Cancellation)

    def produce(self, draw: Draw, ticket: int) -> dict[str, Any]:
        self.cancellation.check()
        keys = np.empty(len(draw.indices), np.uint64)
        fill_sample_keys(np.uint64(self.key), draw.indices, draw.occurrences, keys)
        resident = self.plan.storage.acquire(draw.indices)
        storage_state = np.zeros((len(keys), STATE_COLUMNS), np.int64)
        batch = Batch(draw.indices, keys, resident, storage_state, self.engine, ticket, self.cancellation)
        with self.streams.working():
            for stage in self.plan.stages:
                self.cancellation.check()
                stage.run(batch)
        return batch.values


class EpochIterator(Iterator[Any]):
    """Yields `assemble(outputs, draw)` for each batch. Closing or dropping it stops the work."""

    def __init__(
        self,
        producer: Producer,
        draws: Iterator[Draw],
        num_batches: int,
        batches_ahead: int,
        assemble: Callable[[dict[str, Any], Draw], Any],
    ) -> None:
        self._producer, self._draws, self._assemble = producer, draws, assemble
        self._num_batches, self._batches_ahead = num_batches, batches_ahead
        self._in_flight: deque[tuple[Future[dict[str, Any]], Draw]] = deque()
        self._start(batches_ahead)

    def __len__(self) -> int:
        return self._num_batches

    def __next__(self) -> Any:
        if self._producer.engine.process != os.getpid():
            raise UsageError("this iterator's threads are in the process that made it. After a fork, call iter(loader)")
        # Starting the next batch now, and not after the wait, reuses the buffer that the caller last dropped.
        self._start(self._batches_ahead + 1)
        if not self._in_flight:
            raise StopIteration
        future, draw = self._in_flight[0]
        error = _wait_for(future)
        self._in_flight.popleft()
        if error is not None:
            self.close()
            try:
                raise error
            finally:
                del error, future  # They would form a cycle with this frame, and hold the batch's buffers.
        values = future.result()
        self._producer.streams.hand_over(values.values())
        return self._assemble(values, draw)

    def close(self) -> None:
        self._producer.cancellation.set()
        self._draws = iter(())
        self._in_flight.clear()

    def __del__(self) -> None:
        self._producer.cancellation.set()

    def _start(self, in_flight: int) -> None:
        engine = self._producer.engine
        while len(self._in_flight) < in_flight and (draw := next(self._draws, None)) is not None:
            self._in_flight.append((engine.runners.submit(self._producer.produce, draw, next(engine.tickets)), draw))


def _wait_for(future: Future[Any]) -> BaseException | None:
    while True:
        try:
            return future.exception(_INTERRUPT_SECONDS)
        except TimeoutError:
            continue
