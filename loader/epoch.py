"""One pass over a loader: keeping batches in flight, and delivering them in order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

from ..dataset_format.common.errors import UsageError
from ..dataset_format.read.storage import Claim
from .engine.batch_maker import FinishedBatch, Pacer, Producer
from .engine.threads import Outcome
from .order.orders import Draw
from .order.progress import EpochPosition, Progress
from .order.schedule import FINISHED, RankBatch
from .report.stats import Stopwatch


class EpochIterator(Iterator[Any]):
    """Yields `assemble(product)` for each batch. Closing or dropping it stops the work."""

    def __init__(
        self,
        producer: Producer,
        claims: Iterator[tuple[RankBatch, Claim]],
        num_batches: int | None,
        progress: Progress,
        stopwatch: Stopwatch,
        pacer: Pacer,
        assemble: Callable[[FinishedBatch], Any],
    ) -> None:
        self._producer, self._progress, self._stopwatch, self._assemble = producer, progress, stopwatch, assemble
        self._num_batches, self._pacer = num_batches, pacer
        self._origin = progress.reached
        self._is_closed = False
        self._in_flight: deque[tuple[Outcome[FinishedBatch], int]] = deque()
        self._claims = claims
        self._start(pacer.batches_ahead, producer.produce)

    def __len__(self) -> int:
        if self._num_batches is None:
            raise TypeError("this epoch has no length, since its sampler has none")
        return self._num_batches

    def __next__(self) -> Any:
        asked = perf_counter()
        if self._producer.engine.process != os.getpid():
            raise UsageError("this iterator's threads are in the process that made it. After a fork, call iter(loader)")
        self._progress.use(self._origin)
        self._start(self._pacer.in_flight_while_waiting, self._producer.produce)
        if not self._in_flight:
            if not self._is_closed:
                self._progress.reached = EpochPosition(self._origin.epoch, FINISHED)
                self.close()
            raise StopIteration
        outcome, reached = self._in_flight[0]
        outcome.wait()
        self._in_flight.popleft()
        if outcome.error is not None:
            self.close()
            try:
                raise outcome.error
            finally:
                del outcome  # It would form a cycle with this frame, and hold the batch's buffers.
        product = outcome.value
        if self._pacer.takes_turns:
            self._pacer.observe(asked, product)
            self._start(self._pacer.batches_ahead, partial(self._pacer.after_drop, self._producer.produce))
        self._producer.streams.hand_over(product.values.values())
        self._progress.reached = EpochPosition(self._origin.epoch, reached, self._origin.check)
        self._stopwatch.record(asked, len(product.indices), product.marks)
        return self._assemble(product)

    def close(self) -> None:
        self._producer.cancellation.set()
        self._claims, self._is_closed = iter(()), True
        self._in_flight.clear()

    def __del__(self) -> None:
        self._producer.cancellation.set()

    def _start(self, in_flight: int, produce: Callable[..., FinishedBatch]) -> None:
        engine = self._producer.engine
        try:
            while len(self._in_flight) < in_flight and (claimed := next(self._claims, None)) is not None:
                (indices, occurrences, reached), claim = claimed
                work = partial(produce, Draw(indices, occurrences), claim, next(engine.tickets))
                self._in_flight.append((engine.runners.submit(work), reached))
        except BaseException:
            self.close()  # A batch may have been lost, so what follows must not pass for the rest of the epoch.
            raise
