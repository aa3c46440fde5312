"""Kept packets: what is stored beside them, and decoding some frames of a run. This module imports PyAV."""

from __future__ import annotations

import itertools
import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import av

from ...dataset_format.common.errors import CorruptDatasetError, StokerError
from ...dataset_format.layout import VALUE_HEADER_SIZE, Buffer, align
from .pictures import upright_size
from .record import IMAGE, TIMING
from .stored import Run

#: The kinds of a video's values. A setup comes before each keyframe, so a run needs nothing from outside itself.
PACKET, SETUP = 0, 1

_SETUP = struct.Struct("<24s24s4s3I3Bx")
# FFmpeg's own decoder of this name works only on a GPU.
_DECODER_NAMES = {"av1": "libdav1d"}
# Decoding a frame empties the CPU's caches, which slows the Python that follows it. So packets are made ahead.
_PACKETS_AT_ONCE = 64


class Setup(NamedTuple):
    """What a container tells the decoder. Names and numbers are FFmpeg's."""

    codec: str
    pixel_format: str
    tag: str
    width: int
    height: int
    bits_per_sample: int
    reorder_depth: int
    colorspace: int
    color_range: int
    extradata: bytes

    @classmethod
    def of(cls, context: Any) -> Setup:
        names = context.codec.canonical_name, context.pix_fmt or "", context.codec_tag
        sizes = context.width, context.height, context.bits_per_coded_sample, context.reorder_depth
        return cls(*names, *sizes, context.colorspace, context.color_range, context.extradata or b"")

    @classmethod
    def from_bytes(cls, data: Buffer) -> Setup:
        codec, pixel_format, tag, *numbers = _SETUP.unpack_from(data)
        names = codec.rstrip(b"\0").decode("ascii"), pixel_format.rstrip(b"\0").decode("ascii"), tag.decode("latin-1")
        return cls._make((*names, *numbers, bytes(data[_SETUP.size :])))

    def to_bytes(self) -> bytes:
        return _SETUP.pack(*(name.encode("latin-1") for name in self[:3]), *self[3:-1]) + self.extradata

    @property
    def can_skip(self) -> bool:
        """Whether no frame needs one that the stream marks as no reference.

        In HEVC the mark holds only within a temporal layer, and byte 21 of its `hvcC` counts those.
        """
        if self.codec == "hevc":
            return len(self.extradata) > 22 and self.extradata[0] == 1 and self.extradata[21] >> 3 & 7 == 1
        return self.codec == "h264"


class PacketDecoder:
    """A decoder that starts at a keyframe. It is never used again, so no frame depends on what was loaded before."""

    def __init__(self, setup: Setup) -> None:
        try:
            codec = av.Codec(_DECODER_NAMES.get(setup.codec, setup.codec), "r")
        except av.codec.codec.UnknownCodecError:
            raise StokerError(
                f"this PyAV has no decoder for {setup.codec!r}. Run: pip install --upgrade --only-binary av av"
            ) from None
        if codec.type != "video":
            raise CorruptDatasetError(f"{setup.codec!r} is not a video codec")
        context: Any = av.CodecContext.create(codec)
        self._context, self._can_skip = context, setup.can_skip
        context.thread_count = 1  # The loader's threads each take a clip, which wastes less than sharing a frame.
        context.codec_tag, context.width, context.height = setup.tag, setup.width, setup.height
        context.bits_per_coded_sample, context.reorder_depth = setup.bits_per_sample, setup.reorder_depth
        context.colorspace, context.color_range = setup.colorspace, setup.color_range
        context.extradata = setup.extradata or None
        if setup.pixel_format:
            context.pix_fmt = setup.pixel_format

    def send(self, packet: Any, is_wanted: bool = True) -> list[av.VideoFrame]:
        """The frames that are ready, or with None the rest. Each has as its `pts` that of the packet that began it."""
        if self._can_skip:
            self._context.skip_frame = "DEFAULT" if is_wanted else "NONREF"
        try:
            return self._context.decode(packet)  # type: ignore[no-any-return]
        except MemoryError:
            raise
        except av.FFmpegError:  # In an open group of pictures, some refer to frames before the keyframe.
            return []


def stamped_packet(data: Buffer, stamp: int, is_keyframe: bool) -> Any:
    packet = av.Packet(len(data))  # Decoders read past a packet's end, so it is copied to padded memory.
    packet.update(data)  # type: ignore[arg-type]
    packet.pts, packet.is_keyframe = stamp, is_keyframe
    return packet


def decode_runs(runs: Iterable[Run], check: Callable[[], None] = lambda: None) -> Iterator[tuple[av.VideoFrame, int]]:
    """The frame of each row, in their order, and its orientation. `check` is called before each packet."""
    for run in runs:
        try:
            yield from _decode_run(run, check)
        except (av.FFmpegError, ValueError, OverflowError, struct.error) as error:
            if isinstance(error, MemoryError):
                raise
            raise CorruptDatasetError(f"PyAV cannot decode the kept packets: {error}") from error


def _decode_run(run: Run, check: Callable[[], None]) -> Iterator[tuple[av.VideoFrame, int]]:
    values, image = run.values, run.rows[IMAGE]
    if values[0][0] != SETUP:
        raise CorruptDatasetError("the kept packets do not start with a decoder's setup")
    decoder, stamps = PacketDecoder(Setup.from_bytes(values[0][1])), run.rows[TIMING]["stamp"].tolist()
    awaited = deque(zip(stamps, *(image[name].tolist() for name in ("orientation", "height", "width")), strict=True))
    # A frame's last packet is not its first if its two fields were coded apart.
    ends = list(itertools.accumulate([align(VALUE_HEADER_SIZE + len(data)) for _, data in values]))
    wanted = {*stamps, *(bisect_left(ends, size) for size in run.rows["size"].tolist())}
    ready: dict[int | None, av.VideoFrame] = {}
    for packet, is_wanted in _packets(values, wanted):
        check()
        ready.update([(frame.pts, frame) for frame in decoder.send(packet, is_wanted) if frame.pts in wanted])
        while awaited[0][0] in ready:
            own, orientation, *size = awaited.popleft()
            yield _checked(ready.pop(own), orientation, size), orientation
            if not awaited:
                return
    raise CorruptDatasetError("the kept packets do not give one of their frames")


def _packets(values: list[tuple[int, memoryview]], wanted: set[int]) -> Iterator[tuple[Any, bool]]:
    """Each packet and whether it is wanted, and then the None that drains the decoder."""
    for start in range(0, len(values), _PACKETS_AT_ONCE):
        yield from [
            (stamped_packet(data, stamp, values[stamp - 1][0] == SETUP), stamp in wanted)
            for stamp, (kind, data) in enumerate(values[start : start + _PACKETS_AT_ONCE], start)
            if kind == PACKET and len(data)
        ]
    yield None, True


def _checked(frame: av.VideoFrame, orientation: int, size: list[int]) -> av.VideoFrame:
    if not 1 <= orientation <= 8 or upright_size(frame, orientation) != tuple(size):
        raise CorruptDatasetError(f"a frame's size is {frame.width}x{frame.height}, not that in its record")
    return frame
