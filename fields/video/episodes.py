"""`FrameArrayDecoder` and `FramePaddingDecoder`: arrays that follow a clip's frames, and which frames are padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.memory import Array
from ...pipeline.clips import ClipFollower, ClipRequest, Clips
from ...pipeline.interop.dtypes import array_dtype
from ...pipeline.jit.kernels import brief_kernel, inline, kernel
from ...pipeline.memory import value_span
from ...pipeline.simd.span import copy, span_of
from ...pipeline.state import Allocation, State
from ..builtin_decoder import BuiltinDecoder
from .decoders import FrameFactDecoder
from .sampling import ClipSampling, checked_offsets, followed_frames

#: A copy of fewer bytes than this keeps the GIL, since getting the GIL back from a busy thread would take longer.
_BRIEF_COPY = 1 << 20


class FrameArrayDecoder(BuiltinDecoder, ClipFollower, builtin="FrameArrayDecoder"):
    """Takes the rows for a clip's frames from an array that has one for each frame, such as a robot's actions.

    A batch has the shape (B, T, ...), or (B, num_clips, T, ...). The first and the last row are repeated in place of
    any that lie outside the video, and `FramePaddingDecoder` says which those are.

    Args:
        offsets: The rows to take, counted in frames from the clip's start: `range(16)`, or `[-1, 0]` to look back.
            By default, those of the clip's own frames.
        follow: The name of the output to follow. True is the only one that follows no other. With False, this output
            draws a start of its own, as the first array of a dataset without videos must.
    """

    per_sample = False
    _field_types = ("array",)

    def __init__(self, offsets: Sequence[int] | None = None, follow: str | bool = True) -> None:
        super().__init__(follow)
        self.offsets = checked_offsets(offsets)

    @property
    def _axes(self) -> tuple[int, ...]:
        axes = (1,) if self._leader is None else self._leader._axes
        return axes if self.offsets is None else (*axes[:-1], len(self.offsets))

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if not self.field.shape:
            raise PipelineError("it needs a row for each frame, but the field has no axes. Use NDArrayDecoder")
        shape = (*self._axes, *self.field.shape[1:])
        return replace(previous_state, shape=shape, dtype=self.field.dtype), None

    def _pick(self, request: ClipRequest, leader: Clips | None) -> Clips:
        field, count = self.field, len(request.indices)
        lengths = request.records["length"].astype(np.int64) if field._is_ragged else np.full(count, field.shape[0])
        if leader is not None:
            starts, wanted = followed_frames(request, leader, self._leader_name, lengths, "rows", self.offsets)
        else:
            if lengths.min() < 1:
                raise request.failure("it has no rows to start from. Leave such samples out", int(lengths.argmin()))
            starts = ClipSampling(1, 1, 1, None, False, "random").starts(lengths, request)[:, 0]
            wanted = starts + np.array(self.offsets or (0,))
        if leader is not None and self.offsets is None:
            return leader
        numbers = np.clip(wanted, 0, lengths.reshape(-1, *[1] * (wanted.ndim - 1)) - 1)
        return Clips(numbers, None, lengths, starts, wanted)

    def _gather(self, request: ClipRequest, clips: Clips) -> Array:
        field, count = self.field, len(request.indices)
        pointers = np.ascontiguousarray(request.records["ptr"] if field._is_ragged else request.records, np.uint64)
        rows = np.empty((*clips.numbers.shape, *field.shape[1:]), array_dtype(field.dtype))
        numbers, target = np.ascontiguousarray(clips.numbers.reshape(count, -1)), rows.reshape(-1).view(np.uint8)
        run = _copy_rows_briefly if rows.nbytes < _BRIEF_COPY else _copy_rows
        if (done := run(request.states, pointers, clips.lengths, numbers, target)) < count:
            raise request.failure(CorruptDatasetError("the value's size does not fit the field's shape"), done)
        return rows


class FramePaddingDecoder(FrameFactDecoder, builtin="FramePaddingDecoder"):
    """True for each frame or row that stands in for one outside the video, as bool of shape (B, T).

    Args:
        follow: The name of an output of clips, or of an array's rows. True is the only one that follows no other.
    """

    _dtype = np.bool_

    def _gather(self, request: ClipRequest, clips: Clips) -> Array:
        is_padding: Array = clips.numbers != clips.wanted
        return is_padding


@inline
def _copy_all(states: Array, pointers: Array, lengths: Array, numbers: Array, rows: Array) -> int:
    """Returns the number of samples before the first whose value has not the size that its length gives."""
    target, size = span_of(rows), len(rows) // numbers.size
    for sample in range(len(numbers) if size else 0):
        data = value_span(pointers[sample], states[sample : sample + 1])
        if len(data) % size or len(data) // size != lengths[sample]:
            return sample
        for place in range(numbers.shape[1]):
            start = numbers[sample, place] * size
            copy(data[start : start + size], target[(sample * numbers.shape[1] + place) * size :])
    return len(numbers)


@kernel
def _copy_rows(states: Array, pointers: Array, lengths: Array, numbers: Array, rows: Array) -> int:
    return _copy_all(states, pointers, lengths, numbers, rows)


@brief_kernel
def _copy_rows_briefly(states: Array, pointers: Array, lengths: Array, numbers: Array, rows: Array) -> int:
    return _copy_all(states, pointers, lengths, numbers, rows)
