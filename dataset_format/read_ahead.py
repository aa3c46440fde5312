"""Reading an epoch's samples before their batches ask for them, within a budget of bytes.

The order is planned a *window* at a time, and the window after the current one is always planned too. Threads run
its *tasks* in the order of first use. Only the claims of batches refer to a task, so its memory is freed, and its
share of the budget returned, once its last batch is done or the epoch is abandoned.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .errors import StokerError
from .exiting import give_up_at_exit
from .layout import Array
from .pieces import Piece, Runs
from .sample import StoredSample
from .storage import SEGMENT, BatchT, Claim, Resident, Storage
from .windows import Cut, plan_window

# Drawn batches are small Python objects, but a window of one-sample batches would hold very many.
_MOST_WINDOW_BATCHES = 1 << 15
# Batches in flight may exceed a budget that is too small for them. Reading them alone would read some samples twice.
_OVERDRAFT_BATCHES = 16


class Quote(NamedTuple):
    """What some runs will take of the budget, and the call that reads them."""

    size: int
    read: Callable[[], Piece]


class Policy(NamedTuple):
    cut: Cut
    quote: Callable[[Runs], Quote]
    threads: int
    window_length: int
    budget: float


class Task:
    def __init__(self, runs: Runs, table: Array, first_run: int) -> None:
        self.runs, self.table, self.first_run = runs, table, first_run
        self.lock = threading.Lock()
        self.quote: Quote | None = None
        self.piece: Piece | None = None
        self.error: Exception | None = None


class Held:
    """One batch's samples in memory, which Python code can also reach by index."""

    def __init__(self, indices: Array, run_of: Array, task_of: Array, tasks: dict[int, Task]) -> None:
        self.indices, self.run_of, self._task_of, self.tasks = indices, run_of, task_of, tasks

    def sample(self, storage: Storage, index: int) -> StoredSample | None:
        for place in np.flatnonzero(self.indices == index)[:1]:
            task = self.tasks[self._task_of[place]]
            if task.piece is not None:
                return task.piece.sample(storage, self.run_of[place] - task.first_run, index)
        return None


class ReadAhead:
    """One pass. `held` lists the batches that are in use."""

    def __init__(self, storage: Storage, policy: Policy, held: weakref.WeakValueDictionary[int, Held]) -> None:
        self._storage, self._policy, self._held = storage, policy, held
        self._queue: deque[weakref.ref[Task]] = deque()
        self._lock = threading.RLock()  # The garbage collector may return a task's share while it is held.
        self._used = self._num_threads = 0
        self._is_abandoned, self._process = False, os.getpid()

    def claims(self, batches: Iterator[BatchT]) -> Iterator[tuple[BatchT, Claim]]:
        try:
            current = self._plan(batches)
            while current:
                self._start_threads()
                yield current.popleft()
                following = self._plan(batches)
                while current:
                    self._start_threads()
                    yield current.popleft()
                current = following
        except GeneratorExit:
            self._is_abandoned = True
            raise

    def _plan(self, batches: Iterator[BatchT]) -> deque[tuple[BatchT, Claim]]:
        drawn = draw_window(batches, self._policy.window_length)
        if not drawn:
            return deque()
        window = plan_window(self._storage, np.concatenate([batch.indices for batch in drawn]), self._policy.cut)
        (firsts, counts), bounds = window.runs, window.task_bounds.tolist()
        table = np.zeros(len(firsts), SEGMENT)
        tasks = [Task(Runs(firsts[a:b], counts[a:b]), table, a) for a, b in pairwise(bounds)]
        self._queue.extend(map(weakref.ref, tasks))
        claims: deque[tuple[BatchT, Claim]] = deque()
        start = 0
        for batch in drawn:
            own, start = slice(start, start + len(batch.indices)), start + len(batch.indices)
            needed = {number: tasks[number] for number in sorted(set(window.task_of[own].tolist()))}
            held = Held(batch.indices, window.run_of[own], window.task_of[own], needed)
            claims.append((batch, partial(self._acquire, held, table)))
        return claims

    def _acquire(self, held: Held, table: Array) -> Resident:
        for task in held.tasks.values():
            if task.piece is not None:
                continue
            give_up_at_exit()
            if self._is_abandoned:
                raise StokerError("the epoch was abandoned")
            self._start_threads()
            overdraft = _OVERDRAFT_BATCHES * len(held.indices) * self._storage.sample_size
            if not self._run(task, overdraft):  # Its window is far larger than planned, so the batch is read alone.
                return self._storage.acquire(held.indices)
            if task.error is not None:
                raise task.error
        self._held[id(held)] = held
        return Resident(table, held.run_of, held)

    def _run(self, task: Task, overdraft: int = 0) -> bool:
        """Run a task unless that was done. False means that the budget has no room for it."""
        with task.lock:
            if task.piece is not None or task.error is not None:
                return True
            try:
                task.quote = task.quote or self._policy.quote(task.runs)
                with self._lock:
                    if self._used + task.quote.size > self._policy.budget + overdraft:
                        return False
                    self._used += task.quote.size
                weakref.finalize(task, self._release, task.quote.size).atexit = False
                piece = task.quote.read()
                task.table[task.first_run : task.first_run + len(piece.segments)] = piece.segments
                task.piece = piece
            except Exception as error:
                task.error = error
            return True

    def _release(self, size: int) -> None:
        if os.getpid() == self._process:  # In a forked child, the lock may belong to a thread that is not there.
            with self._lock:
                self._used -= size

    def _start_threads(self) -> None:
        """Threads end when there is no work or no room, so nothing needs to stop them."""
        with self._lock:
            is_nearly_full = self._num_threads == 0 and self._used > 0.95 * self._policy.budget
            count = 0 if is_nearly_full else min(self._policy.threads - self._num_threads, len(self._queue))
            self._num_threads += count
        for _ in range(count):
            threading.Thread(target=self._work, name="stoker-reader", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._is_abandoned or not self._queue:
                    self._num_threads -= 1
                    return
                reference = self._queue.popleft()
            task = reference()
            if task is not None and not self._run(task):
                with self._lock:
                    self._queue.appendleft(reference)
                    self._num_threads -= 1
                return


def draw_window(batches: Iterator[BatchT], length: int) -> list[BatchT]:
    drawn, count = [], 0
    for batch in batches:
        drawn.append(batch)
        count += len(batch.indices)
        if count + len(batch.indices) > length or len(drawn) >= _MOST_WINDOW_BATCHES:
            break
    return drawn
