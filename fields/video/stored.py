"""`StoredVideo`: reads and checks only those parts of a stored video that some of its frames need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import ALIGNMENT, Buffer, row_checksum
from ...dataset_format.sample import StoredSample
from .record import FRAME_ROW, FRAME_SCHEMA, IMAGE, PACKETS, STORAGE_KINDS, TIMING

T = TypeVar("T")

MISFIT = "the video's record does not fit its value"
# Wanted rows that are at most this many frames apart are read together, with those between them.
_ROW_GAP = 32
# Bytes that fail a checksum are read again, since a network may have damaged them.
_ATTEMPTS = 3


class Run(NamedTuple):
    """Wanted frames that are decoded from the same start: one frame's tiles, or packets from a keyframe on."""

    #: The kind and the data of each value, up to the last that any of these frames needs. They have been checked.
    values: list[tuple[int, memoryview]]
    #: The frames' rows, in the order of their numbers.
    rows: Array
    #: The values with their headers, as they are stored.
    data: memoryview


def misfits(records: Array, sizes: Array) -> Array:
    """Whether each record contradicts itself, or reaches past the `sizes` bytes that its value can have."""
    frames, start = records["frames"].astype(np.int64), records["rows_offset"].astype(np.int64)
    fits = (frames > 0) & (start >= 0) & (start % ALIGNMENT == 0) & (start <= sizes - frames * FRAME_ROW.itemsize)
    fits &= np.isin(records["codec"], list(STORAGE_KINDS)) & (records["seed"] < 1 << 31)
    misfit: Array = ~(fits & (records["duration"] > 1e-9) & (records["duration"] < 1e12))
    return misfit


class StoredVideo:
    """`read(start, stop)` gives bytes of the video's value, unchecked. `record` must have passed `misfits`.

    `blame` turns damage into the error to raise, which should name the file and the sample.
    """

    def __init__(
        self,
        record: Any,
        read: Callable[[int, int], Buffer],
        blame: Callable[[CorruptDatasetError], Exception] = lambda error: error,
    ) -> None:
        self.record, self._read, self._blame = record, read, blame

    def __len__(self) -> int:
        return int(self.record["frames"])

    def rows(self, numbers: Array) -> Array:
        """The checked rows of some frames, whose numbers are distinct and ascending."""
        groups = np.split(numbers, np.flatnonzero(np.diff(numbers) > _ROW_GAP) + 1) if len(numbers) else []
        return np.frombuffer(b"".join(self._retried(self._nearby_rows, group.tolist()) for group in groups), FRAME_ROW)

    def times(self, start: int, stop: int) -> Array:
        """The seconds at which consecutive frames are shown."""
        times: Array = self.rows(np.arange(start, stop))[TIMING]["time"]
        if not (np.isfinite(times).all() and (np.diff(times) >= 0).all()):
            raise self._blame(CorruptDatasetError("the times of the video's frames are out of order"))
        return times

    def runs(self, numbers: Array) -> Iterator[Run]:
        """The runs that hold some frames, whose numbers are distinct and ascending. Each is read when it is reached."""
        rows = self.rows(numbers)
        starts, stops = rows["offset"].tolist(), (rows["offset"] + rows["size"]).tolist()
        first = 0
        for end in range(1, len(rows) + 1):
            if end == len(rows) or starts[end] != starts[first]:
                longest = max(range(first, end), key=stops.__getitem__)
                values, data = self._retried(self._values, rows[longest : longest + 1], int(numbers[longest]))
                yield Run(values, rows[first:end], data)
                first = end

    def _nearby_rows(self, numbers: list[int]) -> bytes:
        width, start, seed = FRAME_ROW.itemsize, int(self.record["rows_offset"]), int(self.record["seed"])
        data = self._read(start + numbers[0] * width, start + (numbers[-1] + 1) * width)
        wanted = [data[(number - numbers[0]) * width : (number - numbers[0] + 1) * width] for number in numbers]
        for number, row in zip(numbers, wanted, strict=True):
            if row_checksum(row, seed + number) != int.from_bytes(row[:4], "little"):
                raise CorruptDatasetError(f"the row of frame {number} fails its checksum")
        joined = b"".join(wanted)
        rows = np.frombuffer(joined, FRAME_ROW)
        image, offsets, sizes = rows[IMAGE], rows["offset"], rows["size"]
        fits = (sizes > 0) & (sizes <= start) & (offsets <= start - sizes) & ((offsets | sizes) % ALIGNMENT == 0)
        fits &= (image["height"] == self.record["height"]) & (image["width"] == self.record["width"])
        fits &= (image["codec"] == PACKETS) == (self.record["codec"] == PACKETS)
        if not fits.all():
            raise CorruptDatasetError(f"the row of frame {numbers[fits.argmin()]} does not fit the video's record")
        return joined

    def _values(self, row: Array, number: int) -> tuple[list[tuple[int, memoryview]], memoryview]:
        start = int(row["offset"][0])
        data = memoryview(self._read(start, start + int(row["size"][0])))
        sample = StoredSample(FRAME_SCHEMA, "", number, row, data)
        try:
            sample.verify()
        except CorruptDatasetError as error:
            raise CorruptDatasetError(f"in frame {number}, {error.cause}") from None
        return [(value.field_number, value.data) for value in sample.values()], data

    def _retried(self, read: Callable[..., T], *arguments: Any) -> T:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(CorruptDatasetError):
                return read(*arguments)
        try:
            return read(*arguments)
        except CorruptDatasetError as error:
            raise self._blame(error) from None
