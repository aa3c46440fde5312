"""Finding out whether a video file was cut short. Demuxers play what is left of one, and report nothing."""

from __future__ import annotations

import os
import struct
from typing import IO

_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"styp")
_NEEDED_BOXES = (b"moov", b"mdat", b"moof")
# A recorder that cannot seek leaves this in place of a size.
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF
_TS_PACKET_SIZE = 188


def missing_bytes(file: IO[bytes]) -> int:
    """The least that an MP4, QuickTime, Matroska, WebM, AVI, GIF or MPEG-TS file lacks, by its own structure."""
    size, head = file.seek(0, os.SEEK_END), _read(file, 0, 256)
    if head.startswith(_EBML):
        end = _segment_end(head)
    elif head.startswith(b"RIFF"):
        end = _last_chunk_end(file)
    elif head.startswith(b"GIF8"):
        end = _last_block_end(file, size, head[10])
    elif head[: _TS_PACKET_SIZE + 1 : _TS_PACKET_SIZE] == b"GG":
        end = size + -size % _TS_PACKET_SIZE
    else:
        end = _last_box_end(file, size) if head[4:8] in _FIRST_BOXES else 0
    file.seek(0)
    return max(end - size, 0)


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count).ljust(count, b"\0")


def _segment_end(head: bytes) -> int:
    """The size is a number of up to eight bytes, whose first set bit marks its length. All ones mean "unknown"."""
    at = head.find(_SEGMENT, 0, -16) + 4
    if at < 4 or not head[at]:
        return 0
    length = 9 - head[at].bit_length()
    ones = (1 << 7 * length) - 1
    size = int.from_bytes(head[at : at + length]) & ones
    return 0 if size == ones else at + length + size


def _last_chunk_end(file: IO[bytes]) -> int:
    end = 0
    while (header := struct.unpack("<4sI", _read(file, end + end % 2, 8)))[0] == b"RIFF":
        if header[1] == _UNKNOWN_RIFF_SIZE:
            break
        end += end % 2 + 8 + header[1]
    return end


def _last_block_end(file: IO[bytes], size: int, flags: int) -> int:
    """After a GIF's header, each image (",") or extension ("!") is a chain of blocks that ends with an empty one."""

    def palette_size(flags: int) -> int:
        return (6 << (flags & 7)) * (flags >> 7)

    at = 13 + palette_size(flags)
    while at < size and (head := _read(file, at, 10))[0] in b",!":
        at += 2 if head.startswith(b"!") else 11 + palette_size(head[9])
        while length := _read(file, at, 1)[0]:
            at += 1 + length
        at += 1
    return at


def _last_box_end(file: IO[bytes], size: int) -> int:
    """Cameras append data of their own, which may read as a huge box. So only boxes that playing needs are counted."""
    at, kind = 0, b""
    while at + 8 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", _read(file, at, 16))
        if (length := long_length if length == 1 else length) < 8:
            return 0
        at += length
    return at if kind in _NEEDED_BOXES else 0
