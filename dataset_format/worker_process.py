"""One worker process of `ordered_map`, as its parent sees it and from within."""

from __future__ import annotations

import ctypes
import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from .replies import receive_reply, send_reply

Task = TypeVar("Task")
Result = TypeVar("Result")

#: A room is memory in which a task leaves bytes for the parent, whose one process could not take in all workers'
#: through pipes. Only the part that is used takes up memory.
ROOM_BYTES = 8 << 20
NO_ROOM = memoryview(b"")


class WorkerDiedError(Exception):
    """A worker process ended. `progress` is what it last stored in its progress slot."""

    def __init__(self, exit_code: int | None, progress: tuple[int, int]) -> None:
        if exit_code is not None and exit_code < 0:
            super().__init__(f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})")
        else:
            super().__init__(f"exited with code {exit_code}")
        self.progress = progress


class Reply(NamedTuple):
    outcome: Any  # A result or an exception.
    room: memoryview


def new_room() -> memoryview:
    """Forked processes share it. It has no name, so nothing is left behind and no small `/dev/shm` limits it."""
    return memoryview(mmap.mmap(-1, ROOM_BYTES))


def _context() -> Any:
    """The start method that the user chose or, on Linux, fork.

    From Python 3.14 the default would import the script anew in each worker, and refuse closures. Any use of
    multiprocessing sets that default, so a fork server cannot be told from no choice.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context("fork" if sys.platform == "linux" and method != "spawn" else method)


class Worker(Generic[Task, Result]):
    """One process with at most one task, so that neither side ever writes to a peer that is writing."""

    def __init__(self, work: Callable[[Task, Any, memoryview], Result], num_rooms: int) -> None:
        self.task_number: int | None = None
        context = _context()
        self._rooms = [new_room() for _ in range(num_rooms if context.get_start_method() == "fork" else 0)]
        self._tenants = [-1] * len(self._rooms)  # The last task that each room was given to.
        self._progress = context.RawArray(ctypes.c_int64, [-1, -1])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs, self._progress, self._rooms), daemon=True)
        with theirs:
            self.process.start()

    def send(self, number: int, task: Task, first_needed: int) -> None:
        """The task gets a room, if there is one that no task from `first_needed` on has."""
        self.task_number = number
        room = next((room for room, tenant in enumerate(self._tenants) if tenant < first_needed), None)
        if room is not None:
            self._tenants[room] = number
        try:
            self.connection.send((task, room))
        except ConnectionError:
            raise self._death() from None

    def collect(self) -> dict[int, Reply]:
        """The reply to the worker's task, by its number, if it is there."""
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
        room = self._rooms[self._tenants.index(number)] if number in self._tenants else NO_ROOM
        return {number: Reply(outcome, room)}

    def close(self) -> None:
        """Call it once the process has been killed."""
        self.process.join()
        self.connection.close()

    def _death(self) -> WorkerDiedError:
        self.process.join(5)
        return WorkerDiedError(self.process.exitcode, (self._progress[0], self._progress[1]))


def _serve(work: Callable[..., Any], connection: Any, progress: Any, rooms: list[memoryview]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # Collecting would copy every page of the objects that a fork shares with its parent.
    if "torch" in sys.modules:  # OpenMP hangs in a forked child that asks for its parent's threads.
        sys.modules["torch"].set_num_threads(1)
    while True:
        try:
            task, room = connection.recv()
        except EOFError:
            return
        reply: tuple[Any, BaseException | None]
        try:
            reply = work(task, progress, NO_ROOM if room is None else rooms[room]), None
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
