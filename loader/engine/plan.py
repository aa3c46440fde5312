"""An epoch's plan: all outputs' steps, grouped into the stages that each batch goes through."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence

import torch

from ...dataset_format.read.storage import Storage
from ...pipeline.branching import Fork
from ...pipeline.clips import ClipFollower, Stacking, clip_of
from ...pipeline.planning.step import Step
from ...pipeline.sizes import is_padded
from ...pipeline.transforms.normalize import NormalizeImage
from ..workers.step_table import StepRun
from ..workers.verify import field_checks
from .batch import Batch
from .batch_stage import BatchStage
from .buffers import Allocator, Pools
from .clip_stage import ClipFollowingStage, ClipStage
from .framing import FramingStage, RepaddingStage, framing_decoders
from .sample_stage import SampleStage


class Plan:
    """The stages of one epoch, in order.

    A step that needs the whole batch is a stage of its own. The per-sample steps of all outputs between such steps
    share one stage, so most pipelines need only one pass over the workers.
    """

    def __init__(
        self,
        chains: Sequence[Sequence[Step]],
        storage: Storage,
        pools: Pools,
        batch_size: int,
        group_size: int,
        num_workers: int,
    ) -> None:
        #: The first stage takes up to `group_size` batches at once; see `groups.py`.
        self.storage, self.group_size = storage, group_size
        self.last_steps = [chain[-1] for chain in chains]
        devices = {torch.device(step.state.device) for chain in chains for step in chain}
        self.cuda_devices = [device for device in devices if device.type == "cuda"]
        staged = {id(step) for chain in chains if (step := _staged_step(chain))}
        allocator = Allocator(pools, batch_size, group_size, staged)
        decoders = [clip_of(chain[0].source) or chain[0].operation for chain in chains]
        wanted_fields = field_checks(
            len(storage.description.fields), [(each._source.number, each) for each in decoders]
        )
        self.stages: list[SampleStage | BatchStage] = []
        if framing := framing_decoders(chains):
            self.stages.append(FramingStage(framing, storage, allocator, num_workers, wanted_fields))
        # For each output, the steps that are in no stage yet, each paired with the step before it.
        queues = {chain[0].output: deque(zip([None, *chain], chain, strict=False)) for chain in chains}
        waiting = [steps for steps in queues.values() if not _drop_inherited(steps)]
        clip_stages = _clip_stages(waiting, allocator, num_workers)
        while not self.stages or any(waiting):
            runs = [run for steps in waiting if (run := _take_run(steps)) is not None]
            own = allocator if self.stages else Allocator(pools, batch_size * group_size, 1, staged)
            self.stages.append(SampleStage(runs, storage, own, num_workers, None if self.stages else wanted_fields))
            # These come after the stage that finds the samples, and each after any that it follows.
            of_clips: list[ClipStage | ClipFollowingStage] = [*clip_stages, *_following_stages(waiting, allocator)]
            self.stages += sorted(of_clips, key=lambda stage: stage.clip._depth)
            clip_stages = []
            for steps in waiting:
                while steps and not steps[0][1].per_sample:
                    step = steps.popleft()[1]
                    if isinstance(step.operation, Fork):
                        waiting.append(queues[step.operation.branch])
                        self.stages.append(_ForkStage(waiting[-1].popleft()[1], allocator))
                    elif isinstance(step.operation, NormalizeImage) and is_padded(step.state.shape):
                        self.stages.append(RepaddingStage(step, allocator))
                    else:
                        self.stages.append(BatchStage(step, allocator))


def _clip_stages(
    waiting: Sequence[deque[tuple[Step | None, Step]]], allocator: Allocator, num_workers: int
) -> list[ClipStage]:
    """Take the steps that see single frames. Each output has a stage of its own."""
    stages = []
    for steps in (steps for steps in waiting if steps and clip_of(steps[0][1].source) is not None):
        run = _take_run(steps)
        if run is None or not isinstance(steps[0][1].operation, Stacking):
            raise steps[0][1].failure("it replaces a transform's code. To run it on each frame, set per_sample = True")
        stages.append(ClipStage(run, allocator, num_workers))
    return stages


def _following_stages(
    waiting: Sequence[deque[tuple[Step | None, Step]]], allocator: Allocator
) -> list[ClipFollowingStage]:
    followers = (steps for steps in waiting if steps and isinstance(steps[0][1].operation, ClipFollower))
    return [ClipFollowingStage(steps.popleft()[1], allocator) for steps in followers]


class _ForkStage(BatchStage):
    """Starts an output from a copy of another output's batch."""

    def run(self, batch: Batch) -> None:
        assert isinstance(self.step.operation, Fork)
        batch.values[self.step.output] = batch.values[self.step.operation.owner]
        super().run(batch)


def _drop_inherited(steps: deque[tuple[Step | None, Step]]) -> bool:
    """Leave out the steps before the fork that an output starts from. Returns whether there is one."""
    for position, (_, step) in enumerate(steps):
        if isinstance(step.operation, Fork) and step.operation.branch == step.output:
            for _ in range(position):
                steps.popleft()
            return True
    return False


def _take_run(steps: deque[tuple[Step | None, Step]]) -> StepRun | None:
    taken = []
    while steps and steps[0][1].per_sample:
        taken.append(steps.popleft())
    return StepRun([step for _, step in taken], taken[0][0]) if taken else None


def _staged_step(chain: Sequence[Step]) -> Step | None:
    """The step that should write to pinned memory, since a copy to a GPU reads its output."""
    on_cpu = list(itertools.takewhile(lambda step: step.state.on_cpu, chain))
    if len(on_cpu) == len(chain) or torch.device(chain[len(on_cpu)].state.device).type != "cuda":
        return None
    return next((step for step in reversed(on_cpu) if step.per_sample or step.queries), None)
