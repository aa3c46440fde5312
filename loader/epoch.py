"""One pass over a loader: keeping batches in flight, and delivering them in order."""

from __future__ import annotations

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from ..dataset_format.common.errors import UsageError
from ..dataset_format.read.storage import Claim
from .engine.batch_maker import FinishedBatch, PreparedEpoch
from .engine.threads import PendingResult
from .order.progress import EpochPosition, Progress
from .order.schedule import FINISHED, RankBatch
from .report.stats import Stopwatch


class _StartedBatch(NamedTuple):
    batch: RankBatch
    #: The batches that a runner makes together with it, and its place among them.
    group: PendingResult[list[FinishedBatch]]
    place: int
    is_alone: bool


class EpochIterator(Iterator[Any]):
    """Yields an epoch's batches, each in the form that `assemble` gives it. Closing or dropping it stops the work.

    Several threads may call `next` on one iterator. They take turns, and each batch goes to one of them.
    """

    def __init__(
        self,
        epoch: PreparedEpoch,
        claims: Iterator[tuple[RankBatch, Claim]],
        num_batches: int | None,
        batches_ahead: int,
        progress: Progress,
        stopwatch: Stopwatch,
        assemble: Callable[[FinishedBatch], Any],
    ) -> None:
        self._epoch, self._claims, self._num_batches, self._batches_ahead = epoch, claims, num_batches, batches_ahead
        self._progress, self._stopwatch, self._assemble = progress, stopwatch, assemble
        self.origin = progress.reached
        #: The thread that made it, until it is asked for its first batch.
        self.unused_by: threading.Thread | None = threading.current_thread()
        self._lock, self._is_closed = threading.RLock(), False
        self._successor: EpochIterator | None = None
        # Why the iterator can give no more batches, if the caller must be told.
        self._refusal = ""
        self._in_flight: deque[_StartedBatch] = deque()
        # Groups grow with each batch that is delivered, so that a loop that soon stops leaves little work unused.
        self._group_size, self._largest_group = 1, epoch.plan.group_size
        self._keep_in_flight(batches_ahead)

    def __len__(self) -> int:
        if self._num_batches is None:
            raise TypeError("this epoch has no length, since its sampler has none")
        return self._num_batches

    def __next__(self) -> Any:
        asked = perf_counter()
        if self._epoch.threads.process != os.getpid():
            raise UsageError("this iterator's threads are in the process that made it. After a fork, call iter(loader)")
        if self._successor is not None:
            return next(self._successor)
        with self._lock:
            finished = self._take_next()
            self._stopwatch.record(asked, len(finished.indices), finished.marks)
        self._epoch.streams.hand_over(finished.values.values())
        return self._assemble(finished)

    def close(self, refusal: str = "") -> None:
        """Stop the work. With a `refusal`, asking for the rest of the epoch raises an error with that message."""
        # This takes no lock, so that it also ends the wait of a thread that is in `next`.
        if not self._is_closed:
            self._refusal, self._is_closed = refusal, True
        self._epoch.cancellation.set()
        self._claims, self._in_flight = iter(()), deque()
        if self._successor is not None:
            self._successor.close(refusal)

    def redirect(self, successor: EpochIterator) -> None:
        """Give the batches of `successor` from now on, in place of this iterator's own."""
        self.close()
        self._successor, self.unused_by = successor, None

    def __del__(self) -> None:
        self._epoch.cancellation.set()

    def _take_next(self) -> FinishedBatch:
        self._stop_if_closed()
        self._progress.use(self.origin)
        self.unused_by, in_flight = None, self._in_flight
        # Starting the next batch before waiting for this one keeps the workers from pausing between the two.
        self._keep_in_flight((self._batches_ahead + 1) * self._group_size)
        if not in_flight:
            self._stop_if_closed()
            self._progress.reached = EpochPosition(self.origin.epoch, FINISHED)
            self.close()
            raise StopIteration
        batch, pending, place, is_alone = in_flight[0]
        pending.wait()
        self._stop_if_closed()
        if pending.error is not None and not is_alone:
            # Made by themselves, the batches before the faulty one arrive, and that one fails or is mended as ever.
            self._group_size = self._largest_group = 1
            pending, place = self._start([(batch, partial(self._epoch.plan.storage.acquire, batch.indices))]), 0
            pending.wait()
            self._stop_if_closed()
        in_flight.popleft()
        if pending.error is not None:
            self.close()
            try:
                raise pending.error
            finally:
                del pending, in_flight  # The error's traceback refers to this frame, and would keep their buffers.
        self._progress.reached = EpochPosition(self.origin.epoch, batch.reached, self.origin.check)
        self._group_size = min(self._group_size + 1, self._largest_group)
        return pending.value[place]

    def _stop_if_closed(self) -> None:
        if self._is_closed:
            raise UsageError(self._refusal) if self._refusal else StopIteration

    def _keep_in_flight(self, count: int) -> None:
        try:
            while len(self._in_flight) < count and (group := list(itertools.islice(self._claims, self._group_size))):
                pending = self._start(group)
                for place, (batch, _) in enumerate(group):
                    self._in_flight.append(_StartedBatch(batch, pending, place, is_alone=len(group) == 1))
        except BaseException:
            self.close()  # A batch may have been lost, so what follows must not pass for the rest of the epoch.
            raise

    def _start(self, group: list[tuple[RankBatch, Claim]]) -> PendingResult[list[FinishedBatch]]:
        epoch, ticket = self._epoch, next(self._epoch.threads.tickets)
        if len(group) == 1:
            return epoch.threads.runners.submit(partial(epoch.make_batch, *group[0], ticket))
        return epoch.threads.runners.submit(partial(epoch.make_group, [batch for batch, _ in group], ticket))
