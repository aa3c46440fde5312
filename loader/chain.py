"""Taking samples through a job's steps, in compiled code."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..pipeline.context import SKIP
from ..pipeline.kernels import brief_kernel, inline, kernel, routine
from ..pipeline.memory import ROW as ROW_COLUMN
from ..pipeline.operands import (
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
from ..pipeline.simd.control import atomic_add, read_clock, rethrow, try_call
from ..pipeline.simd.span import Span, address_of, clear, copy, span_at
from .job import DAMAGED, DONE, RAISED, REPORTED, STEP, TIMED_EVERY, Job, job_at, outcome_of
from .locate import locate, prefetch_row, prefetch_values, state_of, verify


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
