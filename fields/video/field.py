"""`VideoField`, and the forms in which it takes a video."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ...dataset_format.common.account import borrowing_remarks
from ...dataset_format.common.arguments import one_of, real_number, whole_number
from ...dataset_format.common.errors import StokerError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import TILES, VIDEOS
from ...dataset_format.write.encoder import Malloc, require_features, store_spooled
from ...dataset_format.write.spool import ValueSpool
from ...pipeline.interop.dtypes import is_tensor
from ..base import BuiltinField, Read
from ..image.field import ImageField
from ..image.inputs import read_input
from .record import PACKETS, STORAGE_KINDS, TIME_TOLERANCE, VIDEO_RECORD, check_video_size, require_pyav
from .store import DEFAULT_RATE, VideoWriter
from .video import Video

if TYPE_CHECKING:
    from ...pipeline.operation import Operation

CODECS = ("auto", "tiled", "tiled-jpeg")

#: A frame's time, its duration, and a function that gives its pixels. A frame that is left out is never converted.
SourceFrame: TypeAlias = tuple[float, float, Callable[[], Any]]


@dataclass(frozen=True)
class VideoSpan:
    """The frames of a file that are shown from `start` until `stop`, in seconds from its first frame."""

    source: str | os.PathLike[str] | bytes
    start: float
    stop: float

    def _store_video(self, writer: VideoWriter, field: VideoField) -> None:
        field._store_file(self.source, writer, self.start, self.stop)


class VideoField(BuiltinField):
    """A video: a path, a file's bytes, or its frames as an array of shape (T, H, W, 3) or an iterable of images.

    Reading a video file needs PyAV, which is the extra `video`. Sound is not stored.

    Args:
        codec: "auto" keeps a file's packets, which PyAV decodes when they are loaded, and stores given frames as
            "tiled" does. "tiled-jpeg" stores each frame as tiles of a JPEG, and "tiled" as tiles of its exact
            pixels. Tiles take many times the bytes, load much faster, and need no PyAV to load.
        max_resolution: With tiles, the longest side. Larger frames are shrunk.
        fps: With tiles, the most frames to keep of each second of a file. For given frames, the rate that they
            have, which is otherwise taken to be 30.
        quality: The quality of the JPEGs of "tiled-jpeg".
        layout: The order of each given frame's axes, "hwc" or "chw".
    """

    type_name = "video"
    last_codec = max(STORAGE_KINDS)
    possible_features = VIDEOS | TILES

    def __init__(
        self,
        codec: str = "auto",
        max_resolution: int | None = None,
        fps: float | None = None,
        quality: int = 90,
        *,
        layout: str = "hwc",
    ) -> None:
        self.codec = one_of("codec", codec, CODECS)
        self.max_resolution = None if max_resolution is None else whole_number("max_resolution", max_resolution, 1)
        self.fps = None if fps is None else real_number("fps", fps, 1e-6, 1e6)
        self.quality = whole_number("quality", quality, 1, 100)
        self.layout = one_of("layout", layout, ("hwc", "chw"))
        if codec == "auto" and max_resolution is not None:
            raise UsageError(_needs_tiles("max_resolution"))

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return VIDEO_RECORD

    def prepare_to_write(self) -> None:
        if self.codec != "auto":
            ImageField(self.codec).prepare_to_write()

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        writer = VideoWriter(ValueSpool())
        try:
            self._store(value, writer)
            stored, members = writer.finish()
        except StokerError as error:
            source = value.source if isinstance(value, VideoSpan) else value
            if isinstance(source, str | os.PathLike) and not str(error).startswith(f"{os.fspath(source)}: "):
                raise type(error)(f"{os.fspath(source)}: {error}") from error.__cause__
            raise
        destination[0] = store_spooled(malloc, stored), *members
        require_features(malloc, VIDEOS if destination[0]["codec"] == PACKETS else VIDEOS | TILES)

    def decode(self, record: Any, read: Read) -> Video:
        """Return a `Video`, whose frames are decoded when they are asked for."""
        return Video(record, read(record["data_ptr"]))

    def get_decoder_class(self) -> type[Operation]:
        from .decoders import ClipDecoder

        return ClipDecoder

    def _store(self, value: Any, writer: VideoWriter) -> None:
        if hasattr(value, "_store_video"):
            value._store_video(writer, self)
        elif isinstance(value, str | os.PathLike | bytes | bytearray | memoryview):
            self._store_file(value if isinstance(value, str | os.PathLike) else bytes(value), writer)
        elif isinstance(value, Video):
            self._store_video_again(value, writer)
        else:
            with borrowing_remarks():
                self._store_tiles(self._given_frames(value), writer)

    def _store_file(
        self,
        source: str | os.PathLike[str] | bytes,
        writer: VideoWriter,
        start: float = -math.inf,
        stop: float = math.inf,
    ) -> None:
        if not isinstance(source, bytes) and os.path.isdir(source):
            raise UsageError("it is a folder. If its files are the frames, give a list of their paths, in order")
        require_pyav("reading a video file")
        from .files import open_video
        from .keeping import keep_packets
        from .pictures import Converter

        with open_video(os.fspath(source), start, stop) as video:
            if self.codec == "auto":
                self._refuse_fps()
                keep_packets(video, writer)
            else:
                convert = Converter().pixels
                shown = (shown for step in video.steps() for shown in step.frames if shown.is_wanted)
                frames = (
                    (time, length, partial(convert, frame, video.orientation)) for frame, time, length, _ in shown
                )
                self._store_tiles(frames, writer, self.fps)
            video.report_losses()

    def _store_video_again(self, video: Video, writer: VideoWriter) -> None:
        """With "auto", its stored values are kept. Otherwise it is decoded, as a file would be."""
        if self.codec == "auto":
            self._refuse_fps()
            video._copy_to(writer)
            return
        times = video.times
        frames = zip(times.tolist(), np.diff(times, append=video.duration).tolist(), video, strict=True)
        self._store_tiles(((time, length, frame.view) for time, length, frame in frames), writer, self.fps)

    def _refuse_fps(self) -> None:
        if self.fps is not None:
            raise UsageError(_needs_tiles("fps"))

    def _given_frames(self, frames: Any) -> Iterator[SourceFrame]:
        if isinstance(frames, np.ndarray) or is_tensor(frames):
            self._check_shape(tuple(frames.shape))
        elif not isinstance(frames, Iterable) or isinstance(frames, Mapping | set | io.IOBase):
            raise UsageError(f"expected a path, a file's bytes or frames in order, but got {type(frames).__name__}")
        rate = self.fps or DEFAULT_RATE
        for number, frame in enumerate(frames):
            yield number / rate, 1 / rate, partial(read_input, frame, self.layout)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        channels = (1, 3, 4)
        is_one_image = len(shape) == 3 and shape[2 if self.layout == "hwc" else 0] in channels
        has_channels_first = len(shape) == 4 and shape[0] == 3 and not {shape[1], shape[3]} & {*channels}
        if len(shape) not in (3, 4) or is_one_image or has_channels_first:
            axes, axis = ("(T, H, W, C)", 3) if self.layout == "hwc" else ("(T, C, H, W)", 1)
            advice = ". If these are a file's bytes, pass bytes(array)" * (len(shape) == 1)
            advice += f". If they are (C, T, H, W), move axis 0 to place {axis}" * has_channels_first
            raise UsageError(f"a video's frames have the shape {axes}, not {shape}{advice}")
        check_video_size(shape[0], 1, 1)

    def _store_tiles(self, frames: Iterable[SourceFrame], writer: VideoWriter, most_fps: float | None = None) -> None:
        """With `most_fps`, only the first frame of each 1 / `most_fps` seconds is kept."""
        from .tiling import FrameEncoder

        codec = "tiled" if self.codec == "auto" else self.codec
        encoder = FrameEncoder(codec, "RGB", self.max_resolution, self.quality, True)
        start, last_turn = None, -1
        for time, length, pixels in frames:
            start = time if start is None else start
            writer.duration = time - start + length
            turn = last_turn + 1 if most_fps is None else math.floor((time - start + TIME_TOLERANCE) * most_fps)
            if turn > last_turn:
                try:
                    stored, last_turn = encoder.store(pixels()), turn
                except StokerError as error:  # The advice on deep images is cut off, since videos have 8 bits.
                    cause = str(error).partition(" ImageField(")[0]
                    raise type(error)(f"frame {len(writer)}: {cause}") from error.__cause__
                number, size = writer.add_value(stored.data.data), (stored.height, stored.width)
                writer.add_frame(time, number, number, size, stored.codec, stored.orientation)
        if most_fps is not None and len(writer) == last_turn + 1 and writer.duration is not None:
            writer.duration = max(writer.duration, len(writer) / most_fps)  # The last frame lasts for its whole turn.


def _needs_tiles(option: str) -> str:
    return f"codec='auto' keeps a video as it is, so {option} does not apply. Leave it out, or use codec='tiled-jpeg'"
