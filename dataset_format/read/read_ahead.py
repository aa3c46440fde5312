"""Reading an epoch's samples before their batches ask for them, within a budget of bytes.

The order is planned a *window* of many batches at a time. A window's samples are sorted into *runs* of neighbours in
the file, and its runs are grouped into *tasks*, each of which is read into one `Piece` of memory. Threads read the
tasks in the order in which batches first need them, and the next window is planned as soon as one begins.

Only batches hold references to tasks. So a task's memory is freed, and its share of the budget is returned, when its
last batch is done or the epoch is abandoned.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..common.errors import StokerError
from ..common.memory import Array
from ..common.threads import give_up_at_exit, renew_after_fork
from ..sample import StoredSample
from .piece import Piece, Runs
from .storage import SEGMENT, BatchT, Claim, Resident, Storage

_log = logging.getLogger(__name__)

# Drawn batches are small Python objects, but a window of one-sample batches would hold very many.
_MOST_WINDOW_BATCHES = 1 << 15
# Batches that are needed now may exceed the budget by the size of this many batches. The alternative, reading each
# batch apart from its window, would read some samples twice.
_OVERDRAFT_BATCHES = 16
# Closing waits no longer than this for reads in progress, since a server may never answer.
_CLOSING_SECONDS = 2


class RunLimits(NamedTuple):
    """How samples become reads. Block `b` is the samples from index `b * block_length`; no run crosses blocks."""

    block_length: int
    #: Whether a run is a whole block, and not only the samples that are wanted of it.
    whole_blocks: bool = False
    #: Whether short runs are joined into tasks of about a block's length.
    groups_runs: bool = False


class Window(NamedTuple):
    """The reads that a stretch of the order needs."""

    runs: Runs  # In the order of their first use.
    task_bounds: Array  # Task `t` reads the runs from `task_bounds[t]` to `task_bounds[t + 1]`.
    run_of: Array  # For each wanted sample, the number of its run,
    task_of: Array  # and of its task.


def plan_window(storage: Storage, wanted: Array, run_limits: RunLimits) -> Window:
    samples, first_uses, places = np.unique(wanted, return_index=True, return_inverse=True)
    shards, blocks = storage.shard_numbers(samples), samples // run_limits.block_length
    begins_run = np.ones(len(samples), bool)
    begins_run[1:] = (np.diff(shards) != 0) | (np.diff(blocks) != 0)
    if not run_limits.whole_blocks:
        begins_run[1:] |= np.diff(samples) != 1
    heads = np.flatnonzero(begins_run)
    if run_limits.whole_blocks:
        runs = whole_blocks(storage, samples[heads], run_limits.block_length)
    else:
        runs = Runs(samples[heads], np.diff(heads, append=len(samples)))
    by_use = np.argsort(np.minimum.reduceat(first_uses, heads))
    runs = Runs(runs.firsts[by_use], runs.counts[by_use])
    run_of = np.argsort(by_use)[np.cumsum(begins_run) - 1][places].astype(np.int64, copy=False)
    groups = (
        (np.cumsum(runs.counts) - 1) // run_limits.block_length if run_limits.groups_runs else np.arange(len(heads))
    )
    _, task_heads, task_of_run = np.unique(groups, return_index=True, return_inverse=True)
    return Window(runs, np.append(task_heads, len(heads)), run_of, task_of_run[run_of])


def whole_blocks(storage: Storage, indices: Array, block_length: int) -> Runs:
    """For each index, the part of its block that lies in its file."""
    shards, starts = storage.shard_numbers(indices), indices // block_length * block_length
    firsts = np.maximum(starts, storage.shard_bounds[shards])
    return Runs(firsts, np.minimum(starts + block_length, storage.shard_bounds[shards + 1]) - firsts)


def longest_dense_block(wanted: Array, num_samples: int, longest: int) -> int:
    """Halve the block length, from `longest`, until reading whole blocks adds at most 25% to the wanted samples."""
    samples, length = np.unique(wanted), longest
    while length > 1:
        blocks = np.unique(samples // length)
        if np.minimum(num_samples - blocks * length, length).sum() <= 1.25 * len(samples):
            break
        length //= 2
    return length


class PendingRead(NamedTuple):
    """A read that is ready to start: the bytes of the budget that it will take, and the call that performs it."""

    size: int
    read: Callable[[], Piece]


class ReadAheadLimits(NamedTuple):
    """How a storage wants its reads planned and run. `budget` is in bytes, and `window_length` in samples."""

    run_limits: RunLimits
    prepare: Callable[[Runs], PendingRead]
    threads: int
    window_length: int
    budget: float


class ReadTask:
    """Runs that are read together. Their segments go into the window's `table`, from row `first_run` on."""

    def __init__(self, runs: Runs, table: Array, first_run: int) -> None:
        self.runs, self.table, self.first_run = runs, table, first_run
        self.lock = threading.Lock()
        self.pending: PendingRead | None = None
        self.piece: Piece | None = None
        self.error: Exception | None = None


class HeldBatch:
    """One batch's samples in memory, which Python code can also reach by index."""

    def __init__(self, indices: Array, run_of: Array, task_of: Array, tasks: dict[int, ReadTask]) -> None:
        self.indices, self.run_of, self._task_of, self.tasks = indices, run_of, task_of, tasks

    def sample(self, storage: Storage, index: int) -> StoredSample | None:
        for place in np.flatnonzero(self.indices == index)[:1]:
            task = self.tasks[self._task_of[place]]
            if task.piece is not None and task.piece.has_values:
                return task.piece.sample(storage, self.run_of[place] - task.first_run, index)
        return None


class _Reader(threading.Thread):
    def __init__(self, work: Callable[[], None], storage: Storage) -> None:
        super().__init__(target=work, name="stoker-reader", daemon=True)
        self.storage = weakref.ref(storage)


def stop_reading(storage: Storage) -> None:
    """Wait for a closed storage's reader threads, each of which ends after the read that it has begun."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    for thread in threading.enumerate():
        if isinstance(thread, _Reader) and thread.storage() is storage:
            with contextlib.suppress(RuntimeError):  # It is still starting, or it is this thread.
                thread.join(max(deadline - time.monotonic(), 0))


class ReadAhead:
    """Reads ahead for one pass over the batches. It enters each batch in `held` for as long as that is in use."""

    def __init__(
        self, storage: Storage, policy: ReadAheadLimits, held: weakref.WeakValueDictionary[int, HeldBatch]
    ) -> None:
        self._storage, self._policy, self._held = storage, policy, held
        self._queue: deque[weakref.ref[ReadTask]] = deque()
        self._tasks = weakref.WeakSet[ReadTask]()
        self._lock = threading.RLock()  # The garbage collector may call `_release` on a thread that holds it.
        self._used = self._num_threads = 0
        self._is_abandoned = False
        renew_after_fork(self, ReadAhead._forget_threads)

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
        window = plan_window(self._storage, np.concatenate([batch.indices for batch in drawn]), self._policy.run_limits)
        (firsts, counts), bounds = window.runs, window.task_bounds.tolist()
        table = np.zeros(len(firsts), SEGMENT)
        tasks = [ReadTask(Runs(firsts[a:b], counts[a:b]), table, a) for a, b in pairwise(bounds)]
        _log.debug("%s: planned %d batches as %d reads", self._storage.name, len(drawn), len(tasks))
        self._tasks.update(tasks)
        self._queue.extend(map(weakref.ref, tasks))
        claims: deque[tuple[BatchT, Claim]] = deque()
        start = 0
        for batch in drawn:
            own, start = slice(start, start + len(batch.indices)), start + len(batch.indices)
            needed = {number: tasks[number] for number in sorted(set(window.task_of[own].tolist()))}
            held = HeldBatch(batch.indices, window.run_of[own], window.task_of[own], needed)
            claims.append((batch, partial(self._acquire, held, table)))
        return claims

    def _acquire(self, held: HeldBatch, table: Array) -> Resident:
        self._storage.check_open()
        for task in held.tasks.values():
            if task.piece is not None:
                continue
            self._storage.check_open()
            give_up_at_exit()
            if self._is_abandoned:
                raise StokerError("the epoch was abandoned")
            self._start_threads()
            overdraft = _OVERDRAFT_BATCHES * len(held.indices) * self._storage.sample_size
            if not self._run(task, overdraft):  # The window's samples are far larger than the mean. Read only these.
                return self._storage.acquire(held.indices)
            if task.error is not None:
                raise task.error
        self._held[id(held)] = held
        return Resident(table, held.run_of, held)

    def _run(self, task: ReadTask, overdraft: int = 0) -> bool:
        """Run a task unless that was done. False means that the budget has no room for it."""
        with task.lock:
            if task.piece is not None or task.error is not None:
                return True
            try:
                task.pending = task.pending or self._policy.prepare(task.runs)
                with self._lock:
                    if self._used + task.pending.size > self._policy.budget + overdraft:
                        return False
                    self._charge(task, task.pending.size)
                piece = task.pending.read()
                if piece.late_bytes:
                    self._charge(task, piece.late_bytes)
                task.table[task.first_run : task.first_run + len(piece.segments)] = piece.segments
                task.piece = piece
            except Exception as error:
                task.error = error
            return True

    def _charge(self, task: ReadTask, size: int) -> None:
        """Count bytes against the budget for as long as the task lives."""
        with self._lock:
            self._used += size
        weakref.finalize(task, self._release, size).atexit = False

    def _release(self, size: int) -> None:
        with self._lock:
            self._used -= size

    def _forget_threads(self) -> None:
        """A forked child has none of the reader threads, so it reads their unfinished tasks again itself."""
        self._lock, self._num_threads = threading.RLock(), 0
        for task in self._tasks:
            task.lock = threading.Lock()

    def _start_threads(self) -> None:
        """Top up the reader threads. Each ends by itself when the queue is empty or the budget is used up."""
        with self._lock:
            is_nearly_full = self._num_threads == 0 and self._used > 0.95 * self._policy.budget
            count = 0 if is_nearly_full else min(self._policy.threads - self._num_threads, len(self._queue))
            self._num_threads += count
        for _ in range(count):
            _Reader(self._work, self._storage).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._is_abandoned or self._storage.is_closed or not self._queue:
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
    """Take batches until another of the same size would bring them past `length` samples. Takes at least one."""
    drawn, count = [], 0
    for batch in batches:
        drawn.append(batch)
        count += len(batch.indices)
        if count + len(batch.indices) > length or len(drawn) >= _MOST_WINDOW_BATCHES:
            break
    return drawn
