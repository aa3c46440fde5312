"""What readers need of a dataset, wherever its bytes are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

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


#: Brings one batch's samples into memory. It may block, and keeps memory in use until it is dropped.
Claim: TypeAlias = Callable[[], Resident]


class HasIndices(Protocol):
    @property
    def indices(self) -> Array: ...


BatchT = TypeVar("BatchT", bound=HasIndices)

# Large enough that the cost of a request to an object store is small beside that of its bytes.
_BLOCK_BYTES = 4 << 20


def block_length(description: Description) -> int:
    """The samples in a block, the unit that is fetched and cached: a power of two, of 2 to 4 MiB on average.

    Block `b` starts at index `b * length`. Shards have the length of their merge.
    """
    total = sum(entry.total_size for entry in description.fields)
    sample_size = max(total, 0) // max(description.num_samples, 1) + description.row_type.itemsize
    return 1 << max((_BLOCK_BYTES // sample_size).bit_length() - 1, 0)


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

    def read_ahead(self, batches: Iterator[BatchT]) -> Iterator[tuple[BatchT, Claim]]:
        """Pair each batch with what acquires it. A storage that reads ahead draws from `batches` early."""
        return ((batch, partial(self.acquire, batch.indices)) for batch in batches)

    def scan(self) -> Iterator[StoredSample]:
        """Every sample in order, read ahead where that helps."""
        return map(self.sample, range(len(self)))

    def path_of(self, index: int) -> str:
        """The file that holds a sample, for errors."""
        return self.name

    @abstractmethod
    def sample(self, index: int) -> StoredSample:
        """One sample, for Python code. Its row is checked; its values are not yet."""

    @abstractmethod
    def records(self, field_number: int) -> Array:
        """One field's checked records for all samples. This reads the whole index."""
