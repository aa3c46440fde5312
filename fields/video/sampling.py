"""Which frames of a video make up a clip. The choice depends only on the video and on the sample's random key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.limits import CLIP_FRAMES
from ...dataset_format.common.memory import Array
from ...pipeline.clips import ClipRequest, Clips
from ...pipeline.jit.draws import fill_uniforms
from .stored import StoredVideo


class ClipSampling(NamedTuple):
    """The checked arguments of a `ClipDecoder`. `stride` applies unless `fps` or `evenly` does."""

    num_frames: int
    num_clips: int
    stride: int
    fps: float | None
    evenly: bool
    start: int | str

    def choose(self, request: ClipRequest) -> Array:
        """Frame numbers of shape (B, clips, T). Those of a short video may lie past its end."""
        records, draws = request.records, self._draws(request.keys)
        totals = records["frames"].astype(np.int64)
        firsts, lengths = _spans(request, totals)
        if self.evenly:
            return firsts + self._spread(lengths, draws)
        steps = np.full(len(draws), self.stride) if self.fps is None else totals / records["duration"] / self.fps
        steps = np.minimum(steps, 1 << 32)[:, None, None]
        offsets = _nearest(steps * np.arange(self.num_frames))
        last_starts = np.maximum(lengths - 1 - offsets[..., -1:], 0)
        numbers: Array = firsts + self._starts(last_starts, steps, draws) + offsets
        for sample in np.flatnonzero(records["is_regular"] == 0).tolist() if self.fps is not None else ():
            window = range(firsts[sample].item(), (firsts[sample] + lengths[sample]).item())
            numbers[sample] = self._by_times(request.video(sample), window, steps[sample], draws[sample])
        return numbers

    def starts(self, totals: Array, request: ClipRequest) -> Array:
        """The frames from which offsets count, of shape (B, clips, 1). Any frame of a sample's window can be one."""
        firsts, lengths = _spans(request, totals)
        starts: Array = firsts + self._starts(lengths - 1, np.array(self.stride), self._draws(request.keys))
        return starts

    def _draws(self, keys: Array) -> Array:
        draws = np.empty((len(keys), self.num_clips, self.num_frames if self.evenly else 1))
        fill_uniforms(keys, draws.reshape(len(keys), -1))
        return draws

    def _starts(self, last_starts: Array, steps: Array, draws: Array) -> Array:
        """Each clip's first frame. `last_starts` are the last from which a whole clip fits."""
        clips = np.arange(self.num_clips)[:, None]
        if self.start == "random":
            return np.asarray(draws * (last_starts + 1), np.int64)
        if self.start == "center":
            return last_starts // 2 if self.num_clips == 1 else last_starts * clips // (self.num_clips - 1)
        return int(self.start) + _nearest(clips * self.num_frames * steps)

    def _spread(self, lengths: Array, draws: Array) -> Array:
        """A frame from each of T equal segments of the video, or from a given frame to the last in equal steps."""
        frames = np.arange(self.num_frames)
        if isinstance(self.start, int):
            spread: Array = np.maximum(lengths - 1 - self.start, 0) * frames // max(self.num_frames - 1, 1)
            return self.start + spread
        places = draws if self.start == "random" else (np.arange(self.num_clips)[:, None] + 0.5) / self.num_clips
        numbers: Array = np.minimum(((frames + places) * lengths / self.num_frames).astype(np.int64), lengths - 1)
        return numbers

    def _by_times(self, video: StoredVideo, window: range, step: Array, draws: Array) -> Array:
        """The clips of a video whose rate varies: for each wanted time, the frame that starts nearest to it."""
        assert self.fps is not None
        delays, length, rate = np.arange(self.num_frames) / self.fps, len(video), float(step[0, 0]) * self.fps
        guess = int(delays[-1] * rate) + 2
        ending = _covering(lambda count: video.times(window[-count:].start, window.stop), delays[-1], guess)
        too_late = np.count_nonzero(ending + delays[-1] > ending[-1] + 0.5 / rate)
        clips = []
        starts = window.start + self._starts(np.array([[max(len(window) - 1 - too_late, 0)]]), step, draws)
        for start in starts.ravel().tolist():
            first = min(start, length - 1)
            times = _covering(lambda count: video.times(first, min(first + count, length)), delays[-1], guess)  # noqa: B023
            wanted = times[0] + delays
            past_end = _nearest(np.maximum(wanted - times[-1], 0) * rate)
            clips.append(start + np.searchsorted((times[:-1] + times[1:]) / 2, wanted) + past_end)
        return np.array(clips)


def checked_offsets(offsets: Any) -> tuple[int, ...] | None:
    if offsets is None:
        return None
    offsets = offsets.tolist() if hasattr(offsets, "tolist") else offsets
    if not isinstance(offsets, list | tuple | range) or not offsets:
        raise UsageError(f"offsets must be a list of frames, such as [-1, 0] or range(16), not {offsets!r}")
    CLIP_FRAMES.check(len(offsets), "offsets lists")
    name = "an offset, which counts frames as round(seconds * fps) does,"
    return tuple(whole_number(name, offset, -(2**31), 2**31) for offset in offsets)


def followed_frames(
    request: ClipRequest, leader: Clips, name: str, lengths: Array, unit: str, offsets: tuple[int, ...] | None
) -> tuple[Array, Array]:
    """The starts and the wanted numbers of an output that follows `leader`, and has `lengths` frames or rows."""
    if (differs := lengths != leader.lengths).any():
        sample = int(differs.argmax())
        cause = f"it has {lengths[sample]} {unit}, but {name!r}, which it follows, has {leader.lengths[sample]}"
        raise request.failure(f"{cause}. Write both with one for each moment", sample)
    return leader.starts, leader.wanted if offsets is None else leader.starts + np.array(offsets)


def _spans(request: ClipRequest, totals: Array) -> tuple[Array, Array]:
    """The first frame of each sample's window and the number of its frames, both of shape (B, 1, 1)."""
    firsts, totals = request.windows[:, 0], np.minimum(request.windows[:, 1], totals)
    if (is_past := firsts >= totals).any():
        sample = int(is_past.argmax())
        cause = f"the window starts at frame {firsts[sample]}, but this field has only {totals[sample]}"
        raise request.failure(f"{cause}. Name it as the field of FrameWindows", sample)
    return firsts[:, None, None], (totals - firsts)[:, None, None]


def _covering(times_of: Callable[[int], Array], seconds: float, count: int) -> Array:
    """The times of enough frames to span `seconds`, or of all that there are."""
    while len(times := times_of(count)) == count and times[-1] - times[0] < seconds:
        count *= 2
    return times


def _nearest(values: Array) -> Array:
    return (values + 0.5).astype(np.int64)
