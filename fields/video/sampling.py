"""Which frames of a video make up a clip. The choice depends only on the video and on the sample's random key."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import uniform
from ...pipeline.jit.kernels import brief_kernel
from .stored import StoredVideo


class ClipSampling(NamedTuple):
    """The checked arguments of a `ClipDecoder`. `stride` applies unless `fps` or `evenly` does."""

    num_frames: int
    num_clips: int
    stride: int
    fps: float | None
    evenly: bool
    start: int | str

    def choose(self, records: Array, keys: Array, video: Callable[[int], StoredVideo]) -> Array:
        """Frame numbers of shape (B, clips, T). Those of a short video may lie past its end."""
        lengths = records["frames"].astype(np.int64)
        draws = np.empty((len(keys), self.num_clips, self.num_frames if self.evenly else 1))
        draw_uniforms(keys, draws.reshape(len(keys), -1))
        if self.evenly:
            return self._spread(lengths[:, None, None], draws)
        steps = np.full(len(keys), self.stride) if self.fps is None else lengths / records["duration"] / self.fps
        steps = np.minimum(steps, 1 << 32)[:, None, None]
        offsets = _nearest(steps * np.arange(self.num_frames))
        last_starts = np.maximum(lengths[:, None, None] - 1 - offsets[..., -1:], 0)
        numbers: Array = self._starts(last_starts, steps, draws) + offsets
        for sample in np.flatnonzero(records["is_regular"] == 0).tolist() if self.fps is not None else ():
            numbers[sample] = self._by_times(video(sample), steps[sample], draws[sample])
        return numbers

    def _starts(self, last_starts: Array, steps: Array, draws: Array) -> Array:
        """Each clip's first frame. `last_starts` are the last from which a whole clip fits."""
        clips = np.arange(self.num_clips)[:, None]
        if self.start == "random":
            return (draws * (last_starts + 1)).astype(np.int64)
        if self.start == "center":
            return last_starts // 2 if self.num_clips == 1 else last_starts * clips // (self.num_clips - 1)
        return int(self.start) + _nearest(clips * self.num_frames * steps)

    def _spread(self, lengths: Array, draws: Array) -> Array:
        """A frame from each of T equal segments of the video, or from a given frame to the last in equal steps."""
        frames = np.arange(self.num_frames)
        if isinstance(self.start, int):
            return self.start + np.maximum(lengths - 1 - self.start, 0) * frames // max(self.num_frames - 1, 1)
        places = draws if self.start == "random" else (np.arange(self.num_clips)[:, None] + 0.5) / self.num_clips
        numbers: Array = np.minimum(((frames + places) * lengths / self.num_frames).astype(np.int64), lengths - 1)
        return numbers

    def _by_times(self, video: StoredVideo, step: Array, draws: Array) -> Array:
        """The clips of a video whose rate varies: for each wanted time, the frame that starts nearest to it."""
        assert self.fps is not None
        delays, length, rate = np.arange(self.num_frames) / self.fps, len(video), float(step[0, 0]) * self.fps
        guess = int(delays[-1] * rate) + 2
        ending = _covering(lambda count: video.times(max(length - count, 0), length), delays[-1], guess)
        too_late = np.count_nonzero(ending + delays[-1] > ending[-1] + 0.5 / rate)
        clips = []
        for start in self._starts(np.array([[max(length - 1 - too_late, 0)]]), step, draws).ravel().tolist():
            first = min(start, length - 1)
            times = _covering(lambda count: video.times(first, min(first + count, length)), delays[-1], guess)  # noqa: B023
            wanted = times[0] + delays
            past_end = _nearest(np.maximum(wanted - times[-1], 0) * rate)
            clips.append(start + np.searchsorted((times[:-1] + times[1:]) / 2, wanted) + past_end)
        return np.array(clips)


def _covering(times_of: Callable[[int], Array], seconds: float, count: int) -> Array:
    """The times of enough frames to span `seconds`, or of all that there are."""
    while len(times := times_of(count)) == count and times[-1] - times[0] < seconds:
        count *= 2
    return times


def _nearest(values: Array) -> Array:
    return (values + 0.5).astype(np.int64)


@brief_kernel
def draw_uniforms(keys: Array, draws: Array) -> None:
    for sample in range(len(keys)):
        for draw in range(draws.shape[1]):
            draws[sample, draw] = uniform(keys[sample], draw)
