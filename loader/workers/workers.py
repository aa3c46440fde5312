"""Worker threads that never enter the interpreter.

A busy training loop holds the GIL for 5 ms at a time, which is longer than a slice of work takes. So
each worker makes one call into compiled code and stays there: it claims slices of the oldest posted
job with an atomic counter, and sleeps on a lock of its own when there are none.

Taking samples through a job's steps, in compiled code.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import threading
import weakref
from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.context import SKIP
from ...pipeline.jit.entry import (
    ERROR_CODE,
    ERROR_VALUE,
    FIRST_BUFFER,
    INDEX,
    KEY,
    OWN,
    ROW,
    SCRATCH,
    STORAGE_STATE,
    VALUE,
)
from ...pipeline.jit.kernels import brief_kernel, inline, kernel, routine
from ...pipeline.memory import ROW as ROW_COLUMN
from ...pipeline.simd.control import (
    acquire_lock,
    atomic_add,
    atomic_load,
    atomic_swap,
    read_clock,
    release_lock,
    rethrow,
    try_call,
)
from ...pipeline.simd.span import Span, address_of, clear, copy, span_at, span_of
from .job import DAMAGED, DONE, RAISED, REPORTED, STEP, TIMED_EVERY, Job, job_at, outcome_of
from .verify import locate, prefetch_row, prefetch_values, state_of, verify


@inline
def _registers_for(job: Job, scratch: int, sample: int) -> Span:
    """Point the registers, which start each thread's scratch, at one sample."""
    registers = span_at(scratch, FIRST_BUFFER + job.num_buffers, np.int64)
    state, buffers = state_of(job, sample), span_at(job.buffers, 2 * job.num_buffers, np.int64)
    registers[SCRATCH] = registers[OWN] = scratch
    registers[INDEX] = job.indices + 8 * sample
    registers[ROW], registers[STORAGE_STATE] = state[ROW_COLUMN], address_of(state)
    for number in range(job.num_buffers):
        registers[FIRST_BUFFER + number] = buffers[2 * number] + sample * buffers[2 * number + 1]
    return registers


@inline
def _begin(job: Job, step: Any, registers: Span, sample: int) -> None:
    registers[KEY] = span_at(job.keys, job.count, np.int64)[sample] ^ step.stream
    registers[ERROR_CODE] = 0
    if step.input_register:
        registers[VALUE] = registers[step.input_register]
    if step.clear_size:
        clear(span_at(registers[SCRATCH] + step.clear_offset, step.clear_size, np.uint8))


@inline
def _end(step: Any, registers: Span) -> None:
    if step.output_register and registers[VALUE] != registers[step.output_register]:
        target = span_at(registers[step.output_register], step.output_size, np.uint8)
        copy(span_at(registers[VALUE], step.output_size, np.uint8), target)


@routine
def _run_steps(job: Job, scratch: int, sample: int, first: int, last: int) -> bool:
    """If it gets through, the outcome's `step` is the next one to run: `last`, or later after a jump."""
    registers, steps = _registers_for(job, scratch, sample), span_at(job.steps, last, STEP)
    outcome, number = outcome_of(job, sample), first
    is_timed = job.ticks != 0 and sample % TIMED_EVERY == 0
    while number < last:
        step, started = steps[number], read_clock() if is_timed else 0
        _begin(job, step, registers, sample)
        status, exception = try_call(step.entry, step.words, scratch)
        if status:
            outcome.kind, outcome.step, outcome.first, outcome.second = RAISED, number, status, exception
            return False
        if registers[ERROR_CODE] != 0 and registers[ERROR_CODE] != SKIP:
            outcome.kind, outcome.step = REPORTED, number
            outcome.first, outcome.second = registers[ERROR_CODE], registers[ERROR_VALUE]
            return False
        _end(step, registers)
        if is_timed:
            atomic_add(span_at(job.ticks, last, np.int64), number, read_clock() - started)
        number += 1
        if registers[ERROR_CODE] == SKIP:
            number += registers[ERROR_VALUE]
            _end(span_at(job.steps, number, STEP)[number - 1], registers)  # It may be its output's last step.
    outcome.kind, outcome.step = DONE, number
    return True


@routine
def run_slice(job: Job, scratch: int, start: int, stop: int) -> int:
    """Run all steps on some samples. Returns how many of them did not get through."""
    if job.segments:
        for sample in range(start, stop):
            prefetch_row(job, sample)
        for sample in range(start, stop):
            if not locate(job, sample):
                outcome_of(job, sample).kind = DAMAGED
    unfinished = 0
    for sample in range(start, stop):
        if sample + 1 < stop:
            prefetch_values(job, sample + 1)
        outcome = outcome_of(job, sample)
        if job.segments and outcome.kind == DONE and not verify(job, sample):
            outcome.kind = DAMAGED
        if outcome.kind == DAMAGED or not _run_steps(job, scratch, sample, 0, job.num_steps):
            unfinished += 1
    return unfinished


@kernel
def run_steps(job_address: int, scratch: int, sample: int, first: int, last: int) -> bool:
    """Run some compiled steps on one sample, for a Python thread."""
    return _run_steps(job_at(job_address), scratch, sample, first, last)


@brief_kernel
def begin_step(job_address: int, scratch: int, sample: int, number: int) -> None:
    """Set the registers for a step that Python runs."""
    job = job_at(job_address)
    _begin(job, span_at(job.steps, number + 1, STEP)[number], _registers_for(job, scratch, sample), sample)


@brief_kernel
def raise_outcome(status: int, exception: int) -> None:
    rethrow(status, exception)


# A post holds one job. It and each worker's bed take two cache lines, so that neighbours do not contend.
_WIDTH = 16
_UNCLAIMED, _UNFINISHED, _FAILURES, _TICKET, _JOB, _DONE_LOCK = range(6)
_ASLEEP, _WAKE_LOCK, _STOP = range(3)

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_unlock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


class Workers:
    """`count` threads that serve up to `most_jobs` callers of `run` at once. They end with this object."""

    def __init__(self, count: int, most_jobs: int) -> None:
        self._posts, self._beds = np.zeros((most_jobs, _WIDTH), np.int64), np.zeros((count, _WIDTH), np.int64)
        self._posts[:, _DONE_LOCK] = [_held_lock() for _ in range(most_jobs)]
        self._beds[:, _WAKE_LOCK] = [_held_lock() for _ in range(count)]
        self._free_posts: queue.SimpleQueue[int] = queue.SimpleQueue()
        for post in range(most_jobs):
            self._free_posts.put(post)
        _load_kernels(self._posts, self._beds)
        threads: list[threading.Thread] = []
        weakref.finalize(self, _stop, threads, self._posts, self._beds, os.getpid())
        for number in range(count):
            arguments = self._posts, self._beds, number
            thread = threading.Thread(target=_serve, args=arguments, name=f"stoker-worker-{number}", daemon=True)
            thread.start()
            threads.append(thread)

    def run(self, job_address: int, ticket: int) -> int:
        """Run a job, after those with lower tickets. Returns how many of its samples did not get through."""
        post = self._free_posts.get()
        try:
            return _post_and_wait(self._posts, self._beds, post, job_address, ticket)
        finally:
            self._free_posts.put(post)


def _held_lock() -> int:
    lock: int = _allocate_lock()
    _try_lock(lock, 0)
    return lock


def _load_kernels(posts: Array, beds: Array) -> None:
    """On the caller's thread, where Ctrl-C can interrupt compiling and an error can be seen."""
    from numba import int64, typeof

    table = typeof(posts)
    _serve.compile((table, table, int64))  # type: ignore[attr-defined]
    _post_and_wait.compile((table, table, int64, int64, int64))  # type: ignore[attr-defined]
    _wake_for_good.compile((typeof(beds),))  # type: ignore[attr-defined]


def _stop(threads: list[threading.Thread], posts: Array, beds: Array, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has the memory, but not the threads.
        return
    _wake_for_good(beds)
    with contextlib.suppress(RuntimeError):  # The garbage collector can run this on a worker that is starting.
        for thread in threads:
            thread.join()
        for lock in [*posts[:, _DONE_LOCK].tolist(), *beds[:, _WAKE_LOCK].tolist()]:
            _unlock(lock)
            _free_lock(lock)


@inline
def _row(table: Array, number: int) -> Span:
    return span_of(table)[number * _WIDTH : (number + 1) * _WIDTH]


@inline
def _oldest_open_post(posts: Array) -> int:
    oldest, lowest = -1, 0
    for number in range(len(posts)):
        post = _row(posts, number)
        if atomic_load(post, _UNCLAIMED) > 0 and (oldest < 0 or atomic_load(post, _TICKET) < lowest):
            oldest, lowest = number, atomic_load(post, _TICKET)
    return oldest


@inline
def _wake(beds: Array, most: int) -> None:
    for number in range(len(beds)):
        bed = _row(beds, number)
        if most > 0 and atomic_swap(bed, _ASLEEP, 0):
            release_lock(bed[_WAKE_LOCK])
            most -= 1


@inline
def _sleep(posts: Array, bed: Span) -> None:
    # Lie down first and look again: a job posted in between either is seen here or finds us asleep.
    atomic_swap(bed, _ASLEEP, 1)
    has_reason_to_rise = _oldest_open_post(posts) >= 0 or atomic_load(bed, _STOP) != 0
    if not (has_reason_to_rise and atomic_swap(bed, _ASLEEP, 0)):
        acquire_lock(bed[_WAKE_LOCK])


@inline
def _work_on(post: Span, worker: int) -> None:
    remaining = atomic_add(post, _UNCLAIMED, -1)
    if remaining <= 0:
        return
    # Only now is it safe to read the job: it cannot end, nor its post be reused, without this slice.
    job = job_at(post[_JOB])
    start = (-(-job.count // job.slice_size) - remaining) * job.slice_size
    if not atomic_load(span_at(job.cancelled, 1, np.int64), 0):
        scratch = span_at(job.scratch, worker + 1, np.int64)[worker]
        atomic_add(post, _FAILURES, run_slice(job, scratch, start, min(start + job.slice_size, job.count)))
    if atomic_add(post, _UNFINISHED, -1) == 1:
        release_lock(post[_DONE_LOCK])


@kernel
def _serve(posts: Array, beds: Array, worker: int) -> None:
    bed = _row(beds, worker)
    while True:
        number = _oldest_open_post(posts)
        if number >= 0:
            _work_on(_row(posts, number), worker)
        elif atomic_load(bed, _STOP):
            return
        else:
            _sleep(posts, bed)


@kernel
def _post_and_wait(posts: Array, beds: Array, number: int, job_address: int, ticket: int) -> int:
    post, job = _row(posts, number), job_at(job_address)
    slices = -(-job.count // job.slice_size)
    post[_JOB], post[_TICKET], post[_UNFINISHED], post[_FAILURES] = job_address, ticket, slices, 0
    atomic_swap(post, _UNCLAIMED, slices)
    _wake(beds, slices)
    acquire_lock(post[_DONE_LOCK])
    return int(post[_FAILURES])


@brief_kernel
def _wake_for_good(beds: Array) -> None:
    for number in range(len(beds)):
        atomic_swap(_row(beds, number), _STOP, 1)
    _wake(beds, len(beds))
