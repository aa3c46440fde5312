"""A plan in words."""

from __future__ import annotations

from ..dataset_format.sizes import format_size
from ..pipeline.step import Step
from .batch_stage import BatchStage
from .plan import Plan
from .sample_stage import SampleStage


def explain_plan(plan: Plan, batch_size: int, num_workers: int, batches_ahead: int) -> str:
    lines = [f"{plan.storage.name}: batches of {batch_size}, {num_workers} workers, {batches_ahead} ahead"]
    stages = [stage for stage in plan.stages if isinstance(stage, BatchStage) or stage.runs]
    for number, stage in enumerate(stages, 1):
        if isinstance(stage, SampleStage):
            how = "without the GIL" if stage.is_compiled else "from Python"
            scratch = format_size(stage.program.scratch_size)
            lines.append(f"Stage {number}: per sample, {how}; at most {scratch} of scratch a thread")
            for run in stage.runs:
                lines += [_line(step, 0) for step in run.steps[:-1]]
                lines.append(_line(run.steps[-1], batch_size * run.steps[-1].state.nbytes))
        else:
            lines.append(f"Stage {number}: whole batch")
            lines.append(_line(stage.step, batch_size * sum(query.nbytes for query in stage.step.queries)))
    return "\n".join(lines)


def _line(step: Step, buffer_size: int) -> str:
    buffer = f", batch buffer of {format_size(buffer_size)}" if buffer_size else ""
    return f"  {step.output}: {step.name} ({'compiled' if step.is_compiled else 'Python'}) -> {step.state}{buffer}"
