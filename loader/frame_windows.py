"""`FrameWindows`: each video as many samples. A position maps to a video and to a stretch of its frames."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..dataset_format.common.arguments import whole_number
from ..dataset_format.common.errors import UsageError
from ..dataset_format.common.memory import Array
from ..dataset_format.compose.source import ComposedSource, DatasetSource, ReadOptions, source_repr
from ..dataset_format.compose.storage import ComposedStorage, composed_digest, has_windows, lanes_of
from ..dataset_format.description import FieldEntry
from ..dataset_format.read.storage import Storage
from ..dataset_format.shard import PARTNER_KEY

_MOST_FRAMES = 2**31 - 1


class FrameWindows(ComposedSource):
    """Each video as many samples, one for each window of its frames. It stands wherever a path does.

    A window has all the fields of its video's sample. `ClipDecoder` chooses its start within the window, and reads only
    the clip's frames. A clip that is longer than its window goes on into the rest of the video.

    Args:
        source: The videos: a path, a URL, a glob, a list of those, a `Dataset` or a composed source.
        length: The frames in a window. By default each frame is a sample.
        step: The frames from the start of one window to that of the next. By default `length`.
        drop_last: Whether to leave out a last window that the video's end cuts short.
        field: The field whose frames are counted: a video, or an array with a row for each frame. By default the first
            video, or else the first array with a free axis.
    """

    def __init__(
        self,
        source: DatasetSource,
        length: int = 1,
        step: int | None = None,
        *,
        drop_last: bool = False,
        field: str | None = None,
    ) -> None:
        super().__init__([source])
        self._length = whole_number("length, in frames,", length, 1, _MOST_FRAMES)
        self._step = self._length if step is None else whole_number("step, in frames,", step, 1, _MOST_FRAMES)
        if not isinstance(field, str | None):
            raise UsageError(f"field must be the name of a video or of an array, not {field!r}")
        self._drop_last, self._field = bool(drop_last), field

    def __repr__(self) -> str:
        options = ", drop_last=True" * self._drop_last + f", field={self._field!r}" * (self._field is not None)
        return f"FrameWindows({source_repr(self._parts[0])}, {self._length}, {self._step}{options})"

    def _compose(self, parts: list[Storage], options: ReadOptions) -> Storage:
        (videos,) = parts
        if has_windows(videos):
            raise UsageError(f"{videos.name} is made of windows already. Give FrameWindows the whole videos")
        frames = _frame_counts(videos, self._field)
        if self._drop_last:
            counts = np.maximum((frames - self._length) // self._step + 1, 0)
        else:  # Windows are added until one reaches the last frame, or until the next would start after it.
            counts = np.minimum(-(np.minimum(self._length - frames, 0) // self._step) + 1, -(-frames // self._step))
        if len(videos) and not counts.any():
            cure = "Leave out drop_last, or choose a shorter length" if frames.any() else "Give another field"
            raise UsageError(
                f"the longest sample of {videos.name} has {frames.max()} frames, which make no window of "
                f"{self._length}. {cure}"
            )
        windows, whole = _WindowMap(counts, self._length, self._step), videos.description
        description = replace(
            whole,
            num_samples=len(windows),
            metadata={key: value for key, value in whole.metadata.items() if key != PARTNER_KEY},
            digest=composed_digest("windows", whole.digest, self._length, self._step, counts),
        )
        lanes = [lane.taking(windows).within(windows.frames) for lane in lanes_of(videos)]
        return ComposedStorage(f"the windows of {videos.name}", description, parts, lanes)


class _WindowMap:
    """Gives the video of each window. It keeps one number for each video, however many windows there are."""

    def __init__(self, counts: Array, length: int, step: int) -> None:
        self._bounds, self._length, self._step = np.append(0, np.cumsum(counts)), length, step

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, positions: Array) -> Array:
        return np.searchsorted(self._bounds[1:], positions, "right").astype(np.int64, copy=False)

    def frames(self, positions: Array) -> Array:
        """Each window's first frame, and the frame after its last."""
        firsts: Array = (positions - self._bounds[self[positions]]) * self._step
        return np.stack([firsts, firsts + self._length], axis=1)


def _frame_counts(videos: Storage, name: str | None) -> Array:
    """The number of frames in each sample. It comes from the index, so no video is read."""
    fields = videos.description.fields
    if name in videos.left_out:
        raise UsageError(f"{videos.name}: {videos.left_out[str(name)]}. Write the parts with the same field")
    usable = sorted((entry for entry in fields if _has_frames(entry, name)), key=lambda entry: entry.type != "video")
    if not usable:
        wanted = "no video, and no array with a free first axis" if name is None else f"no video or array {name!r}"
        listed = ", ".join(f"{entry.name} ({entry.type})" for entry in fields)
        advice = ". `write_dataset --videos` stores files as videos" * any(entry.type == "bytes" for entry in fields)
        raise UsageError(f"{videos.name} has {wanted}, so it has no frames to count. Its fields are {listed}{advice}")
    entry = usable[0]
    if entry.type != "video" and entry.parameters["shape"][0] is not None:
        return np.full(len(videos), entry.parameters["shape"][0], np.int64)
    records = videos.read_records(videos.description.field_number(entry.name))
    # A record is not trusted, and no frame or row takes less than a byte.
    most = min(entry.size_range.high, _MOST_FRAMES)
    counts: Array = np.minimum(records["frames" if entry.type == "video" else "length"].astype(np.uint64), most)
    return counts.astype(np.int64)


def _has_frames(entry: FieldEntry, name: str | None) -> bool:
    shape: Any = entry.parameters.get("shape") if entry.type in ("array", "tensor") else None
    if name is not None:
        return entry.name == name and (entry.type == "video" or bool(shape))
    return entry.type == "video" or (bool(shape) and shape[0] is None and "num_classes" not in entry.parameters)
