"""What readers need of a dataset, wherever its bytes are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from .description import Description
from .layout import Array
from .sample import StoredSample

#: Consecutive samples of one file whose rows and bytes are in memory.
SEGMENT = np.dtype(
    [
        ("first_index", "<i8"),  # The first sample's index in the dataset,
        ("first_position", "<i8"),  # and in its own file.
        ("count", "<i8"),
        ("rows", "<i8"),  # The address of `count` index rows.
        ("data", "<i8"),  # The address of the file's bytes `start` to `stop`.
        ("start", "<i8"),
        ("stop", "<i8"),
        ("verified", "<i8"),  # The address of one bit a sample, zero until its values have been checked.
    ]
)


class Resident(NamedTuple):
    """Segments that hold a batch's samples. Their addresses are valid while `owner` lives."""

    segments: Array
    segment_of: Array  # For each sample of the batch, its place in `segments`, as int64.
    owner: object


class Storage(ABC):
    """A dataset's samples, by index. Methods may be called from several threads at once."""

    #: What errors call this dataset.
    name: str
    description: Description

    def __len__(self) -> int:
        return self.description.num_samples

    @abstractmethod
    def acquire(self, indices: Array) -> Resident:
        """Bring these samples into memory for compiled code, which checks them. May block."""

    @abstractmethod
    def sample(self, index: int) -> StoredSample:
        """One sample, for Python code. Its row is checked; its values are not yet."""

    @abstractmethod
    def records(self, field_number: int) -> Array:
        """One field's checked records for all samples. This reads the whole index."""
