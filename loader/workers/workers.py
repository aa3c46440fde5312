"""Worker threads, which take samples through a job's steps without ever running Python.

A busy training loop holds the GIL for 5 ms at a time, which is longer than a slice of a batch takes. So each
worker makes one call into compiled code and stays there. It claims slices of the oldest job with an atomic
counter, and sleeps on a lock of its own when there are none.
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
from ...pipeline.jit.kernels import brief_kernel, compile_for, inline, kernel, routine
from ...pipeline.memory import DATA, FRAMES
from ...pipeline.memory import ROW as ROW_COLUMN
from ...pipeline.simd.access import end_streaming, prefetch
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
from .job import BLANK, DAMAGED, DONE, RAISED, REPORTED, STEP, TIMED_EVERY, Job, job_at, outcome_of
from .verify import locate, prefetch_row, prefetch_values, state_of, verify


@inline
def _registers_for(job: Job, scratch: int, sample: int) -> Span:
    """Fill in the addresses that steps need for one sample. These *registers* lie at the start of the scratch."""
    registers = span_at(scratch, FIRST_BUFFER + job.num_buffers, np.int64)
    state, buffers = state_of(job, sample), span_at(job.buffers, 2 * job.num_buffers, np.int64)
    registers[SCRATCH] = registers[OWN] = scratch
    registers[INDEX] = job.indices + 8 * sample
    registers[ROW] = state[ROW_COLUMN]
    for number in range(job.num_buffers):
        registers[FIRST_BUFFER + number] = buffers[2 * number] + sample * buffers[2 * number + 1]
    return registers


@inline
def _begin(job: Job, step: Any, registers: Span, sample: int) -> None:
    registers[KEY] = span_at(job.keys, job.count, np.int64)[sample] ^ step.stream
    registers[STORAGE_STATE] = address_of(state_of(job, step.lane * job.count + sample))
    registers[ERROR_CODE] = 0
    if step.input_register:
        registers[VALUE] = registers[step.input_register]
    if step.clear_size:
        clear(span_at(registers[SCRATCH] + step.clear_offset, step.clear_size, np.uint8))
    if step.num_blanks:
        _fill_blanks(step, registers[SCRATCH], state_of(job, sample)[FRAMES])


@routine
def _fill_blanks(step: Any, scratch: int, frames: int) -> None:
    """Copy a step's settings and words to the scratch memory, and put the sides of the sample in hand into them."""
    own = span_at(scratch + step.copy_offset, step.template_size // 8, np.int64)
    copy(span_at(step.template, len(own), np.int64), own)
    blanks = span_at(step.blanks, step.num_blanks, BLANK)
    for number in range(len(blanks)):
        blank = blanks[number]
        own[blank.position] = span_at(frames, blank.word + 1, np.int64)[blank.word] * blank.factor


@inline
def _end(job: Job, step: Any, registers: Span) -> None:
    if step.output_register and registers[VALUE] != registers[step.output_register]:
        size = span_at(job.buffers, 2 * job.num_buffers, np.int64)[2 * (step.output_register - FIRST_BUFFER) + 1]
        copy(span_at(registers[VALUE], size, np.uint8), span_at(registers[step.output_register], size, np.uint8))


@routine
def _run_steps(job: Job, scratch: int, sample: int, first: int, last: int) -> bool:
    """Run the steps from `first` up to `last` on one sample, fill in its outcome, and return whether all succeeded.

    After a success, the outcome's `step` is the next one to run: `last`, or a later one if a branch was skipped.
    """
    registers, steps = _registers_for(job, scratch, sample), span_at(job.steps, last, STEP)
    outcome, number = outcome_of(job, sample), first
    is_timed = job.ticks != 0 and sample % TIMED_EVERY == 0
    while number < last:
        step, started = steps[number], read_clock() if is_timed else 0
        if sample + 1 < job.count:
            prefetch_values(job, sample + 1, number, last)
        _begin(job, step, registers, sample)
        status, exception = try_call(step.entry, step.words + (scratch if step.num_blanks else 0), scratch)
        if status:
            outcome.kind, outcome.step, outcome.first, outcome.second = RAISED, number, status, exception
            return False
        if registers[ERROR_CODE] != 0 and registers[ERROR_CODE] != SKIP:
            outcome.kind, outcome.step = REPORTED, number
            outcome.first, outcome.second = registers[ERROR_CODE], registers[ERROR_VALUE]
            return False
        _end(job, step, registers)
        if is_timed:
            atomic_add(span_at(job.ticks, last, np.int64), number, read_clock() - started)
        number += 1
        if registers[ERROR_CODE] == SKIP:
            number += registers[ERROR_VALUE]
            # The last skipped step may be the one that copies its output into the batch buffer.
            _end(job, span_at(job.steps, number, STEP)[number - 1], registers)
    outcome.kind, outcome.step = DONE, number
    return True


@routine
def run_slice(job: Job, scratch: int, start: int, stop: int) -> int:
    """Run all steps on some samples. Returns how many of them failed or need Python."""
    if job.segments:
        for lane in range(job.num_lanes):
            for entry in range(lane * job.count + start, lane * job.count + stop):
                prefetch_row(job, entry)
        for sample in range(start, stop):
            if not locate(job, sample):
                outcome_of(job, sample).kind = DAMAGED
        # Each sample is on a page of its own. Asked for together, the CPU looks up their addresses in parallel.
        for lane in range(job.num_lanes):
            for entry in range(lane * job.count + start, lane * job.count + stop):
                prefetch(state_of(job, entry)[DATA])
    unfinished = 0
    for sample in range(start, stop):
        outcome = outcome_of(job, sample)
        if job.segments and outcome.kind == DONE and not verify(job, sample):
            outcome.kind = DAMAGED
        if outcome.kind == DAMAGED or not _run_steps(job, scratch, sample, 0, job.num_steps):
            unfinished += 1
    end_streaming()  # Steps may have written the batch with streaming stores, which other threads must now see.
    return unfinished


@kernel
def run_steps(job_address: int, scratch: int, sample: int, first: int, last: int) -> bool:
    """Run some compiled steps on one sample, for a Python thread."""
    succeeded = _run_steps(job_at(job_address), scratch, sample, first, last)
    end_streaming()
    return succeeded


@brief_kernel
def begin_step(job_address: int, scratch: int, sample: int, number: int) -> None:
    """Set the registers for a step that Python runs."""
    job = job_at(job_address)
    _begin(job, span_at(job.steps, number + 1, STEP)[number], _registers_for(job, scratch, sample), sample)


@brief_kernel
def raise_outcome(status: int, exception: int) -> None:
    rethrow(status, exception)


# The threads share two tables of integers: a *slot* for each job in progress, and a *state* for each worker. A row
# takes two cache lines, so that threads which write to neighbouring rows do not slow each other down.
_WIDTH = 16
# A slot's columns. The first two count slices.
_UNCLAIMED, _UNFINISHED, _FAILURES, _TICKET, _JOB, _DONE_LOCK = range(6)
# A state's columns.
_ASLEEP, _WAKE_LOCK, _STOP = range(3)

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_unlock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


class Workers:
    """`count` threads that serve up to `most_jobs` callers of `run` at once. They end when this object is collected."""

    def __init__(self, count: int, most_jobs: int) -> None:
        self._slots, self._states = np.zeros((most_jobs, _WIDTH), np.int64), np.zeros((count, _WIDTH), np.int64)
        self._slots[:, _DONE_LOCK] = [_held_lock() for _ in range(most_jobs)]
        self._states[:, _WAKE_LOCK] = [_held_lock() for _ in range(count)]
        self._free_slots: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(most_jobs):
            self._free_slots.put(slot)
        load_kernels()
        threads: list[threading.Thread] = []
        #: Ends the threads. No job may be in progress.
        self.close = weakref.finalize(self, _stop, threads, self._slots, self._states, os.getpid())
        for number in range(count):
            arguments = self._slots, self._states, number
            thread = threading.Thread(target=_serve, args=arguments, name=f"stoker-worker-{number}", daemon=True)
            thread.start()
            threads.append(thread)

    def run(self, job_address: int, ticket: int) -> int:
        """Run a job, after those with lower tickets. Returns how many of its samples failed or need Python."""
        slot = self._free_slots.get()
        try:
            return _submit_and_wait(self._slots, self._states, slot, job_address, ticket)
        finally:
            self._free_slots.put(slot)


def _held_lock() -> int:
    lock: int = _allocate_lock()
    _try_lock(lock, 0)
    return lock


def load_kernels() -> None:
    """Compile the workers' kernels on the caller's thread, where Ctrl-C works and an error is seen."""
    slots = states = np.zeros((1, _WIDTH), np.int64)
    compile_for(_serve, slots, states, 0)
    compile_for(_submit_and_wait, slots, states, 0, 0, 0)
    compile_for(_tell_to_stop, states)


def _stop(threads: list[threading.Thread], slots: Array, states: Array, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has the memory, but not the threads.
        return
    _tell_to_stop(states)
    with contextlib.suppress(RuntimeError):  # The garbage collector can run this on a worker that is starting.
        for thread in threads:
            thread.join()
        for lock in [*slots[:, _DONE_LOCK].tolist(), *states[:, _WAKE_LOCK].tolist()]:
            _unlock(lock)
            _free_lock(lock)


@inline
def _row(table: Array, number: int) -> Span:
    return span_of(table)[number * _WIDTH : (number + 1) * _WIDTH]


@inline
def _oldest_open_slot(slots: Array) -> int:
    oldest, lowest = -1, 0
    for number in range(len(slots)):
        slot = _row(slots, number)
        if atomic_load(slot, _UNCLAIMED) > 0 and (oldest < 0 or atomic_load(slot, _TICKET) < lowest):
            oldest, lowest = number, atomic_load(slot, _TICKET)
    return oldest


@inline
def _wake(states: Array, most: int) -> None:
    for number in range(len(states)):
        state = _row(states, number)
        if most > 0 and atomic_swap(state, _ASLEEP, 0):
            release_lock(state[_WAKE_LOCK])
            most -= 1


@inline
def _sleep(slots: Array, state: Span) -> None:
    # The worker marks itself as asleep before it looks for work once more. So a job that arrives just now is either
    # seen here, or its submitter sees the mark and wakes the worker.
    atomic_swap(state, _ASLEEP, 1)
    is_needed = _oldest_open_slot(slots) >= 0 or atomic_load(state, _STOP) != 0
    if not (is_needed and atomic_swap(state, _ASLEEP, 0)):
        acquire_lock(state[_WAKE_LOCK])


@inline
def _work_on(slot: Span, worker: int) -> None:
    remaining = atomic_add(slot, _UNCLAIMED, -1)
    if remaining <= 0:
        return
    # The job may be read only after a slice is claimed. Until that slice is done, the job cannot end and be freed.
    job = job_at(slot[_JOB])
    start = (-(-job.count // job.slice_size) - remaining) * job.slice_size
    if not atomic_load(span_at(job.cancelled, 1, np.int64), 0):
        scratch = span_at(job.scratch, worker + 1, np.int64)[worker]
        atomic_add(slot, _FAILURES, run_slice(job, scratch, start, min(start + job.slice_size, job.count)))
    if atomic_add(slot, _UNFINISHED, -1) == 1:
        release_lock(slot[_DONE_LOCK])


@kernel
def _serve(slots: Array, states: Array, worker: int) -> None:
    state = _row(states, worker)
    while True:
        number = _oldest_open_slot(slots)
        if number >= 0:
            _work_on(_row(slots, number), worker)
        elif atomic_load(state, _STOP):
            return
        else:
            _sleep(slots, state)


@kernel
def _submit_and_wait(slots: Array, states: Array, number: int, job_address: int, ticket: int) -> int:
    slot, job = _row(slots, number), job_at(job_address)
    slices = -(-job.count // job.slice_size)
    slot[_JOB], slot[_TICKET], slot[_UNFINISHED], slot[_FAILURES] = job_address, ticket, slices, 0
    atomic_swap(slot, _UNCLAIMED, slices)
    _wake(states, slices)
    acquire_lock(slot[_DONE_LOCK])
    return int(slot[_FAILURES])


@brief_kernel
def _tell_to_stop(states: Array) -> None:
    for number in range(len(states)):
        atomic_swap(_row(states, number), _STOP, 1)
    _wake(states, len(states))
