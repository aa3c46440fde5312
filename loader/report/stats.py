"""What `Loader.stats` and `Loader.explain` report: where an epoch's time goes, and the stages of its plan."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...dataset_format.common.arguments import format_size
from ...pipeline.jit.kernels import brief_kernel
from ...pipeline.planning.step import Step
from ...pipeline.simd.control import read_clock
from ..engine.batch_stage import BatchStage
from ..engine.clip_stage import ClipStage
from ..engine.plan import Plan
from ..engine.sample_stage import SampleStage


@dataclass(frozen=True, kw_only=True)
class LoaderStats:
    """The times of one epoch so far, in seconds. `print` it for a table.

    Attributes:
        batches: Batches delivered.
        samples: Samples in them.
        first_batch: From `iter()` to the first batch.
        elapsed: From the first batch to the latest.
        waited: The part of `elapsed` that the caller spent waiting for batches.
        stages: For reading and for each stage, the time that the delivered batches spent in it, queueing for
            threads included. Several batches are in flight, so the sum can exceed `elapsed`.
        operations: For each compiled per-sample operation, the time that threads spent in it, estimated from
            one sample in eight.
    """

    batches: int
    samples: int
    first_batch: float
    elapsed: float
    waited: float
    stages: dict[str, float]
    operations: dict[str, float]

    @property
    def wait_share(self) -> float:
        """The share of its time that the training loop waited. Near 0, the loader is not the bottleneck."""
        return self.waited / self.elapsed if self.elapsed else 0.0

    def __str__(self) -> str:
        lines = [
            f"{self.samples:,} samples in {self.batches:,} batches. The first batch took {self.first_batch:.3f} s; "
            f"of the {self.elapsed:.3f} s since, the loop waited {self.wait_share:.1%}"
        ]
        for title, times in (("Stages", self.stages), ("Compiled operations, over all threads", self.operations)):
            lines += [f"{title} (ms a batch):"] if times else []
            lines += [f"  {1000 * seconds / max(self.batches, 1):9.3f}  {name}" for name, seconds in times.items()]
        return "\n".join(lines)


class Stopwatch:
    """Adds up an epoch's times. It outlives the epoch, so it keeps only names and counters, and not the plan."""

    def __init__(self, plan: Plan | None = None) -> None:
        self._started = self._first = self._latest = time.perf_counter()
        self._batches = self._samples = 0
        self._waited = 0.0
        self._names, self._ticks = ["reading"], []
        for number, stage in enumerate(plan.stages if plan else (), 1):
            if isinstance(stage, SampleStage):
                steps = [placed.step for placed in stage.step_table.placed]
                names = [_label([step]) if step.is_compiled else "" for step in steps]
                self._ticks.append((names, stage.ticks, stage.num_frames))
            else:
                steps = [stage.step]
            self._names.append(f"{number}. {_label(steps) or 'checking'}")
        self._seconds = [0.0] * len(self._names)

    def record(self, asked: float, samples: int, marks: list[float]) -> None:
        """Count a batch that was requested at the time `asked` and is delivered now. `marks` are its stages' times."""
        self._latest = time.perf_counter()
        if self._batches:
            self._waited += self._latest - asked
        else:
            self._first = self._latest
        self._batches += 1
        self._samples += samples
        for number in range(len(self._seconds)):
            self._seconds[number] += marks[number + 1] - marks[number]

    def stats(self) -> LoaderStats:
        operations: dict[str, float] = {}
        for names, ticks, frames in self._ticks:
            # Measuring the clock's rate takes 20 ms, so it is done only if a stage has counted ticks.
            if not self._batches or not _ticks_per_second():
                break
            *counts, timed = ticks.tolist()
            scale = self._samples * frames / timed / _ticks_per_second()
            for name, count in zip(names, counts, strict=True):
                if name:
                    operations[name] = operations.get(name, 0.0) + count * scale
        stages = dict(zip(self._names, self._seconds, strict=True))
        return LoaderStats(
            batches=self._batches,
            samples=self._samples,
            first_batch=self._first - self._started,
            elapsed=self._latest - self._first,
            waited=self._waited,
            stages=stages,
            operations=operations,
        )


def _label(steps: Sequence[Step]) -> str:
    outputs = dict.fromkeys(step.output for step in steps)
    return "; ".join(f"{name}: {', '.join(step.name for step in steps if step.output == name)}" for name in outputs)


@brief_kernel
def _clock() -> int:
    return int(read_clock())


@functools.cache
def _ticks_per_second() -> float:
    _clock()  # Loading it must not count.
    ticks, seconds = _clock(), time.perf_counter()
    time.sleep(0.02)
    return (_clock() - ticks) / (time.perf_counter() - seconds)


class PrintedText(str):
    """Text that has been printed already. A notebook does not show it a second time, as a cell's result."""

    def _ipython_display_(self) -> None:
        pass


def explain_plan(plan: Plan, batch_size: int, num_workers: int, batches_ahead: int) -> str:
    lines = [f"{plan.storage.name}: batches of {batch_size}, {num_workers} workers, {batches_ahead} ahead"]
    stages = [stage for stage in plan.stages if isinstance(stage, BatchStage) or stage.runs]
    for number, stage in enumerate(stages, 1):
        if isinstance(stage, SampleStage):
            how = "without the GIL" if stage.is_compiled else "from Python"
            scratch = format_size(stage.step_table.scratch_size)
            unit = f"frame ({stage.num_frames} a sample)" if isinstance(stage, ClipStage) else "sample"
            lines.append(f"Stage {number}: per {unit}, {how}; at most {scratch} of scratch a thread")
            for run in stage.runs:
                lines += [_line(step, 0) for step in run.steps[:-1]]
                lines.append(_line(run.steps[-1], batch_size * stage.num_frames * run.steps[-1].state.nbytes))
        else:
            lines.append(f"Stage {number}: whole batch")
            lines.append(_line(stage.step, batch_size * sum(query.nbytes for query in stage.step.queries)))
    return "\n".join(lines)


def _line(step: Step, buffer_size: int) -> str:
    buffer = f", batch buffer of {format_size(buffer_size)}" if buffer_size else ""
    return f"  {step.output}: {step.name} ({'compiled' if step.is_compiled else 'Python'}) -> {step.state}{buffer}"
