"""A loader's threads.

The threads that take batches through their stages, and waiting for them.

Ctrl-C can strike the training loop between any two bytecodes. `ThreadPoolExecutor` and `Future` take their locks in
Python, so it can leave one held, and the loader hung. Here the loop makes only single calls into C.
"""

from __future__ import annotations

import itertools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeAlias, TypeVar

from ...dataset_format.common.errors import StokerError
from ..workers.workers import Workers

T = TypeVar("T")

# Some systems cannot interrupt a wait that has no time limit.
_INTERRUPT_SECONDS = 0.2


class Outcome(Generic[T]):
    """After `wait`, it has an `error` or else a `value`."""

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


_Tasks: TypeAlias = queue.SimpleQueue[tuple[Callable[[], Any], Outcome[Any]] | None]


class Runners:
    """`count` threads that run tasks in the order given. They end with this object."""

    def __init__(self, count: int) -> None:
        self._tasks: _Tasks = queue.SimpleQueue()
        threads: list[threading.Thread] = []
        self._stop = weakref.finalize(self, _stop, threads, self._tasks, os.getpid())
        for number in range(count):
            thread = threading.Thread(target=_serve, args=(self._tasks,), name=f"stoker-runner-{number}", daemon=True)
            thread.start()
            threads.append(thread)

    def submit(self, work: Callable[[], T]) -> Outcome[T]:
        if not self._stop.alive:
            raise StokerError("Python is exiting")
        outcome: Outcome[T] = Outcome()
        self._tasks.put((work, outcome))
        return outcome


def _serve(tasks: _Tasks) -> None:
    while (task := tasks.get()) is not None:
        work, outcome = task
        try:
            outcome.value = work()
        except BaseException as error:
            outcome.error = error
        outcome.finish()
        del task, work, outcome  # They hold the batch's buffers, and the loader's threads.


def _stop(threads: list[threading.Thread], tasks: _Tasks, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has the queue, but not the threads.
        return
    for _ in threads:
        tasks.put(None)
    if not threading.main_thread().is_alive():  # At exit, batches in flight must end before their workers do.
        for thread in set(threads) - {threading.current_thread()}:
            thread.join()


class ThreadPools:
    """Threads that last from a loader's first epoch until it is collected.

    A *runner* takes one batch through its stages and mostly waits. *Workers* run compiled per-sample
    steps. *Interpreters* run per-sample steps that need Python, and start only when one does.
    """

    def __init__(self, num_workers: int, batches_in_flight: int) -> None:
        self.process = os.getpid()
        self.num_workers = num_workers
        self.workers = Workers(num_workers, batches_in_flight)
        self.runners = Runners(batches_in_flight)  # After the workers, so that at exit they are stopped first.
        self.interpreters = ThreadPoolExecutor(num_workers, "stoker-interpreter")
        self.tickets = itertools.count()
