"""What `dump_dataset` says and draws of videos, and the files that it exports them as."""

from __future__ import annotations

from fractions import Fraction
from itertools import pairwise
from typing import IO, Any

import numpy as np

from ...dataset_format.common.lazy import import_extra
from ...dataset_format.common.memory import Array
from ...fields.image.contact_sheet import Tile
from ...fields.video.record import STORAGE_KINDS
from ...fields.video.video import Video
from ..console import counted

#: The frames in a film strip.
STRIP_LENGTH = 8

# Ticks in a second. This is MPEG's clock, which the usual frame rates divide.
_CLOCK = 90_000
# At this quality of H.264, the loss is hard to see.
_ENCODER_OPTIONS = {"crf": "14", "preset": "veryfast"}
_SMPTE_170M, _LIMITED_RANGE = 6, 1


def video_measures(records: Array) -> dict[str, Array]:
    """The frames, the rate and the seconds of each video."""
    frames, duration = records["frames"], records["duration"]
    return {"frames": frames, "fps": frames / np.maximum(duration, 1e-9), "seconds": duration}


def video_kinds(records: Array) -> dict[str, int]:
    """How many videos are stored in each way."""
    codecs, counts = np.unique(records["codec"], return_counts=True)
    return {
        STORAGE_KINDS.get(codec, "unknown"): count
        for codec, count in zip(codecs.tolist(), counts.tolist(), strict=True)
    }


def _duration_text(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:,.1f} h"
    )


def video_totals(frames: int, seconds: float) -> str:
    return f"{counted(frames, 'frame')}, {_duration_text(float(seconds))}"


def spread_frames(video: Video, count: int) -> list[int]:
    """The numbers of frames at equal steps from the first to the last."""
    return np.linspace(0, len(video) - 1, min(count, len(video))).round().astype(int).tolist()  # type: ignore[no-any-return]


def film_strip(video: Video, title: str, side: int) -> list[Tile]:
    """One row of a sheet. The first frame has the title under it, and each has its number and its time."""
    numbers, times = spread_frames(video, STRIP_LENGTH), video.times
    captions = [f"frame {number}, {times[number]:.2f} s" for number in numbers]
    captions[0] = f"{title}\n{captions[0]}"
    return [Tile(frame, caption).fitted(side) for frame, caption in zip(video[numbers], captions, strict=True)]


def write_mp4(video: Video, file: IO[bytes]) -> None:
    """Encode the frames anew as H.264, each at its own time."""
    av = import_extra("av", "video", "exporting videos")
    _, height, width, _ = video.shape
    ticks = np.rint(np.append(video.times, video.duration) * _CLOCK).astype(np.int64)
    steps = np.arange(len(ticks))
    ticks = np.maximum.accumulate(ticks - steps) + steps  # A container refuses two frames at one time.
    lengths = {start: stop - start for start, stop in pairwise(ticks.tolist())}
    with av.open(file, "w", "mp4") as container:
        rate = Fraction(video.fps).limit_denominator(1001) or 1
        stream = container.add_stream("libx264", rate, _ENCODER_OPTIONS, width=width, height=height)
        encoder, stream.time_base = stream.codec_context, Fraction(1, _CLOCK)
        # Halved chroma, which every player shows, needs even sides.
        encoder.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        # Without B-frames, packets come in the order of their frames, and so each can be given its own duration.
        encoder.time_base, encoder.max_b_frames = stream.time_base, 0
        encoder.colorspace, encoder.color_range = _SMPTE_170M, _LIMITED_RANGE

        def add(frame: Any) -> None:
            for packet in stream.encode(frame):
                packet.duration = lengths[packet.pts]
                container.mux(packet)

        for start, pixels in zip(lengths, video, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = start, encoder.time_base
            add(frame)
        add(None)
