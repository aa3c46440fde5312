"""An ordered map over worker processes that notices when one dies.

`multiprocessing.Pool` waits for ever on a killed worker, and `ProcessPoolExecutor` can neither say
what the worker was doing nor stop a busy one.

Sending a worker's result to the writer, whose one process must take in the bytes of all workers.

One worker process of `ordered_map`, as its parent sees it and from within.
"""

from __future__ import annotations

import ctypes
import gc
import io
import mmap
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
from typing import Any, Generic, NamedTuple, TypeVar

# A connection would copy these four more times: pickling, gathering the pieces, joining them, and unpickling.
_LARGE_BYTES = 64 << 10


def send_reply(connection: Any, reply: object) -> None:
    """Large `bytes` in the reply follow it as they are, and arrive as `bytearray`."""
    message = io.BytesIO()
    pickler = _Pickler(message)
    pickler.dump(reply)
    connection.send_bytes(message.getvalue())
    for data in pickler.large:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(connection.fileno(), rest) :]


def receive_reply(connection: Any) -> Any:
    return _Unpickler(connection).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(
            file, protocol=5
        )  # Under older ones, arrays hand over `bytes` and insist on getting them back.
        self.large: list[bytes] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not bytes or len(value) < _LARGE_BYTES or not hasattr(os, "readv"):
            return None
        self.large.append(value)
        return len(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, connection: Any) -> None:
        super().__init__(io.BytesIO(connection.recv_bytes()))
        self._connection = connection

    def persistent_load(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := os.readv(self._connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
        return data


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
