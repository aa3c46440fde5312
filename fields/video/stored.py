"""`StoredVideo`: reads and checks only those parts of a stored video that some of its frames need."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import ALIGNMENT, Buffer, row_checksum
from ...dataset_format.sample import StoredSample, StoredValue
from .record import FRAME_ROW, FRAME_SCHEMA, IMAGE, PACKETS, STORAGE_KINDS, TIMING

T = TypeVar("T")

#: Gives the bytes from a start to a stop. The third argument says that they have just failed a checksum.
ReadRange: TypeAlias = Callable[[int, int, bool], Buffer]

MISFIT = "the video's record does not fit its value"
# Wanted rows that are at most this many frames apart are read together, with those between them.
_ROW_GAP = 32
# Runs that lie back to back are read together, up to this many bytes, since a store charges for each request.
_MOST_AT_ONCE = 4 << 20
# Bytes that fail a checksum are read again, since a network or a cache may have damaged them.
_ATTEMPTS = 3


class Run(NamedTuple):
    """Wanted frames that are decoded from the same start: one frame's tiles, or packets from a keyframe on."""

    #: The kind and the data of each value, up to the last that any of these frames needs. They have been checked.
    values: list[tuple[int, memoryview]]
    #: The frames' rows, in the order of their numbers.
    rows: Array
    #: The values with their headers, as they are stored.
    data: memoryview


class _Extent(NamedTuple):
    """Where a run lies in the video's value."""

    start: int
    stop: int
    rows: Array
    #: The place among `rows`, and the number, of the frame that needs all of it.
    last: int
    number: int


def misfits(records: Array, sizes: Array) -> Array:
    """Whether each record contradicts itself, or reaches past the `sizes` bytes that its value can have."""
    frames, start = records["frames"].astype(np.int64), records["rows_offset"].astype(np.int64)
    fits = (frames > 0) & (start >= 0) & (start % ALIGNMENT == 0) & (start <= sizes - frames * FRAME_ROW.itemsize)
    fits &= (records["codec"] >= min(STORAGE_KINDS)) & (records["codec"] <= max(STORAGE_KINDS))
    fits &= records["seed"] < 1 << 31
    misfit: Array = ~(fits & (records["duration"] > 1e-9) & (records["duration"] < 1e12))
    return misfit


class StoredVideo:
    """`read` gives bytes of the video's value, unchecked. `record` must have passed `misfits`.

    `blame` turns damage into the error to raise, which should name the file and the sample.
    """

    def __init__(
        self,
        record: Any,
        read: ReadRange,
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
        firsts = [place for place, start in enumerate(starts) if not place or start != starts[place - 1]]
        together: list[_Extent] = []
        for first, end in pairwise([*firsts, len(rows)]):
            last = max(range(first, end), key=stops.__getitem__)
            extent = _Extent(starts[first], stops[last], rows[first:end], last - first, int(numbers[last]))
            if together and (extent.start != together[-1].stop or extent.stop - together[0].start > _MOST_AT_ONCE):
                yield from self._retried(self._adjacent_runs, together)
                together = []
            together.append(extent)
        if together:
            yield from self._retried(self._adjacent_runs, together)

    def _nearby_rows(self, numbers: list[int], is_retry: bool) -> bytes:
        width, start, seed = FRAME_ROW.itemsize, int(self.record["rows_offset"]), int(self.record["seed"])
        data = self._read(start + numbers[0] * width, start + (numbers[-1] + 1) * width, is_retry)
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

    def _adjacent_runs(self, extents: list[_Extent], is_retry: bool) -> list[Run]:
        runs, origin = [], extents[0].start
        data = memoryview(self._read(origin, extents[-1].stop, is_retry))
        for start, stop, rows, last, number in extents:
            own = data[start - origin : stop - origin]
            sample = StoredSample(FRAME_SCHEMA, "", number, rows[last : last + 1], own)
            try:
                runs.append(Run(_checked_values(sample), rows, own))
            except CorruptDatasetError as error:
                raise CorruptDatasetError(f"in frame {number}, {error.cause}") from None
        return runs

    def _retried(self, read: Callable[[Any, bool], T], wanted: Any) -> T:
        for attempt in range(_ATTEMPTS - 1):
            with contextlib.suppress(CorruptDatasetError):
                return read(wanted, attempt > 0)
        try:
            return read(wanted, True)
        except CorruptDatasetError as error:
            raise self._blame(error) from None


def _checked_values(sample: StoredSample) -> list[tuple[int, memoryview]]:
    """A run may have hundreds of values, so they are found only once. `verify` says what is wrong with them."""
    values = list(sample.values())
    has_own_headers = zlib.crc32(b"".join([value.header for value in values])) == sample.row["headers_checksum"][0]
    if not (has_own_headers and all(map(StoredValue.is_intact, values))):
        sample.verify()
    return [(value.field_number, value.data) for value in values]
