"""A loader's threads: runners, workers and interpreters.

Ctrl-C can interrupt the training loop between any two bytecodes. `ThreadPoolExecutor` and `Future` take their locks in
Python code, so an interrupt can leave one held and the loader hung. The runners are therefore driven by a queue and
plain locks, on which the training loop makes only single calls into C.
"""

from __future__ import annotations

import itertools
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeAlias, TypeVar

from ...dataset_format.common.errors import StokerError
from ...dataset_format.remote.rules import MOST_REQUESTS
from ..workers.workers import Workers

logger = logging.getLogger(__name__)

T = TypeVar("T")

# On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
_INTERRUPT_SECONDS = 0.2


class PendingResult(Generic[T]):
    """The result of a runner's task. After `wait`, it has either an `error` or a `value`."""

    value: T
    error: BaseException | None = None

    def __init__(self) -> None:
        self._is_done, self._pending = False, threading.Lock()
        self._pending.acquire()

    def wait(self) -> None:
        while not self._is_done:
            self._pending.acquire(timeout=_INTERRUPT_SECONDS)

    def finish(self) -> None:
        self._is_done = True
        self._pending.release()


_Tasks: TypeAlias = queue.SimpleQueue[tuple[Callable[[], Any], PendingResult[Any]] | None]


class Runners:
    """`count` threads that run tasks in the order given. They end when this object is collected."""

    def __init__(self, count: int) -> None:
        self._tasks: _Tasks = queue.SimpleQueue()
        threads: list[threading.Thread] = []
        self._threads = threads
        self._stop = weakref.finalize(self, _stop, threads, self._tasks, os.getpid())
        for number in range(count):
            thread = threading.Thread(target=_serve, args=(self._tasks,), name=f"stoker-runner-{number}", daemon=True)
            thread.start()
            threads.append(thread)

    def submit(self, work: Callable[[], T]) -> PendingResult[T]:
        if not self._stop.alive:
            raise StokerError("the loader's threads have ended, because it was closed or Python is exiting")
        pending: PendingResult[T] = PendingResult()
        self._tasks.put((work, pending))
        return pending

    def close(self) -> None:
        """Wait for the tasks that were submitted, and end the threads."""
        self._stop()
        for thread in self._threads:
            thread.join()


def _serve(tasks: _Tasks) -> None:
    while (task := tasks.get()) is not None:
        work, pending = task
        try:
            pending.value = work()
        except BaseException as error:
            pending.error = error
        pending.finish()
        del task, work, pending  # Otherwise an idle thread would keep the batch and the whole loader alive.


def _stop(threads: list[threading.Thread], tasks: _Tasks, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has the queue, but not the threads.
        return
    for _ in threads:
        tasks.put(None)
    if not threading.main_thread().is_alive():  # At exit, batches in flight must end before their workers do.
        for thread in set(threads) - {threading.current_thread()}:
            thread.join()


class ThreadPools:
    """The threads of one loader. They start with its first epoch, and end when it is closed or collected.

    A *runner* takes one batch through its stages and mostly waits. *Workers* run compiled per-sample
    steps. *Interpreters* run per-sample steps that need Python, and start only when one does. So do *fetchers*,
    which read the frames of clips from videos that are not in memory.
    """

    def __init__(self, num_workers: int, batches_in_flight: int) -> None:
        self.process = os.getpid()
        self.workers = Workers(num_workers, batches_in_flight)
        # At exit, finalizers run newest first. Runners wait for workers, so they must stop first.
        self.runners = Runners(batches_in_flight)
        self.interpreters = ThreadPoolExecutor(num_workers, "stoker-interpreter")
        self.fetchers = ThreadPoolExecutor(MOST_REQUESTS, "stoker-fetcher")
        #: Numbers the batches, so that the workers finish earlier ones first.
        self.tickets = itertools.count()
        logger.debug("started %d workers and %d runners", num_workers, batches_in_flight)

    def close(self) -> None:
        """Wait for the batches in flight, which the caller has cancelled, and end all threads."""
        # A forked child does not have the threads, and one of them cannot wait for itself. The finalizers then suffice.
        if self.process == os.getpid() and not threading.current_thread().name.startswith("stoker-"):
            self.runners.close()
            self.interpreters.shutdown()
            self.fetchers.shutdown()
            self.workers.close()
            logger.debug("stopped the loader's threads")
