"""`ClipDecoder`, and the decoders that say which frames it chose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import one_of, real_number, whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.limits import CLIP_FRAMES
from ...dataset_format.common.memory import Array
from ...dataset_format.description import Range
from ...pipeline.clips import ClipFollower, ClipOperation, ClipRequest, Clips, FrameStorage, checked_follow
from ...pipeline.operation import Operation, StoredField
from ...pipeline.planning.follower import Follower
from ...pipeline.state import Allocation, State
from ..builtin_decoder import BuiltinDecoder
from ..image.decoders import SimpleRGBImageDecoder
from ..image.field import ImageField
from .record import FRAME_SCHEMA, PACKETS, require_pyav
from .sampling import ClipSampling, checked_offsets, followed_frames

_DEFAULT_FRAMES = 16


class ClipDecoder(BuiltinDecoder, ClipOperation, builtin="ClipDecoder"):
    """Decodes a clip of each video, as uint8 of shape (B, T, H, W, C).

    Each frame goes through `decoder` and the image transforms after it. All frames of a sample get the same random
    draws, and so the same crop, flip and colours.

    Args:
        decoder: Any image decoder, such as `RandomResizedCropRGBImageDecoder(224)`. By default, whole frames.
        num_frames: The frames in a clip, T. It is 16 unless this, `offsets` or `follow` is given.
        stride: The step from one frame's number to the next. It is 1 unless this, `fps` or `evenly` is given.
        fps: The frames to take of each second, whatever the video's own rate is. Each is the nearest in time.
        evenly: Whether to take one frame from each of T equal segments of the whole video. `start` then chooses within
            each segment. With a number, the frames run in equal steps from that one to the last.
        offsets: The frames to take, counted from the start, such as `[-2, -1, 0]`. Any frame can then be the start.
        start: "random", "center", or the number of the first frame. With `FrameWindows`, it is within the window.
        num_clips: If it is given, each sample has this many clips, as (B, num_clips, T, H, W, C). With "center" they
            are spread from the video's start to its end, and with a number they follow each other.
        short: What happens to a clip that reaches past the end. "pad" repeats the last frame, "loop" goes on from the
            first, and "error" raises an error. Offsets before the first frame are treated likewise.
        follow: The name of another camera's output. This one then has the same frames, or with `offsets` the same
            start. It draws its own crop and colours.
    """

    _field_types = ("video",)

    def __init__(
        self,
        decoder: Operation | None = None,
        num_frames: int | None = None,
        *,
        stride: int | None = None,
        fps: float | None = None,
        evenly: bool = False,
        offsets: Sequence[int] | None = None,
        start: int | str = "random",
        num_clips: int | None = None,
        short: str = "pad",
        follow: str | bool = False,
    ) -> None:
        if isinstance(decoder, list | tuple):
            raise UsageError(
                "decoder is one image decoder, and the transforms come after it. For a list such as "
                "from_torchvision's, write [ClipDecoder(steps[0]), *steps[1:]]"
            )
        if not (decoder is None or _decodes_images(decoder)):
            raise UsageError(
                f"decoder must be an image decoder, such as RandomResizedCropRGBImageDecoder(224), not {decoder!r}"
            )
        self.decoder, self.offsets, self.follow = decoder, checked_offsets(offsets), checked_follow(follow)
        self.num_frames = None if num_frames is None else whole_number("num_frames", num_frames, 1)
        self.stride = None if stride is None else whole_number("stride", stride, 1, 2**31 - 1)
        self.fps = None if fps is None else real_number("fps", fps, 1e-6, 1e6)
        if not isinstance(evenly, bool | np.bool_):
            raise UsageError(f"evenly is True or False, not {evenly!r}. The number of frames goes in num_frames")
        self.evenly, self.short = evenly, one_of("short", short, ("pad", "loop", "error"))
        self.num_clips = None if num_clips is None else whole_number("num_clips", num_clips, 1)
        self.start: int | str
        if isinstance(start, str):
            self.start = one_of("start, if it is not a frame's number,", start, ("random", "center"))
        else:
            self.start = whole_number("start", start, 0, 2**31 - 1)
        if (stride is not None) + (fps is not None) + bool(evenly) > 1:
            raise UsageError("stride, fps and evenly each set the distance between frames. Give only one of them")
        if evenly and not isinstance(start, str) and (self.num_clips or 1) > 1:
            raise UsageError("with evenly and a number as start, all clips would be the same. Use start='center'")
        self._refuse_unused()
        CLIP_FRAMES.check(math.prod(self._axes), "a sample's clips have")

    def _refuse_unused(self) -> None:
        given = [name for name in ("num_frames", "stride", "fps", "evenly") if getattr(self, name)]
        if self.offsets is not None and given:
            raise UsageError(f"offsets lists the clip's frames, so {given[0]} does not apply. Leave one out")
        given += ["start"] * (self.start != "random") + ["num_clips"] * (self.num_clips is not None)
        if self.follow is not False and given:
            raise UsageError(f"with follow, the other output chooses the frames, so give {given[0]} to that one")

    @property
    def _axes(self) -> tuple[int, ...]:
        own = (self.num_clips,) * (self.num_clips is not None) + (self.num_frames or _DEFAULT_FRAMES,)
        axes: Any = own if self._leader is None else self._leader._axes
        return (*axes[:-1], axes[-1] if self.offsets is None else len(self.offsets))

    def _frames(self) -> tuple[StoredField, Operation]:
        video, (image, timing) = self._entry, FRAME_SCHEMA.fields
        codecs = Range(video.range_of("codec").low, video.range_of("last_codec").high)
        ranges = {"height": video.range_of("height"), "width": video.range_of("width"), "codec": codecs}
        storage = FrameStorage(self, (replace(image, name=video.name, ranges=ranges), timing))
        return StoredField(
            storage, 0, _PacketFrames() if codecs.low <= PACKETS else ImageField()
        ), self.decoder or SimpleRGBImageDecoder()

    def _pick(self, request: ClipRequest, leader: Clips | None) -> Clips:
        lengths, shape = request.records["frames"].astype(np.int64), (len(request.indices), *self._axes)
        if leader is None:
            starts, wanted = self._choose(request, lengths)
        else:
            starts, wanted = followed_frames(request, leader, self._leader_name, lengths, "frames", self.offsets)
            if self.offsets is None:
                return leader
        numbers = self._within_videos(wanted.reshape(len(lengths), -1), lengths[:, None], request)
        return Clips(numbers.reshape(shape), None, lengths, starts.reshape(*shape[:-1], 1), wanted.reshape(shape))

    def _choose(self, request: ClipRequest, lengths: Array) -> tuple[Array, Array]:
        """The clips' starts, and their frames, some of which may lie outside the video."""
        if self.offsets is None:
            counts = self._axes[-1], self.num_clips or 1
            wanted = ClipSampling(*counts, self.stride or 1, self.fps, bool(self.evenly), self.start).choose(request)
            return wanted[..., :1], wanted
        span = max(self.offsets) - min(self.offsets) + 1
        starts = ClipSampling(1, self.num_clips or 1, span, None, False, self.start).starts(lengths, request)
        return starts, starts + np.array(self.offsets)

    def _within_videos(self, numbers: Array, lengths: Array, request: ClipRequest) -> Array:
        """Pad or loop the clips that reach past the ends of their videos."""
        if self.short == "error" and (is_short := ((numbers >= lengths) | (numbers < 0)).any(axis=1)).any():
            sample = int(is_short.argmax())
            reach = numbers[sample].min() if numbers[sample].min() < 0 else numbers[sample].max()
            cause = f"the clip reaches to frame {reach}, but the video has {lengths[sample].item()}"
            raise request.failure(f"{cause} frames. Take a shorter clip, or pass short='pad' or short='loop'", sample)
        within: Array = numbers % lengths if self.short == "loop" else np.clip(numbers, 0, lengths - 1)
        return within


class _PacketFrames(ImageField):
    """The frames of videos of which some are kept packets. The image kernel is given their planes, and not pixels."""

    def __init__(self) -> None:
        super().__init__()
        require_pyav("loading videos that were written with codec='auto'")
        from .planes import decode_picture

        self._plane_decoders = {PACKETS: decode_picture}


def _decodes_images(decoder: Any) -> bool:
    """A user's own decoder passes too. It is given the frames as the samples of an `ImageField`."""
    is_plain = isinstance(decoder, Operation) and not isinstance(decoder, Follower | ClipOperation)
    return is_plain and decoder.is_decoder and "image" in getattr(decoder, "_field_types", ("image",))


class FrameFactDecoder(BuiltinDecoder, ClipFollower):
    """The base of the decoders that describe frames. Their outputs may have any name, since they need no field."""

    per_sample = False
    _field_types = ("video", "array")
    _reads_field = False
    _dtype: Any

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if self._leader is None:
            raise PipelineError("it describes the clips of a ClipDecoder, so follow cannot be False")
        return replace(previous_state, jit_mode=False, shape=self._leader._axes, dtype=np.dtype(self._dtype)), None


class FrameNumberDecoder(FrameFactDecoder, builtin="FrameNumberDecoder"):
    """The number that each frame of a clip has in its video, as int64 of shape (B, T) or (B, num_clips, T).

    Args:
        follow: The name of the clips' output. True is the only one.
    """

    _dtype = np.int64

    def _gather(self, request: ClipRequest, clips: Clips) -> Array:
        return clips.numbers.copy()


class FrameTimeDecoder(FrameFactDecoder, builtin="FrameTimeDecoder"):
    """The second at which each frame of a clip is shown, as float64 of shape (B, T) or (B, num_clips, T).

    Args:
        follow: The name of the clips' output. True is the only one.
    """

    _dtype = np.float64

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if isinstance(self._leader, ClipFollower):
            raise PipelineError(f"only a video has times, but {self._leader_name!r} is an array. Follow a ClipDecoder")
        return super().declare_state_and_memory(previous_state)

    def _gather(self, request: ClipRequest, clips: Clips) -> Array:
        assert clips.times is not None
        return clips.times.copy()
