"""The two stages that only images of varying size need: choosing their frames, and clearing their padding again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...dataset_format.common.memory import Array, array_address
from ...dataset_format.read.storage import Storage
from ...pipeline.builtin import BuiltinOperation
from ...pipeline.clips import field_of_samples
from ...pipeline.memory import FRAMES, STATE_COLUMNS
from ...pipeline.planning.step import Step
from ...pipeline.sizes import FRAME, FRAME_WORDS, FrameRequest, sides_in
from .batch import Batch
from .batch_stage import BatchStage
from .buffers import Allocator
from .sample_stage import SampleStage


def framing_decoders(chains: Sequence[Sequence[Step]]) -> list[tuple[Step, BuiltinOperation]]:
    """The decoders that choose frames, those that others follow first. Outputs that fork from one share its decoder."""
    steps = {
        decoder._slot: (chain[0], decoder)
        for chain in reversed(chains)
        if isinstance(decoder := chain[0].operation, BuiltinOperation) and decoder._chooses_frames
    }
    return sorted(steps.values(), key=lambda pair: getattr(pair[1], "_followed", None) is not None)


class FramingStage(SampleStage):
    """Finds and verifies a batch's samples, and then has the decoders choose their frames."""

    def __init__(
        self,
        decoders: Sequence[tuple[Step, BuiltinOperation]],
        storage: Storage,
        allocator: Allocator,
        num_workers: int,
        wanted_fields: Array,
    ) -> None:
        super().__init__([], storage, allocator, num_workers, wanted_fields)
        self._decoders, self._slots = decoders, 1 + max(decoder._slot for _, decoder in decoders)

    def run(self, batch: Batch) -> None:
        super().run(batch)
        batch.frames = table = np.empty((len(batch), self._slots * FRAME_WORDS), np.int64)
        start = array_address(table)
        by_lane = batch.storage_state.reshape(-1, len(batch), STATE_COLUMNS)
        by_lane[:, :, FRAMES] = range(start, start + table.nbytes, table.strides[0])
        for step, decoder in self._decoders:
            own, keys = np.empty((len(batch), FRAME_WORDS), np.int64), batch.keys ^ np.uint64(step.stream)
            frames = own.view(FRAME)[:, 0]
            states = batch.states_of(field_of_samples(step.source))
            request = FrameRequest(frames, table.view(FRAME), keys, batch.indices, states, batch.bucket, by_lane)
            if (problem := decoder._choose_frames(request)) is not None:
                sample, cause = problem
                raise step.failure(cause, int(batch.indices[sample]))
            table[:, decoder._slot * FRAME_WORDS : (decoder._slot + 1) * FRAME_WORDS] = own


class RepaddingStage(BatchStage):
    """Runs a step that changes zeros, such as normalising on a GPU, and then sets the padding to zero again."""

    def run(self, batch: Batch) -> None:
        super().run(batch)
        images, state = batch.values[self.step.output], self.step.state
        side = sides_in(state.shape)[0]
        frames = batch.frames.view(FRAME)[:, side.slot]
        before = (slice(None),) * next(axis for axis, extent in enumerate(state.shape) if extent is side)
        for number, frame in enumerate(frames):
            if frame["height"] < frame["batch_height"]:
                images[number, *before, int(frame["height"]) * side.factor :] = 0
            if frame["width"] < frame["batch_width"]:
                images[number, *before, :, int(frame["width"]) * side.factor :] = 0
