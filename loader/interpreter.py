"""Running a program's steps from Python, for samples and steps that compiled code cannot finish alone."""

from __future__ import annotations

import queue
from typing import Any, NamedTuple

import numpy as np

from ..dataset_format.errors import StokerError
from ..dataset_format.layout import Array
from ..pipeline.builtin import BuiltinOperation
from ..pipeline.context import NEEDS_PYTHON
from ..pipeline.memory import PREPARED, PREPARED_SIZE, array_address, bytes_at
from ..pipeline.operands import ERROR_CODE, ERROR_VALUE, VALUE, view_of
from ..pipeline.step import Step
from .batch import Batch
from .buffers import reserve
from .chain import begin_step, raise_outcome, run_steps
from .job import REPORTED
from .program import PlacedStep, Program


class Pass(NamedTuple):
    """One batch's job, as the Python side holds it."""

    batch: Batch
    job_address: int
    outcomes: Array


def needs_python(outcome: Any) -> bool:
    return bool(outcome["kind"] == REPORTED and outcome["first"] == NEEDS_PYTHON)


def outcome_error(step: Step, outcome: Any, index: int) -> StokerError:
    """The error for a sample on which a compiled step raised or reported one."""
    first, second = int(outcome["first"]), int(outcome["second"])
    if outcome["kind"] == REPORTED:
        return step.failure(step.operation.describe_error(first, second), index)
    try:
        raise_outcome(first, second)
    except BaseException as error:
        return step.failure(error, index)
    raise AssertionError("a failed step left no exception")


class Interpreter:
    """Takes one sample at a time, so that a thread holds at most one decoded image."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._free_scratch: queue.SimpleQueue[Array] = queue.SimpleQueue()

    def run(self, work: Pass, samples: list[int]) -> None:
        """Finish these samples, each from the step in its outcome."""
        try:
            scratch = self._free_scratch.get_nowait()
        except queue.Empty:
            scratch = reserve(self._program.scratch_size)
        try:
            registers = scratch[: 8 * self._program.num_registers].view(np.int64)
            for sample in samples:
                work.batch.cancellation.check()
                self._finish(work, sample, registers)
        finally:
            self._free_scratch.put(scratch)

    def _finish(self, work: Pass, sample: int, registers: Array) -> None:
        index, scratch = int(work.batch.indices[sample]), array_address(registers)
        outcome, placed = work.outcomes[sample], self._program.placed
        prepared: dict[int, Array] = {}
        number = int(outcome["step"])
        while number < len(placed):
            step = placed[number].step
            if not step.is_compiled:
                begin_step(work.job_address, scratch, sample, number)
                _call(placed[number], registers, index)
                number += 1
                continue
            # Prepared bytes are one decoder's, so a run of compiled steps ends before the next decoder.
            last = number + 1
            while last < len(placed) and placed[last].step.is_compiled and not placed[last].step.is_decoder:
                last += 1
            if needs_python(outcome) and step.source.number not in prepared:
                prepared[step.source.number] = _prepare(step, index)
            data = prepared.get(step.source.number)
            state = work.batch.storage_state[sample]
            state[PREPARED], state[PREPARED_SIZE] = (0, 0) if data is None else (array_address(data), data.nbytes)
            if run_steps(work.job_address, scratch, sample, number, last):
                number = int(outcome["step"])
            elif not needs_python(outcome) or data is not None:
                raise outcome_error(placed[outcome["step"]].step, outcome, index)


def _prepare(step: Step, index: int) -> Array:
    assert isinstance(step.operation, BuiltinOperation)
    try:
        return np.ascontiguousarray(step.operation._prepare_sample(step.source.storage.sample(index)))
    except Exception as error:
        raise step.failure(error, index) from error


def _call(placed: PlacedStep, registers: Array, index: int) -> None:
    step = placed.step
    try:
        result = step.function(*view_of(placed.arguments, registers))
        array = None if registers[ERROR_CODE] else step.checked_result(result, 1)
    except BaseException as error:
        raise step.failure(error, index) from error
    if array is None:
        raise step.failure(
            step.operation.describe_error(int(registers[ERROR_CODE]), int(registers[ERROR_VALUE])), index
        )
    spill = placed.spill
    address = registers[placed.output_register] if placed.output_register else registers[spill.register] + spill.offset
    bytes_at(int(address), spill.nbytes).view(array.dtype).reshape(array.shape)[...] = array
    registers[VALUE] = address
