"""A stage of per-sample steps: the workers take slices of the batch through all of them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import wait

import numpy as np

from ..dataset_format.errors import CorruptDatasetError
from ..dataset_format.layout import Array
from ..dataset_format.storage import Storage
from ..pipeline.memory import array_address
from .allocator import Allocator
from .batch import Batch
from .buffers import reserve
from .interpreter import Interpreter, Pass, needs_python, outcome_error
from .job import DAMAGED, DONE, JOB, OUTCOME
from .program import Program, Run

# A slice is long enough to prefetch within, and short enough that the workers finish together.
_LARGEST_SLICE = 16
_SLICES_PER_WORKER = 16


class SampleStage:
    """`wanted_fields` is given to the first stage only, which also finds and checks the samples."""

    def __init__(
        self,
        runs: Sequence[Run],
        storage: Storage,
        allocator: Allocator,
        num_workers: int,
        wanted_fields: set[int] | None,
    ) -> None:
        self.runs, self.program = runs, Program(runs)
        self.is_compiled = all(placed.step.is_compiled for placed in self.program.placed)
        self._storage, self._allocator, self._wanted_fields = storage, allocator, wanted_fields
        self._wanted = np.isin(np.arange(len(storage.description.fields)), list(wanted_fields or ()))
        self._scratch = [reserve(self.program.scratch_size) for _ in range(num_workers)]
        self._scratch_addresses = np.array([array_address(scratch) for scratch in self._scratch], np.int64)
        self._interpreter = Interpreter(self.program)
        self._job = np.zeros(1, JOB)
        self._job["steps"] = array_address(self.program.table)
        self._job["num_steps"] = len(self.program.table) if self.is_compiled else 0
        self._job["num_buffers"], self._job["scratch"] = 2 * len(runs), array_address(self._scratch_addresses)
        self.ticks = np.zeros(len(self.program.table), np.int64)
        self._job["ticks"] = array_address(self.ticks)
        self._job["row_size"] = storage.description.row_type.itemsize
        self._job["wanted_fields"], self._job["num_fields"] = array_address(self._wanted), len(self._wanted)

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
        outcomes = np.zeros(len(batch), OUTCOME)
        job = self._job_for(batch, buffers, outcomes)
        work = Pass(batch, array_address(job), outcomes)
        unfinished = batch.engine.workers.run(work.job_address, batch.ticket)
        batch.cancellation.check()
        if unfinished or not self.is_compiled:
            self._finish_in_python(work)
        for run, output in zip(self.runs, outputs, strict=True):
            batch.values[run.steps[-1].output] = run.steps[-1].as_declared(output)

    def _input(self, run: Run, batch: Batch) -> Array | None:
        if run.previous is None:
            return None
        try:
            array = run.previous.checked_result(batch.values[run.previous.output], len(batch))
        except Exception as error:
            raise run.previous.failure(error, batch=batch.indices) from error
        return np.require(array, requirements=["C", "A", "W"])

    def _job_for(self, batch: Batch, buffers: Array, outcomes: Array) -> Array:
        job = self._job.copy()
        record = job[0]
        record["count"] = len(batch)
        record["slice_size"] = max(1, min(len(batch) // (_SLICES_PER_WORKER * len(self._scratch)), _LARGEST_SLICE))
        record["indices"], record["keys"] = array_address(batch.indices), array_address(batch.keys)
        record["storage_state"], record["outcomes"] = array_address(batch.storage_state), array_address(outcomes)
        record["buffers"], record["cancelled"] = array_address(buffers), array_address(batch.cancellation.flag)
        if self._wanted_fields is not None:
            record["segments"] = array_address(batch.resident.segments)
            record["segment_of"] = array_address(batch.resident.segment_of)
        return job

    def _finish_in_python(self, work: Pass) -> None:
        stopped = np.flatnonzero(work.outcomes["kind"] != DONE).tolist()
        for sample in stopped:
            outcome, index = work.outcomes[sample], int(work.batch.indices[sample])
            if outcome["kind"] == DAMAGED:
                self._storage.sample(index).verify(self._wanted_fields)  # It says what is wrong.
                raise CorruptDatasetError("it changed while it was read", self._storage.path_of(index), index)
            if not needs_python(outcome):
                raise outcome_error(self.program.placed[outcome["step"]].step, outcome, index)
        samples = stopped if self.is_compiled else list(range(len(work.batch)))
        size = max(1, len(samples) // (_SLICES_PER_WORKER * len(self._scratch)))
        tasks = []
        try:
            for start in range(0, len(samples), size):
                tasks.append(
                    work.batch.engine.interpreters.submit(self._interpreter.run, work, samples[start : start + size])
                )
        finally:
            wait(tasks)  # All of them, even after a failure: they write to this batch's buffers.
        for task in tasks:
            task.result()
