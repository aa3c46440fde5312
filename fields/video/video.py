"""`Video`, the form in which `Dataset` returns a video."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import VALUE_HEADER_SIZE, Buffer, align
from ...dataset_format.sample import StoredSample
from ..image.field import ImageField
from .record import FRAME_SCHEMA, IMAGE, PACKETS, TIMING, VIDEO_RECORD, check_video_size, require_pyav
from .store import VideoWriter
from .stored import MISFIT, Run, StoredVideo, misfits


class Video:
    """A stored video, which acts as a sequence of uint8 frames of shape (H, W, 3). They are decoded when asked for.

    `video[7]` is one frame. A slice or a list of numbers gives an array of frames, and `np.asarray(video)` all.
    In a `Dataset` of `FrameWindows`, `video.window` is the slice of the frames that the sample stands for.
    """

    def __init__(self, record: Any, data: Array) -> None:
        self._record, self._data = np.array([record], VIDEO_RECORD), data
        if misfits(self._record, np.array([len(data)]))[0]:
            raise CorruptDatasetError(MISFIT)
        check_video_size(*self.shape[:3])
        self.window = slice(0, len(self))

    def __len__(self) -> int:
        return int(self._record["frames"][0])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(frames, height, width, 3)."""
        return len(self), int(self._record["height"][0]), int(self._record["width"][0]), 3

    @property
    def duration(self) -> float:
        """The seconds until the last frame ends."""
        return float(self._record["duration"][0])

    @property
    def fps(self) -> float:
        """The mean number of frames in a second."""
        return round(len(self) / self.duration, 9)  # Otherwise 40 frames at 30 a second would not give 30.

    @property
    def times(self) -> Array:
        """The second at which each frame is shown. The first is at 0."""
        return self._stored.times(0, len(self)).copy()

    def __getitem__(self, index: Any) -> Array:
        first, *within = index if isinstance(index, tuple) and index else (index,)
        if first is Ellipsis or first is None:
            return self[:][index]  # type: ignore[no-any-return]
        chosen = np.arange(len(self))[first]
        numbers, places = np.unique(chosen, return_inverse=True)
        frames = np.empty((len(numbers), *self.shape[1:]), np.uint8)
        for place, frame in enumerate(self._frames(numbers)):
            frames[place] = frame
        if isinstance(first, slice):
            return (frames[::-1].copy() if (first.step or 1) < 0 else frames)[:, *within]
        return frames[places.reshape(np.shape(chosen))[()], *within]

    def __iter__(self) -> Iterator[Array]:
        return self._frames(np.arange(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<Video: {len(self):,} frames of {self.shape[2]}x{self.shape[1]}, {self.duration:.2f} s>"

    @property
    def _stored(self) -> StoredVideo:
        return StoredVideo(self._record[0], self._read)

    def _read(self, start: int, stop: int, is_retry: bool) -> Buffer:
        return self._data.data[start:stop]

    def _copy_to(self, writer: VideoWriter) -> None:
        """Write the same values and frames again, without decoding them."""
        rows, offset, numbers = self._stored.rows(np.arange(len(self))), 0, {0: 0}
        data = self._data.data[: int(self._record["rows_offset"][0])]
        for value in StoredSample(FRAME_SCHEMA, "", 0, rows, data).values():
            offset += align(VALUE_HEADER_SIZE + len(value.data))
            numbers[offset] = writer.add_value(value.data, value.field_number) + 1
        for row in rows:
            first, stop = numbers[int(row["offset"])], numbers[int(row["offset"] + row["size"])]
            (time, stamp), (codec, orientation) = row[TIMING].tolist(), row[IMAGE][["codec", "orientation"]].tolist()
            writer.add_frame(time, first, stop - 1, self.shape[1:3], codec, orientation, stamp)
        writer.duration = self.duration

    def _frames(self, numbers: Array) -> Iterator[Array]:
        runs = self._stored.runs(numbers)
        if self._record["codec"][0] == PACKETS:
            return _decoded(runs)
        return (_pixels(run, row) for run in runs for row in run.rows)


def _decoded(runs: Iterator[Run]) -> Iterator[Array]:
    require_pyav("decoding kept packets")
    from .packets import decode_runs
    from .pictures import Converter

    converter = Converter()
    return (converter.pixels(*decoded).copy() for decoded in decode_runs(runs))


def _pixels(run: Run, row: Any) -> Array:
    return np.array(ImageField().pixels(row[IMAGE], lambda pointer: np.frombuffer(run.values[0][1], np.uint8)))
