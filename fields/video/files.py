"""Reading a video file: a plain decode from its start, which defines its frames. This module imports PyAV."""

from __future__ import annotations

import contextlib
import io
import math
from collections import deque
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import av
import numpy as np

from ...dataset_format.common.account import Remark, report
from ...dataset_format.common.errors import UsageError
from .cuts import missing_bytes
from .pictures import Converter, upright_size
from .record import TIME_TOLERANCE, check_video_size
from .store import DEFAULT_RATE

_CURE = "Get a whole copy of it, or save what still plays with: ffmpeg -i FILE mended.mp4"
_SOUND = Remark("ignored", "videos with sound, which is not stored")
_DEEP = Remark("warning", "videos of more than 8 bits, which load with 8 and without tone mapping")
_TRANSPARENT = Remark("warning", "videos with transparency, which is not stored")
_ASKEW = Remark("warning", "videos that are shown at a slant, which are turned only by the nearest right angle")
_SPLIT_CURE = "Save each in a file of its own: ffmpeg -i FILE -map 0:v:1 -c copy second.mkv"
_MORE_STREAMS = Remark("warning", "files with several videos, of which one is stored", _SPLIT_CURE, _SPLIT_CURE)

# The EXIF orientation for the signs of a display matrix's first two rows and columns.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# Other containers lack some timestamps, and what is guessed for those differs after a seek.
_SEEKABLE = ("mov", "matroska")
# A seek may land after its target. These are the seconds before it that are tried in turn.
_SEEK_MARGINS = (0, 1, 8, 64)
# Timestamps that step back by more seconds than this have started anew, as in recordings that were joined.
_LONGEST_STEP_BACK = 0.5


class Shown(NamedTuple):
    """A decoded frame. Its `pts` is the number of the packet that began it."""

    frame: av.VideoFrame
    #: In seconds from the stream's start. The duration is 0 if the file does not say.
    time: float
    duration: float
    #: False for a frame outside the wanted span.
    is_wanted: bool


class DecodingStep(NamedTuple):
    """A packet, whose `pts` is its number, and the frames that were ready after it. The last step has no packet."""

    packet: Any
    frames: list[Shown]


@contextlib.contextmanager
def open_video(source: str | bytes, start: float = -math.inf, stop: float = math.inf) -> Iterator[VideoFile]:
    """Open a path or a file's bytes, to read the frames that are shown from `start` until `stop`."""
    target = next((start - margin for margin in _SEEK_MARGINS if _can_seek(source, start, margin)), None)
    with _opened(source) as container:
        yield VideoFile(container, start, stop, target)


def _can_seek(source: str | bytes, start: float, margin: float) -> bool:
    if start <= margin:
        return False
    with contextlib.suppress(UsageError), _opened(source) as container:
        if container.format.name.startswith(_SEEKABLE):
            steps = VideoFile(container, start, math.inf, start - margin).steps()
            first = next((shown for step in steps for shown in step.frames), None)
            return first is not None and first.time <= start + TIME_TOLERANCE
    return False


@contextlib.contextmanager
def _opened(source: str | bytes) -> Iterator[Any]:
    """FFmpeg gets a file without a name and may open no other, so it follows neither URLs nor playlists."""
    file: IO[bytes]
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        getattr(file, "raw", file).name = ""  # type: ignore[misc]
        if missing := missing_bytes(file):
            raise UsageError(f"the video is cut short, by at least {missing:,} bytes. {_CURE}")
        if not file.read(1):
            raise UsageError("the video's file is empty")
        file.seek(0)
        try:
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="replace")
        except av.FFmpegError as error:
            raise UsageError(f"it is not a video file that PyAV can open ({error.strerror})") from error
        with container:
            try:
                yield container
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                raise UsageError(f"the video cannot be decoded ({error.strerror}). {_CURE}") from error


class VideoFile:
    """The main video stream of an open container. `orientation` is known from the first wanted frame on."""

    def __init__(self, container: Any, start: float, stop: float, seek_to: float | None) -> None:
        covers = av.stream.Disposition.attached_pic
        self._videos = [stream for stream in container.streams.video if not stream.disposition & covers]
        if not self._videos:
            raise UsageError("the file holds no video stream")
        best = container.streams.best("video")
        self._stream = stream = best if best in self._videos else self._videos[0]
        if stream.codec_context is None:
            raise UsageError("PyAV has no decoder for the video's codec. Convert it to H.264, HEVC, VP9 or AV1")
        self.context, self.orientation = stream.codec_context, 1
        check_video_size(1, self.context.height, self.context.width)
        self.context.thread_count = 1  # The writer has a process on each core.
        if self.context.name == "hevc":  # It neither marks the frames that it could not decode, nor fails unless asked.
            self.context.options = {"err_detect": "explode"}
        self._container, self._span, self._count = container, (start - TIME_TOLERANCE, stop - TIME_TOLERANCE), 0
        self._remarks: list[Remark] = []
        self._clock = _Clock(container, stream)
        if seek_to is not None:
            container.seek((stream.start_time or 0) + round(seek_to / stream.time_base), stream=stream)

    def steps(self) -> Iterator[DecodingStep]:
        packets = (packet for packet in self._container.demux(self._stream) if packet.size)
        for number, (packet, is_leading) in enumerate(_with_leading(packets)):
            if packet.is_corrupt:
                raise self._damage("is cut short or damaged")
            self._clock.add(number, packet)
            packet.pts = number
            try:
                frames = self.context.decode(packet)
            except av.InvalidDataError as error:
                if not is_leading:
                    raise self._damage("cannot be decoded") from error
                frames = []  # A recording may begin in the middle of a group of pictures, which no player shows.
            yield (step := DecodingStep(packet, [self._shown(frame) for frame in frames]))
            if step.frames and step.frames[-1].time >= self._span[1]:
                yield DecodingStep(None, [])
                return
        yield DecodingStep(None, [self._shown(frame) for frame in self.context.decode(None)])

    def _shown(self, frame: av.VideoFrame) -> Shown:
        if frame.is_corrupt:
            raise self._damage("is damaged")
        time, duration = self._clock.place(frame.pts)
        if is_wanted := self._span[0] <= time < self._span[1]:
            if not self._count:
                self._inspect(frame)
            if _TRANSPARENT not in self._remarks and _is_transparent(frame):
                self._remarks.append(_TRANSPARENT)
            self._count += 1
            check_video_size(self._count, *upright_size(frame, self.orientation))
        return Shown(frame, time, duration, is_wanted)

    def _damage(self, what: str) -> UsageError:
        return UsageError(f"the video {what} after {max(self._clock.time, 0):.2f} s. {_CURE}")

    def _inspect(self, frame: av.VideoFrame) -> None:
        """Find the orientation, and what will not be kept."""
        Converter().pixels(frame)  # Packets whose colours cannot be converted would otherwise fail only when loaded.
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(np.float64)
            along = np.array([1, 0, 0, 1]) if abs(corner[0]) >= abs(corner[1]) else np.array([0, 1, 1, 0])
            self.orientation = _ORIENTATIONS.get(tuple(np.sign(corner * along).astype(int).tolist()), 1)
            self._remarks += [_ASKEW] * bool(np.abs(corner * (1 - along)).max() > np.abs(corner).max() / 100)
        # WebM keeps transparency beside the packets, where FFmpeg's own decoders do not look.
        tags = {name.lower(): value for name, value in self._stream.metadata.items()}
        self._remarks += [_TRANSPARENT] * (tags.get("alpha_mode") == "1")
        self._remarks += [_DEEP] * (frame.format.components[0].bits > 8) + [_SOUND] * bool(
            self._container.streams.audio
        )
        self._remarks += [_MORE_STREAMS] * (len(self._videos) > 1)

    def report_losses(self) -> None:
        """Call this after the last step."""
        if not self._count:
            is_whole = self._span == (-math.inf, math.inf)
            span = "" if is_whole else " from {:.3f} s to {:.3f} s".format(*np.add(self._span, TIME_TOLERANCE))
            raise UsageError(f"the video has no frames{span} that can be decoded")
        for remark in self._remarks:
            report(remark)


def _with_leading(packets: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Each packet, and whether its frame is shown before the first keyframe, and so may need what the file lacks."""
    for packet in packets:
        start, is_keyframe = packet.pts, packet.is_keyframe
        yield packet, not is_keyframe
        if is_keyframe:
            break
    is_leading = True
    for packet in packets:
        is_leading = is_leading and None not in (packet.pts, start) and packet.pts < start
        yield packet, is_leading


def _is_transparent(frame: av.VideoFrame) -> bool:
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    return has_alpha and bool(frame.to_ndarray(format="rgba", threads=1)[..., 3].min() < 255)


class _Clock:
    """Gives each frame its time. Times never decrease, whatever the file says."""

    def __init__(self, container: Any, stream: Any) -> None:
        self.time, self._duration, self._shift = -math.inf, 0.0, 0.0
        self._unit, self._origin = stream.time_base, stream.start_time or 0
        self._usual_duration = 1 / float(stream.guessed_rate or DEFAULT_RATE)
        self._timings: dict[int | None, tuple[int | None, int]] = {}
        # AVI has only the times of decoding. If frames are reordered, they are shown at those times in turn.
        self._turns: deque[int | None] | None = None
        if container.format.name == "avi" and stream.codec_context.has_b_frames:
            self._turns, self._origin = deque(), 0

    def add(self, number: int, packet: Any) -> None:
        self._timings[number] = packet.pts, packet.duration or 0
        if self._turns is not None:
            self._turns.append(packet.dts)

    def place(self, number: int | None) -> tuple[float, float]:
        """The time and the duration of the next frame, which the packet of this number began."""
        stamp, ticks = self._timings.pop(number, (None, 0))
        stamp = self._turns.popleft() if self._turns else stamp
        following = self.time + (self._duration or self._usual_duration) if self.time > -math.inf else 0.0
        time = following if stamp is None else float((stamp - self._origin) * self._unit) + self._shift
        if time < self.time - _LONGEST_STEP_BACK:
            self._shift, time = self._shift + following - time, following
        self.time, self._duration = max(time, self.time), float(max(ticks, 0) * self._unit)
        return self.time, self._duration
