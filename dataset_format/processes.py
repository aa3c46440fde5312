"""An ordered map over worker processes that notices when one dies.

`multiprocessing.Pool` waits for ever on a killed worker, and `ProcessPoolExecutor` can neither say
what the worker was doing nor stop a busy one.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

from .replies import receive_reply, send_reply

Task = TypeVar("Task")
Result = TypeVar("Result")

#: Results that may wait for an earlier one, for each worker. This bounds memory behind a slow task.
_RESULTS_AHEAD = 3
#: Drawing tasks from a slow source stops after this long to deliver what is done, so that progress shows.
_FEEDING_SECONDS = 0.1


class WorkerDiedError(Exception):
    """A worker process ended. `progress` is what it last stored in its progress slot."""

    def __init__(self, exit_code: int | None, progress: tuple[int, int]) -> None:
        if exit_code is not None and exit_code < 0:
            super().__init__(f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})")
        else:
            super().__init__(f"exited with code {exit_code}")
        self.progress = progress


def new_progress_slot() -> Any:
    """Two integers in which a task says where it is."""
    return (ctypes.c_int64 * 2)(-1, -1)


def ordered_map(
    work: Callable[[Task, Any], Result], tasks: Iterable[Task], num_workers: int
) -> Generator[Result, None, None]:
    """Yield `work(task, progress_slot)` for each task. The first failure in task order is raised."""
    if num_workers == 1 or multiprocessing.current_process().daemon:  # Daemons cannot have children.
        slot = new_progress_slot()
        for task in tasks:
            yield work(task, slot)
        return
    workers: list[_Worker[Task, Result]] = []
    finished: dict[int, Result | BaseException] = {}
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
                    workers.append(idle := _Worker(work))
                idle.send(sent, task)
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
                outcome = finished.pop(delivered)
                if isinstance(outcome, BaseException):
                    raise outcome
                delivered += 1
                yield outcome
    finally:
        for worker in workers:
            worker.stop()


def _context() -> Any:
    """The start method that the user chose or, on Linux, fork.

    From Python 3.14 the default would import the script anew in each worker, and refuse closures. Any use of
    multiprocessing sets that default, so a fork server cannot be told from no choice.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context("fork" if sys.platform == "linux" and method != "spawn" else method)


class _Worker(Generic[Task, Result]):
    """One process with at most one task, so that neither side ever writes to a peer that is writing."""

    def __init__(self, work: Callable[[Task, Any], Result]) -> None:
        self.task_number: int | None = None
        context = _context()
        self._progress = context.RawArray(ctypes.c_int64, [-1, -1])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs, self._progress), daemon=True)
        with theirs:
            self.process.start()

    def send(self, number: int, task: Task) -> None:
        self.task_number = number
        try:
            self.connection.send(task)
        except ConnectionError:
            raise self._death() from None

    def collect(self) -> dict[int, Result | BaseException]:
        """The outcome of the worker's task, by its number, if it is there."""
        try:
            if self.task_number is None or not self.connection.poll():
                if not self.process.is_alive():
                    raise EOFError
                return {}
            outcome, cause = receive_reply(self.connection)
        except (EOFError, OSError):
            raise self._death() from None
        if cause is not None:
            outcome.__cause__ = cause
        number, self.task_number = self.task_number, None
        return {number: outcome}

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def _death(self) -> WorkerDiedError:
        self.process.join(5)
        return WorkerDiedError(self.process.exitcode, (self._progress[0], self._progress[1]))


def _serve(work: Callable[[Any, Any], Any], connection: Any, progress: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if "torch" in sys.modules:  # OpenMP hangs in a forked child that asks for its parent's threads.
        sys.modules["torch"].set_num_threads(1)
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        reply: tuple[Any, BaseException | None]
        try:
            reply = work(task, progress), None
        except Exception as error:
            reply = _portable(error), error.__cause__ and _portable(error.__cause__)
        send_reply(connection, reply)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _portable(error: BaseException) -> BaseException:
    """A copy of the error that survives pickling, with its traceback as a note."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if error.__cause__ is None:
        copy.add_note("In the worker process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return copy
