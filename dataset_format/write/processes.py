"""An ordered map over worker processes that notices when one dies.

The standard pools do not serve: `multiprocessing.Pool` waits for ever on a killed worker, and `ProcessPoolExecutor`
can neither say what a dead worker was doing nor stop a busy one.

A worker returns its result through a pipe. A forked worker can also leave bytes in a shared-memory *slot*, which costs
the parent a third of the time. That matters because the one parent process takes in the bytes of all workers.
"""

from __future__ import annotations

import ctypes
import gc
import logging
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import wait
from typing import Any, Generic, NamedTuple, TypeVar

from ..common.errors import StokerError, is_out_of_files, open_files_error
from ..files.local_file import open_file_limit
from .spool import receive, send, spooling_in

Task = TypeVar("Task")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)

#: The size of a slot. Only the pages that a task fills take memory.
SLOT_BYTES = 32 << 20
NO_SLOT = memoryview(b"")
# For each worker, this many results may wait for an earlier one. That bounds the memory used behind a slow task.
_RESULTS_AHEAD = 3
# Drawing tasks from a slow source pauses after this long to deliver finished results, so that the progress bar moves.
_FEEDING_SECONDS = 0.1
# Windows can wait for at most 63 handles at once. Any further workers are polled.
_MOST_AWAITED = 60
# A worker takes a pipe for its tasks and two by which it and its parent notice each other's end. The spare files are
# for the output, the source, and whatever the dataset opens in a worker, which inherits the parent's open files.
_FILES_PER_WORKER, _SPARE_FILES = 3, 16


class WorkerDiedError(Exception):
    """A worker process ended. `progress` is the two integers in which it last said where it was."""

    def __init__(self, exit_code: int | None, progress: tuple[int, int]) -> None:
        if exit_code is not None and exit_code < 0:
            super().__init__(f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})")
        else:
            super().__init__(f"exited with code {exit_code}")
        self.progress = progress


class Reply(NamedTuple):
    outcome: Any  # A result or an exception.
    slot: memoryview


def new_slot() -> memoryview:
    """Memory shared with forked children. Being nameless, it leaves no file behind and needs no `/dev/shm` space."""
    return memoryview(mmap.mmap(-1, SLOT_BYTES))


def _context() -> Any:
    """The start method that the user chose or, on Linux, fork.

    From Python 3.14 the default is a fork server, which imports the script again and refuses closures. Any use of
    multiprocessing records that default as if it had been chosen, so on Linux only a choice of "spawn" is followed.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context("fork" if sys.platform == "linux" and method != "spawn" else method)


class Worker(Generic[Task, Result]):
    """One process. It has one task at a time, so that it and its parent never both block on writing to the pipe."""

    def __init__(self, work: Callable[[Task, Any, memoryview], Result], num_slots: int) -> None:
        self.task_number: int | None = None
        context = _context()
        self._slots = [new_slot() for _ in range(num_slots if context.get_start_method() == "fork" else 0)]
        self._last_tasks = [-1] * len(self._slots)  # The last task that each slot was given to.
        self._progress = context.RawArray(ctypes.c_int64, [-1, -1])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs, self._progress, self._slots), daemon=True)
        with theirs:
            self.process.start()
        _log.debug("started the worker process %s", self.process.pid)

    def send(self, number: int, task: Task, first_needed: int) -> None:
        """Start a task, with a slot if one is free. The results from number `first_needed` on still need theirs."""
        self.task_number = number
        slot = next((slot for slot, last_task in enumerate(self._last_tasks) if last_task < first_needed), None)
        if slot is not None:
            self._last_tasks[slot] = number
        try:
            self.connection.send((task, slot))
        except ConnectionError:
            raise self._death() from None

    def collect(self) -> dict[int, Reply]:
        """The reply to the worker's task, by its number, if it is there."""
        try:
            if self.task_number is None or not self.connection.poll():
                if not self.process.is_alive():
                    raise EOFError
                return {}
            outcome, cause = receive(self.connection)
        except (EOFError, OSError):
            raise self._death() from None
        if cause is not None:
            outcome.__cause__ = cause
        number, self.task_number = self.task_number, None
        slot = self._slots[self._last_tasks.index(number)] if number in self._last_tasks else NO_SLOT
        return {number: Reply(outcome, slot)}

    def close(self) -> None:
        """Call it once the process has been killed."""
        self.process.join()
        self.connection.close()

    def _death(self) -> WorkerDiedError:
        self.process.join(5)
        return WorkerDiedError(self.process.exitcode, (self._progress[0], self._progress[1]))


def _serve(work: Callable[..., Any], connection: Any, progress: Any, slots: list[memoryview]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # A collection would write to every inherited object, and so copy the pages shared with the parent.
    if "torch" in sys.modules:  # OpenMP hangs in a forked child that asks for its parent's threads.
        sys.modules["torch"].set_num_threads(1)
    while True:
        try:
            task, slot = connection.recv()
        except EOFError:
            return
        reply: tuple[Any, BaseException | None]
        try:
            reply = work(task, progress, NO_SLOT if slot is None else slots[slot]), None
        except Exception as error:
            reply = _portable(error), error.__cause__ and _portable(error.__cause__)
        send(connection, reply)
        del reply  # It may hold a large temporary file.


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


def _start_worker(work: Callable[[Task, Any, memoryview], Result], num_running: int) -> Worker[Task, Result]:
    try:
        return Worker(work, _RESULTS_AHEAD)
    except OSError as error:
        subject = f"cannot start worker process number {num_running + 1}"
        if is_out_of_files(error):
            raise open_files_error(subject) from error
        raise StokerError(
            f"{subject}: {error.strerror}. Memory or the limit on processes (`ulimit -u`) has run out, "
            f"so use fewer workers, such as {max(num_running, 1)}"
        ) from error


def _wait_for_any(busy: list[Worker[Any, Any]], seconds: float) -> None:
    """Wait for a reply or a death. There is a timeout because a dead worker's own children may keep its pipe open."""
    oldest = sorted(busy, key=lambda worker: worker.task_number or 0)[:_MOST_AWAITED]
    wait([worker.connection for worker in oldest], seconds if len(oldest) == len(busy) else min(seconds, 0.005))


def _affordable(num_workers: int) -> int:
    """As many of the workers as the limit on open files allows. Their number has no effect on the results."""
    try:
        in_use = len(os.listdir("/dev/fd"))
    except OSError:  # Windows has no such folder, and no such limit on pipes.
        return num_workers
    most = max((open_file_limit() - in_use - _SPARE_FILES) // _FILES_PER_WORKER, 1)
    if most < num_workers:
        warnings.warn(
            f"using {most} of {num_workers} workers, because a process may have only {open_file_limit()} open files. "
            f"To use all, run `ulimit -n {2 * (in_use + _SPARE_FILES + _FILES_PER_WORKER * num_workers)}` first",
            RuntimeWarning,
            stacklevel=1,
        )
    return min(most, num_workers)


def ordered_map(
    work: Callable[[Task, Any, memoryview], Result],
    tasks: Iterable[Task],
    num_workers: int,
    spool_folder: str | None = None,
) -> Generator[tuple[Result, memoryview], None, None]:
    """Yield the result of `work(task, progress, slot)`, and the slot, for each task in order.

    `progress` is two integers in which the work says where it is, in case its process dies. The slot is empty if
    none was free, and keeps its bytes until the next result is asked for. The first failure in task order is raised.
    """
    num_workers = _affordable(num_workers)
    if num_workers == 1 or multiprocessing.current_process().daemon:  # Daemons cannot have children.
        progress, slot = [-1, -1], new_slot()
        for task in tasks:
            yield work(task, progress, slot), slot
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
                    workers.append(idle := _start_worker(work, len(workers)))
                idle.send(sent, task, delivered)
                sent, is_slow = sent + 1, time.monotonic() > deadline
            if delivered == sent:
                return
            if is_slow or delivered not in finished:
                busy = [worker for worker in workers if worker.task_number is not None]
                _wait_for_any(busy, 0 if is_slow else 1.0)
                with spooling_in(spool_folder):
                    for worker in busy:
                        finished.update(worker.collect())
                if not is_slow:
                    continue  # The workers that just finished get their next tasks first.
            while delivered in finished:
                outcome, slot = finished.pop(delivered)
                if isinstance(outcome, BaseException):
                    raise outcome
                delivered += 1
                yield outcome, slot
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:  # All are killed before any is awaited, since each is slow to end with torch loaded.
            worker.close()
