"""A stage of per-sample steps. The workers take slices of the batch through all of them.

Compiled code cannot finish every sample: an image may need Pillow, and a step may be a Python function. Those samples
are finished by the `Interpreter`, on Python threads.
"""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, wait
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import StokerError
from ...dataset_format.common.memory import Array, array_address, bytes_at, reserve, zeros_keeping_gil
from ...dataset_format.read.storage import Storage
from ...pipeline.builtin import BuiltinOperation
from ...pipeline.context import NEEDS_PYTHON
from ...pipeline.jit.entry import ERROR_CODE, ERROR_VALUE, VALUE, view_of
from ...pipeline.memory import PREPARED, PREPARED_SIZE
from ...pipeline.planning.step import Step
from ...pipeline.sizes import actual_shape
from ..workers.job import DAMAGED, DONE, JOB, OUTCOME, REPORTED, TIMED_EVERY
from ..workers.locator import Locator
from ..workers.step_table import PlacedStep, StepRun, StepTable
from ..workers.workers import begin_step, raise_outcome, run_steps
from .batch import Batch
from .buffers import Allocator

# A slice is long enough for a worker to prefetch its next sample, and short enough that the workers finish together.
_LARGEST_SLICE = 16
_SLICES_PER_WORKER = 16


class RunningJob(NamedTuple):
    """A batch, the address of its job record, and the array in which the workers leave each sample's outcome."""

    batch: Batch
    job_address: int
    outcomes: Array


def needs_python(outcome: Any) -> bool:
    return bool(outcome["kind"] == REPORTED and outcome["first"] == NEEDS_PYTHON)


def outcome_error(step: Step, outcome: Any, index: int) -> StokerError:
    """The exception to raise for a sample on which a compiled step failed."""
    first, second = int(outcome["first"]), int(outcome["second"])
    if outcome["kind"] == REPORTED:
        return step.failure(step.operation.describe_error(first, second), index)
    try:
        raise_outcome(first, second)
    except BaseException as error:
        return step.failure(error, index)
    raise AssertionError("a failed step left no exception")


class Interpreter:
    """Runs steps from Python. It takes one sample at a time, so that a thread holds at most one decoded image."""

    def __init__(self, step_table: StepTable) -> None:
        self._step_table = step_table
        self._free_scratch: queue.SimpleQueue[Array] = queue.SimpleQueue()

    def run(self, work: RunningJob, samples: Iterable[int]) -> None:
        """Finish these samples, each from the step at which the workers left it."""
        with self._registers() as registers:
            for sample in samples:
                work.batch.cancellation.check()
                self._finish(work, sample, registers, None)

    def run_decoded(self, work: RunningJob, samples: range, decoded: Array, order: Iterable[int]) -> None:
        """The same for a stage with one decoder. As `order` gives each of the samples, it has put it in `decoded`."""
        placed = self._step_table.placed
        states, is_compiled = work.batch.states_of(placed[0].step.source), all(own.step.is_compiled for own in placed)
        states[samples, PREPARED], states[samples, PREPARED_SIZE] = array_address(decoded), decoded.nbytes
        with self._registers() as registers:
            scratch = array_address(registers)
            for sample in order:
                work.batch.cancellation.check()
                if not is_compiled:
                    self._finish(work, sample, registers, decoded)
                elif not run_steps(work.job_address, scratch, sample, 0, len(placed)):
                    outcome = work.outcomes[sample]
                    raise outcome_error(placed[outcome["step"]].step, outcome, int(work.batch.indices[sample]))

    @contextlib.contextmanager
    def _registers(self) -> Iterator[Array]:
        """The start of scratch memory that no other thread is using."""
        try:
            scratch = self._free_scratch.get_nowait()
        except queue.Empty:
            scratch = reserve(self._step_table.scratch_size)
        try:
            yield scratch[: 8 * self._step_table.num_registers].view(np.int64)
        finally:
            self._free_scratch.put(scratch)

    def _finish(self, work: RunningJob, sample: int, registers: Array, decoded: Array | None) -> None:
        index, scratch = int(work.batch.indices[sample]), array_address(registers)
        outcome, placed = work.outcomes[sample], self._step_table.placed
        prepared = {} if decoded is None else {placed[0].step.source.number: decoded}
        number = int(outcome["step"])
        while number < len(placed):
            step = placed[number].step
            if not step.is_compiled:
                begin_step(work.job_address, scratch, sample, number)
                _call(placed[number], registers, work.batch.frames[sample], index)
                number += 1
                continue
            # Compiled steps run in one call, up to the next decoder, which may need other bytes prepared by Python.
            last = number + 1
            while last < len(placed) and placed[last].step.is_compiled and not placed[last].step.is_decoder:
                last += 1
            if needs_python(outcome) and step.source.number not in prepared:
                prepared[step.source.number] = _prepare(step, index)
            data = prepared.get(step.source.number)
            state = work.batch.states_of(step.source)[sample]
            state[PREPARED], state[PREPARED_SIZE] = (0, 0) if data is None else (array_address(data), data.nbytes)
            if run_steps(work.job_address, scratch, sample, number, last):
                number = int(outcome["step"])
            elif not needs_python(outcome) or data is not None:
                raise outcome_error(placed[outcome["step"]].step, outcome, index)


def _prepare(step: Step, index: int) -> Array:
    assert isinstance(step.operation, BuiltinOperation)
    try:
        return np.ascontiguousarray(
            step.operation._prepare_sample(step.source.storage.sample_with(index, step.source.number))
        )
    except Exception as error:
        raise step.failure(error, index) from error


def _call(placed: PlacedStep, registers: Array, frames: Array, index: int) -> None:
    step = placed.step
    try:
        result = step.function(*view_of(placed.arguments, registers, frames))
        array = (
            None if registers[ERROR_CODE] else step.checked_result(result, (1, *actual_shape(step.state.shape, frames)))
        )
    except BaseException as error:
        raise step.failure(error, index) from error
    if array is None:
        raise step.failure(
            step.operation.describe_error(int(registers[ERROR_CODE]), int(registers[ERROR_VALUE])), index
        )
    spill = placed.spill
    address = registers[placed.output_register] if placed.output_register else registers[spill.register] + spill.offset
    bytes_at(int(address), array.nbytes).view(array.dtype).reshape(array.shape)[...] = array
    registers[VALUE] = address


class SampleStage:
    """Runs per-sample steps on a batch.

    The first stage of a plan also finds the samples and verifies checksums as `field_checks` says. Others get None.
    """

    #: How many times the steps run for each sample.
    num_frames = 1

    def __init__(
        self,
        runs: Sequence[StepRun],
        storage: Storage,
        allocator: Allocator,
        num_workers: int,
        wanted_fields: Array | None,
    ) -> None:
        self.runs, self.step_table = runs, StepTable(runs)
        self.is_compiled = all(placed.step.is_compiled for placed in self.step_table.placed)
        self._allocator = allocator
        self._locator = None if wanted_fields is None else Locator(storage, wanted_fields)
        self._scratch = [reserve(self.step_table.scratch_size) for _ in range(num_workers)]
        self._scratch_addresses = np.array([array_address(scratch) for scratch in self._scratch], np.int64)
        self._interpreter = Interpreter(self.step_table)
        self._job = np.zeros(1, JOB) if self._locator is None else self._locator.job.copy()
        self._job["steps"] = array_address(self.step_table.table)
        self._job["num_steps"] = len(self.step_table.table) if self.is_compiled else 0
        self._job["num_buffers"], self._job["scratch"] = 2 * len(runs), array_address(self._scratch_addresses)
        #: The clock ticks of each step, and then the number of samples that they were measured on.
        self.ticks = np.zeros(len(self.step_table.table) + 1, np.int64)
        self._job["ticks"] = array_address(self.ticks)

    def run(self, batch: Batch) -> None:
        outputs = [self._allocator.output(run.steps[-1], batch) for run in self.runs]
        inputs = [self._input(run, batch) for run in self.runs]
        buffers = np.array(
            [
                (0, 0) if array is None else (array_address(array), array.nbytes // len(batch))
                for pair in zip(outputs, inputs, strict=True)
                for array in pair
            ],
            np.int64,
        )
        outcomes = zeros_keeping_gil((len(batch),), OUTCOME)
        job = self._job_for(batch, buffers, outcomes)
        work = RunningJob(batch, array_address(job), outcomes)
        unfinished = batch.threads.workers.run(work.job_address, batch.ticket)
        batch.cancellation.check()
        self.ticks[-1] += -(-len(batch) // TIMED_EVERY)
        if unfinished or not self.is_compiled:
            self._finish_in_python(work)
        for run, output in zip(self.runs, outputs, strict=True):
            batch.values[run.steps[-1].output] = run.steps[-1].as_declared(output)

    def _input(self, run: StepRun, batch: Batch) -> Array | None:
        if run.previous is None:
            return None
        try:
            array = run.previous.checked_result(
                batch.values[run.previous.output], batch.shape_for(run.previous.state.shape)
            )
        except Exception as error:
            raise run.previous.failure(error, batch=batch.indices) from error
        return np.require(array, requirements=["C", "A", "W"])

    def _job_for(self, batch: Batch, buffers: Array, outcomes: Array) -> Array:
        job = self._job.view(np.int64).copy().view(JOB)  # NumPy would copy a record field by field.
        record = job[0]
        record["count"] = len(batch)
        record["slice_size"] = max(1, min(len(batch) // (_SLICES_PER_WORKER * len(self._scratch)), _LARGEST_SLICE))
        record["indices"], record["keys"] = array_address(batch.indices), array_address(batch.keys)
        record["storage_state"], record["outcomes"] = array_address(batch.storage_state), array_address(outcomes)
        record["buffers"], record["cancelled"] = array_address(buffers), array_address(batch.cancellation.flag)
        if self._locator is not None:
            self._locator.point_at(record, batch.indices, batch.resident)
        return job

    def _finish_in_python(self, work: RunningJob) -> None:
        stopped = np.flatnonzero(work.outcomes["kind"] != DONE).tolist()
        for sample in stopped:
            outcome, index = work.outcomes[sample], int(work.batch.indices[sample])
            if outcome["kind"] == DAMAGED:
                assert self._locator is not None
                self._locator.raise_damage(index)
            if not needs_python(outcome):
                raise outcome_error(self.step_table.placed[outcome["step"]].step, outcome, index)
        samples = stopped if self.is_compiled else list(range(len(work.batch)))
        run_all(work.batch.threads.interpreters, self._python_tasks(work, samples))

    def _python_tasks(self, work: RunningJob, samples: Sequence[int]) -> list[Callable[[], None]]:
        size = max(1, len(samples) // (_SLICES_PER_WORKER * len(self._scratch)))
        return [partial(self._interpreter.run, work, samples[at : at + size]) for at in range(0, len(samples), size)]


def run_all(threads: Executor, calls: Iterable[Callable[[], None]]) -> None:
    """Make the calls on these threads, and raise the error of the first that failed."""
    tasks = []
    try:
        for call in calls:
            tasks.append(threads.submit(call))
    finally:
        wait(tasks)  # Wait for all, even after a failure, because they write to this batch's buffers.
    for task in tasks:
        task.result()
