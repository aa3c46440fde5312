"""An ordered map over worker processes that notices when one dies.

`multiprocessing.Pool` waits for ever on a killed worker, and `ProcessPoolExecutor` can neither say
what the worker was doing nor stop a busy one.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import time
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import wait
from typing import Any

from .worker_process import Reply, Result, Task, Worker, new_room

#: Results that may wait for an earlier one, for each worker. This bounds memory behind a slow task.
_RESULTS_AHEAD = 3
#: Drawing tasks from a slow source stops after this long to deliver what is done, so that progress shows.
_FEEDING_SECONDS = 0.1


def new_progress_slot() -> Any:
    """Two integers in which a task says where it is."""
    return (ctypes.c_int64 * 2)(-1, -1)


def ordered_map(
    work: Callable[[Task, Any, memoryview], Result], tasks: Iterable[Task], num_workers: int
) -> Generator[tuple[Result, memoryview], None, None]:
    """Yield `work(task, progress_slot, room)` and the room for each task. The first failure in task order is raised.

    A room may be empty. What a task leaves in it lasts until the next result is asked for.
    """
    if num_workers == 1 or multiprocessing.current_process().daemon:  # Daemons cannot have children.
        slot, room = new_progress_slot(), new_room()
        for task in tasks:
            yield work(task, slot, room), room
        return
    workers: list[Worker[Task, Result]] = []
    finished: dict[int, Reply] = {}
    numbered, sent, delivered, exhausted = iter(tasks), 0, 0, False
    try:
        while True:
            deadline, is_slow = time.monotonic() + _FEEDING_SECONDS, False
            while not exhausted and not is_slow and sent - delivered < _RESULTS_AHEAD * num_workers:
                idle = next((worker for worker in workers if worker.task_number is None), None)
                if idle is None and len(workers) == num_workers:
                    break
                try:
                    task = next(numbered)
                except StopIteration:
                    exhausted = True
                    break
                if idle is None:
                    workers.append(idle := Worker(work, _RESULTS_AHEAD))
                idle.send(sent, task, delivered)
                sent, is_slow = sent + 1, time.monotonic() > deadline
            if delivered == sent:
                return
            if is_slow or delivered not in finished:
                busy = [worker for worker in workers if worker.task_number is not None]
                handles = [handle for worker in busy for handle in (worker.connection, worker.process.sentinel)]
                # A worker's own children keep its pipes open, so its death is also polled for.
                wait(handles, 0 if is_slow else 1.0)
                for worker in busy:
                    finished.update(worker.collect())
                if not is_slow:
                    continue  # The workers that just finished get their next tasks first.
            while delivered in finished:
                outcome, room = finished.pop(delivered)
                if isinstance(outcome, BaseException):
                    raise outcome
                delivered += 1
                yield outcome, room
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:  # They end side by side, which takes a while with torch loaded.
            worker.close()
