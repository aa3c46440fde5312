"""`VideoWriter`: lays out one video's value, whether its frames are tiles or packets."""

from __future__ import annotations

import struct
import zlib
from array import array
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import POINTER_OFFSET_BITS, POINTER_TAG, VALUE_HEADER_SIZE, Buffer, row_checksum
from ...dataset_format.write.encoder import framed_value
from ...dataset_format.write.spool import LargeBytes, ValueSpool
from .record import FRAME_ROW, IMAGE, PACKETS, TIMING, check_video_size

#: The rate of frames that come without times, and of a video whose only frame has no duration.
DEFAULT_RATE = 30.0

_ADDED = np.dtype([("time", "<f8"), *((name, "<i8") for name in ("first", "last", "codec", "orientation", "stamp"))])
_PACK_ADDED = struct.Struct("<d5q").pack


class FinishedVideo(NamedTuple):
    value: Array | LargeBytes
    #: The members of its record, after the pointer.
    members: tuple[float, ...]


class VideoWriter:
    """Takes values and frames in any order. Only a few dozen bytes for each stay in memory."""

    def __init__(self, spool: ValueSpool) -> None:
        #: The seconds from the start of the first frame to the end of the last, if the source says.
        self.duration: float | None = None
        self._spool, self._size = spool, (0, 0)
        self._headers, self._offsets, self._frames = bytearray(), array("q", [0]), bytearray()

    def __len__(self) -> int:
        return len(self._frames) // _ADDED.itemsize

    def add_value(self, data: Buffer, kind: int = 0) -> int:
        """Append tiles or a packet, and return the value's number. `kind` is stored as its field number."""
        pieces = framed_value(kind, np.frombuffer(data, np.uint8))
        for piece in pieces:
            self._spool.write(piece)
        self._headers += pieces[0]
        self._offsets.append(len(self._spool))
        return len(self._offsets) - 2

    def add_frame(
        self,
        time: float,
        first: int,
        last: int,
        size: tuple[int, int],
        codec: int = PACKETS,
        orientation: int = 1,
        stamp: int = 0,
    ) -> None:
        """Add a frame of this upright (height, width), for which the values `first` to `last` must be decoded."""
        check_video_size(len(self) + 1, *size)
        if self._frames and size != self._size:
            raise UsageError(
                f"the frames' size changes from {self._size[1]}x{self._size[0]} to {size[1]}x{size[0]} at frame "
                f"{len(self)}. Scale them to one size, or cut the video there"
            )
        self._size = size
        self._frames += _PACK_ADDED(time, first, last, codec, orientation, stamp)

    def finish(self) -> FinishedVideo:
        if not self._frames:
            raise UsageError("the video has no frames")
        frames = np.frombuffer(self._frames, _ADDED)
        frames = frames[np.argsort(frames["time"], kind="stable")]
        times, count = frames["time"] - frames["time"][0], len(frames)
        duration = self.duration
        if duration is None or not duration > times[-1]:
            duration = times[-1] * count / (count - 1) if times[-1] else count / DEFAULT_RATE
        is_regular = np.abs(times * count / duration - np.arange(count)).max() <= 0.25
        # The seed ties the rows to this video's content, so that those of another fail their checksums.
        seed, rows_offset = zlib.crc32(self._headers) >> 1, len(self._spool)
        self._spool.write(self._rows(frames, times, seed))
        codecs = int(frames["codec"].min()), int(frames["codec"].max())
        members = rows_offset, duration, count, *self._size, seed, *codecs, is_regular
        return FinishedVideo(self._spool.finish(), members)

    def _rows(self, frames: Array, times: Array, seed: int) -> bytearray:
        row_bytes = bytearray(len(frames) * FRAME_ROW.itemsize)
        rows, offsets = np.frombuffer(row_bytes, FRAME_ROW), np.array(self._offsets)
        rows["offset"] = offsets[frames["first"]]
        rows["size"] = offsets[frames["last"] + 1] - offsets[frames["first"]]
        image = rows[IMAGE]
        image["data_ptr"], image["channels"], image["bit_depth"] = POINTER_TAG << POINTER_OFFSET_BITS, 3, 8
        image["height"], image["width"] = self._size
        image["codec"], image["orientation"] = frames["codec"], frames["orientation"]
        rows[TIMING]["time"], rows[TIMING]["stamp"] = times, frames["stamp"]
        headers, view, width = memoryview(self._headers), memoryview(row_bytes), FRAME_ROW.itemsize
        starts, stops = frames["first"] * VALUE_HEADER_SIZE, (frames["last"] + 1) * VALUE_HEADER_SIZE
        rows["headers_checksum"] = [zlib.crc32(headers[start:stop]) for start, stop in zip(starts, stops, strict=True)]
        rows["checksum"] = [row_checksum(view[n * width : (n + 1) * width], seed + n) for n in range(len(rows))]
        return row_bytes
