"""A frame that PyAV has decoded, as RGB pixels or as planes for the resize. This module imports PyAV."""

from __future__ import annotations

import functools
import struct
import zlib
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ...dataset_format.common.errors import StokerError
from ...dataset_format.common.memory import Array, array_address
from ...dataset_format.layout import align

#: The plane decoder (`planes.py`) loads this many samples at once, so a plane's rows must be padded to a multiple.
LANES = 16

#: What the plane decoder is told of a frame: three planes of Y, Cb and Cr, or else one of upright RGB.
PICTURE = np.dtype(
    [
        ("addresses", "i8", 3),
        ("strides", "i8", 3),  # In bytes.
        ("heights", "i8", 3),
        ("depth", "i8"),  # The bits of a sample, or 0 for RGB.
        ("shift_x", "i8"),  # 1 if chroma has half the resolution along this axis.
        ("shift_y", "i8"),
        ("repeats_x", "i8"),  # 1 if its samples are repeated along this axis, and 0 if they are interpolated.
        ("repeats_y", "i8"),
        ("is_as_jpeg", "i8"),  # 1 if the samples have a JPEG's depth, range and matrix, and need no conversion.
        ("matrix", "i8", (3, 4)),  # See `_matrix`.
    ]
)

_ADDRESSES = struct.Struct("3q")

_SHIFTS = {"420": (1, 1), "422": (1, 0), "440": (0, 1), "444": (0, 0)}
_PLANAR_FORMATS = {
    f"{family}{sampling}p{suffix}": (depth, *shifts)
    for family, suffix, depth in (("yuv", "", 8), ("yuvj", "", 8), ("yuv", "10le", 10), ("yuv", "12le", 12))
    for sampling, shifts in _SHIFTS.items()
}
# The shares of red and blue in luma, by the numbers of ITU-T H.273. FFmpeg takes "unspecified" (2) to be BT.601.
_BT601 = 0.299, 0.114
_LUMA_SHARES = {1: (0.2126, 0.0722), 2: _BT601, 5: _BT601, 6: _BT601, 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
_JPEG_MATRIX, _FULL_RANGE = 5, 2
# The EXIF orientations that mirror an axis, after any transposition.
_MIRRORS_ACROSS, _MIRRORS_DOWN = (2, 3, 6, 7), (3, 4, 7, 8)


def upright_size(frame: av.VideoFrame, orientation: int) -> tuple[int, int]:
    return (frame.width, frame.height) if orientation >= 5 else (frame.height, frame.width)


class Converter:
    """Converts the frames of one video, on one thread."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def pixels(self, frame: av.VideoFrame, orientation: int = 1) -> Array:
        """Upright RGB, with the levels that PyAV's `to_ndarray` gives. It need not be contiguous."""
        try:
            pixels: Array = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise StokerError(
                f"PyAV cannot convert {frame.format.name} with the colour matrix {frame.colorspace} to RGB "
                f"({error.strerror}). Encode the video again, with BT.601, BT.709 or BT.2020"
            ) from None
        pixels = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
        return pixels[:: -1 if orientation in _MIRRORS_DOWN else 1, :: -1 if orientation in _MIRRORS_ACROSS else 1]

    def checksum(self, frame: av.VideoFrame) -> int:
        """Of all that decides the frame's pixels."""
        name = frame.format.name
        if name not in _PLANAR_FORMATS:
            return zlib.crc32(np.ascontiguousarray(self.pixels(frame)).data)
        checksum = zlib.crc32(f"{name} {frame.width} {frame.colorspace} {frame.color_range == _FULL_RANGE}".encode())
        for plane in frame.planes:
            rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)  # type: ignore[call-overload]
            checksum = zlib.crc32(rows[:, : plane.width * (1 + name.endswith("le"))].tobytes(), checksum)
        return checksum


class CurrentFrame:
    """Tells the plane decoder of one frame after another, in `record`. It keeps the latest frame's memory alive."""

    def __init__(self) -> None:
        self.record = np.zeros(1, PICTURE)
        self._bytes, self._converter = self.record.view(np.uint8).data, Converter()
        self._owner: Any = None

    def show(self, frame: av.VideoFrame, orientation: int) -> None:
        """Give the frame's own planes if the plane decoder reads their format. The image kernel does any mirroring."""
        planes, colours = frame.planes, (frame.format.name, frame.colorspace, frame.color_range == _FULL_RANGE)
        strides = [plane.line_size for plane in planes]
        if layout := _layout(*colours, frame.height, frame.width, frame.interlaced_frame, *strides):
            self._owner, self._bytes[:] = frame, _ADDRESSES.pack(*[plane.buffer_ptr for plane in planes]) + layout
            return
        self._owner = pixels = np.ascontiguousarray(self._converter.pixels(frame, 5 if orientation >= 5 else 1))
        record = self.record
        record["addresses"], record["strides"], record["heights"] = array_address(pixels), pixels[0].size, len(pixels)
        record["depth"] = 0

    def clear(self) -> None:
        """Let go of the frame, so that the decoder reuses its memory while that is still in the CPU's cache."""
        self._owner = None


@functools.lru_cache(4096)
def _layout(
    name: str, colorspace: int, is_full_range: bool, height: int, width: int, is_interlaced: bool, *strides: int
) -> bytes | None:
    """The members of a `PICTURE` after its addresses, or None if the plane decoder cannot read such a frame."""
    if name not in _PLANAR_FORMATS or colorspace not in _LUMA_SHARES:
        return None
    depth, shift_x, shift_y = _PLANAR_FORMATS[name]
    # FFmpeg stretches the chroma of an odd side, and gives each field of an interlaced frame its own rows of it.
    if width & shift_x or (height | is_interlaced) & shift_y:
        return None
    widths, heights = (width, *[width >> shift_x] * 2), (height, *[height >> shift_y] * 2)
    if any(stride < align(own, LANES) * (1 + (depth > 8)) for stride, own in zip(strides, widths, strict=True)):
        return None
    repeats = 1, depth == 8 and shift_x  # As FFmpeg does.
    matrix = _matrix(colorspace, is_full_range or "j" in name, depth)
    is_as_jpeg = depth == 8 and matrix == _matrix(_JPEG_MATRIX, True, 8)
    return np.array((*strides, *heights, depth, shift_x, shift_y, *repeats, is_as_jpeg, *matrix), np.int64).tobytes()


@functools.cache
def _matrix(colorspace: int, is_full_range: bool, depth: int) -> tuple[int, ...]:
    """From a stream's Y, Cb and Cr to those of JPEG, which the resize turns into RGB.

    Each row has the factors of the three samples, scaled to 8 bits and less 128, in units of 2**-14. Then comes what is
    added, in units of 2**-6.
    """
    unit = 1 << depth - 8
    black, ranges = (0, np.full(3, ((1 << depth) - 1) / unit)) if is_full_range else (16, np.array([219, 224, 224]))
    factors = _from_rgb(*_BT601) @ np.linalg.inv(_from_rgb(*_LUMA_SHARES[colorspace])) * 255 / ranges
    offsets = np.array([(128 - black) * factors[0, 0], 128, 128]) + 0.5
    return tuple(np.rint(np.column_stack([factors * 2**14, offsets * 2**6])).astype(int).ravel().tolist())


def _from_rgb(red: float, blue: float) -> Array:
    luma = np.array([red, 1 - red - blue, blue])
    return np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
