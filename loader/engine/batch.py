"""A batch on its way through the stages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.read.storage import Resident
from ...pipeline.clips import Clips
from ...pipeline.operation import StoredField
from ...pipeline.sizes import actual_shape, sides_in
from .threads import ThreadPools


class CancelledError(Exception):
    """The epoch that a batch belongs to was abandoned."""


class Cancellation:
    """Set when an epoch is abandoned. It is an array, so that the workers can read it from compiled code."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int64)

    def set(self) -> None:
        self.flag[0] = 1

    def check(self) -> None:
        if self.flag[0]:
            raise CancelledError


@dataclass
class Batch:
    indices: Array
    #: Each sample's random key.
    keys: Array
    #: The samples' stored bytes, in memory.
    resident: Resident
    #: Where each sample's bytes and index row are, lane by lane. The first stage fills it in; see `pipeline.memory`.
    storage_state: Array
    threads: ThreadPools
    #: The workers serve the batch with the lowest ticket first.
    ticket: int
    cancellation: Cancellation
    #: The (height, width) that the order gives this batch, if it has buckets.
    bucket: tuple[int, int] | None
    #: A row of integers for each sample, with its frames. It has no columns unless a decoder chooses frames.
    frames: Array
    #: For each output, the result of its latest stage.
    values: dict[str, Any] = field(default_factory=dict)
    #: For each output of clips, the frames that it decoded.
    clips: dict[str, Clips] = field(default_factory=dict)
    #: Pinned buffers, which a device may be reading until the batch is complete.
    staged: list[Any] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.indices)

    def states_of(self, source: StoredField) -> Array:
        """The `storage_state` for the decoders of a field."""
        if self.resident.routes is None:
            return self.storage_state
        start = source.storage.lane_number(source.number) * len(self)
        return self.storage_state[start : start + len(self)]

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of this batch, for samples that are declared to have `shape`."""
        return len(self.indices), *(actual_shape(shape, self.frames[0]) if sides_in(shape) else shape)
