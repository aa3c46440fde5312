"""A batch on its way through the stages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.read.storage import Resident
from .threads import ThreadPools


class CancelledError(Exception):
    """The epoch that a batch belongs to was abandoned."""


class Cancellation:
    """A flag that compiled code can see."""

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
    keys: Array
    resident: Resident
    storage_state: Array
    engine: ThreadPools
    ticket: int
    cancellation: Cancellation
    #: Each output as far as it has come.
    values: dict[str, Any] = field(default_factory=dict)
    #: Pinned buffers, which a device may be reading until the batch is complete.
    staged: list[Any] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.indices)
