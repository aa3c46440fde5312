"""Reading an epoch's samples before their batches ask for them, within a budget of bytes.

The order is planned a *window* at a time, and the window after the current one is always planned too. Threads run
its *tasks* in the order of first use. Only the claims of batches refer to a task, so its memory is freed, and its
share of the budget returned, once its last batch is done or the epoch is abandoned.

Runs of consecutive samples, read into memory.

Turning a stretch of any order into reads: its samples sorted into runs, and the runs by when they are needed.
"""

from __future__ import annotations

import contextlib
import os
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
from ..common.threads import give_up_at_exit
from ..layout import HEADER
from ..sample import StoredSample
from .storage import SEGMENT, BatchT, Claim, Resident, Storage

# Rows that ask for more than this are checked first, so that one flipped bit cannot ask for all memory.
_LARGEST_UNCHECKED_READ = 32 << 20


class Runs(NamedTuple):
    """Runs of samples, each within one file."""

    firsts: Array
    counts: Array


class Piece:
    """The rows and bytes of some runs, one run after another. `rows` is given first, and tells which bytes to read."""

    #: Whether the bytes are sound and mapped from the disk cache, so that keeping the piece costs no memory.
    is_cached = False

    def __init__(self, storage: Storage, runs: Runs, rows: Array) -> None:
        self.rows, self.shard_numbers = rows, storage.shard_numbers(runs.firsts)
        self.segments = segments = np.zeros(len(runs.firsts), SEGMENT)
        first_rows, flag_bytes = _starts(runs.counts), runs.counts // 8 + 1
        self._verified = np.zeros(int(flag_bytes.sum()), np.uint8)
        segments["first_index"], segments["count"] = runs
        segments["first_position"] = runs.firsts - storage.shard_bounds[self.shard_numbers]
        segments["rows"] = rows.ctypes.data + first_rows * storage.description.row_type.itemsize
        segments["verified"] = self._verified.ctypes.data + _starts(flag_bytes)
        self._find_bytes(storage, first_rows)
        sizes = segments["stop"] - segments["start"]
        self.places, self.data_size = _starts(sizes), int(sizes.sum())

    def attach(self, data: Array) -> None:
        """Give the bytes: each run's `start` to `stop` of its file, at its entry of `places`."""
        self._verified[:] = 0
        self.data = data
        self.segments["data"] = data.ctypes.data + self.places

    def sample(self, storage: Storage, run: int, index: int) -> StoredSample:
        segment, row_type = self.segments[run], storage.description.row_type
        shard = storage.shards[self.shard_numbers[run]]
        row_start = segment["rows"] - self.rows.ctypes.data + (index - segment["first_index"]) * row_type.itemsize
        row = shard.check_row(self.rows.data[row_start : row_start + row_type.itemsize], index, row_type)
        start = int(self.places[run] - segment["start"]) + int(row["offset"][0])
        data = self.data.data[start : start + int(row["size"][0])]
        return StoredSample(storage.description, shard.name, index, row, data)

    def _find_bytes(self, storage: Storage, first_rows: Array) -> None:
        """Each run's bytes are those of its sound rows. A damaged row is reported when its sample is used."""
        segments, rows = self.segments, self.rows.view(storage.description.row_type)
        ends = np.array([storage.shards[number].index_offset for number in self.shard_numbers.tolist()], np.int64)
        limits = np.repeat(ends, segments["count"])
        offsets, sizes = rows["offset"].astype(np.int64), rows["size"].astype(np.int64)
        usable = (sizes >= 0) & (offsets >= HEADER.size) & (offsets <= limits - sizes)

        def span() -> int:
            segments["stop"] = np.maximum.reduceat(np.where(usable, offsets + sizes, HEADER.size), first_rows)
            starts = np.minimum.reduceat(np.where(usable, offsets, limits), first_rows)
            segments["start"] = np.minimum(starts, segments["stop"])
            return int((segments["stop"] - segments["start"]).sum())

        if span() > _LARGEST_UNCHECKED_READ:
            for segment, number, first in zip(segments, self.shard_numbers, first_rows, strict=True):
                own = slice(first, first + segment["count"])
                row_bytes, first_index = rows[own].view(np.uint8).data, int(segment["first_index"])
                usable[own] &= storage.shards[number].intact_rows(row_bytes, first_index, rows.dtype)
            span()


def _starts(sizes: Array) -> Array:
    starts: Array = np.cumsum(sizes) - sizes
    return starts


class RunLimits(NamedTuple):
    """How samples become reads. Block `b` is the samples from index `b * block_length`; no run crosses blocks."""

    block_length: int
    #: Whether a run is a whole block, and not only the samples that are wanted of it.
    whole_blocks: bool = False
    #: Whether short runs are joined into tasks of about a block's length.
    groups_runs: bool = False


class Window(NamedTuple):
    runs: Runs  # In the order of their first use.
    task_bounds: Array  # Task `t` reads the runs from `task_bounds[t]` to `task_bounds[t + 1]`.
    run_of: Array  # For each wanted sample.
    task_of: Array


def plan_window(storage: Storage, wanted: Array, cut: RunLimits) -> Window:
    samples, first_uses, places = np.unique(wanted, return_index=True, return_inverse=True)
    shards, blocks = storage.shard_numbers(samples), samples // cut.block_length
    begins_run = np.ones(len(samples), bool)
    begins_run[1:] = (np.diff(shards) != 0) | (np.diff(blocks) != 0)
    if not cut.whole_blocks:
        begins_run[1:] |= np.diff(samples) != 1
    heads = np.flatnonzero(begins_run)
    if cut.whole_blocks:
        runs = whole_blocks(storage, samples[heads], cut.block_length)
    else:
        runs = Runs(samples[heads], np.diff(heads, append=len(samples)))
    by_use = np.argsort(np.minimum.reduceat(first_uses, heads))
    runs = Runs(runs.firsts[by_use], runs.counts[by_use])
    run_of = np.argsort(by_use)[np.cumsum(begins_run) - 1][places].astype(np.int64, copy=False)
    groups = (np.cumsum(runs.counts) - 1) // cut.block_length if cut.groups_runs else np.arange(len(heads))
    _, task_heads, task_of_run = np.unique(groups, return_index=True, return_inverse=True)
    return Window(runs, np.append(task_heads, len(heads)), run_of, task_of_run[run_of])


def whole_blocks(storage: Storage, indices: Array, block_length: int) -> Runs:
    """For each index, the part of its block that lies in its file."""
    shards, starts = storage.shard_numbers(indices), indices // block_length * block_length
    firsts = np.maximum(starts, storage.shard_bounds[shards])
    return Runs(firsts, np.minimum(starts + block_length, storage.shard_bounds[shards + 1]) - firsts)


def longest_dense_block(wanted: Array, num_samples: int, longest: int) -> int:
    """The longest blocks, halving from `longest`, that hold at most a quarter more than the wanted samples."""
    samples, length = np.unique(wanted), longest
    while length > 1:
        blocks = np.unique(samples // length)
        if np.minimum(num_samples - blocks * length, length).sum() <= 1.25 * len(samples):
            break
        length //= 2
    return length


# Drawn batches are small Python objects, but a window of one-sample batches would hold very many.
_MOST_WINDOW_BATCHES = 1 << 15
# Batches in flight may exceed a budget that is too small for them. Reading them alone would read some samples twice.
_OVERDRAFT_BATCHES = 16
# Closing waits no longer than this for reads in progress, since a server may never answer.
_CLOSING_SECONDS = 2


class Quote(NamedTuple):
    """What some runs will take of the budget, and the call that reads them."""

    size: int
    read: Callable[[], Piece]


class ReadAheadLimits(NamedTuple):
    cut: RunLimits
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
    """One pass. `held` lists the batches that are in use."""

    def __init__(self, storage: Storage, policy: ReadAheadLimits, held: weakref.WeakValueDictionary[int, Held]) -> None:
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
        self._storage.check_open()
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
    drawn, count = [], 0
    for batch in batches:
        drawn.append(batch)
        count += len(batch.indices)
        if count + len(batch.indices) > length or len(drawn) >= _MOST_WINDOW_BATCHES:
            break
    return drawn
