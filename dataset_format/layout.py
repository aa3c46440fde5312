"""The fixed structures of format version 1: header, samples, index, description, trailer."""

from __future__ import annotations

import functools
import os
import shlex
import struct
import zlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .common.downloads import failed_download
from .common.errors import CorruptDatasetError, newer_file_error
from .common.memory import Array

Buffer: TypeAlias = bytes | bytearray | memoryview

MAGIC = b"\x89STOKER\n"
END_MAGIC = b"\nREKOTS\x89"
VERSION = 1

HEADER = struct.Struct("<8sII44xI")  # magic, version, required features, checksum
TRAILER = struct.Struct("<QQII8s")  # index offset, description offset, its checksum, own checksum, magic
VALUE_HEADER = struct.Struct("<QII")  # size, field number, checksum
VALUE_HEADER_SIZE = VALUE_HEADER.size
VALUE_CHECKED_BYTES = 12  # The part of a value's header that its checksum covers.

ALIGNMENT = 16
KEY_FIELD = 0xFFFFFFFF
#: A value with this field number holds a checksum for each `PART_SIZE` bytes of the value before it.
PARTS_FIELD = 0xFFFFFFFE
PART_SIZE = 4096

# The header's required features. A reader refuses a file with a bit that it does not know. 0x4 is never assigned.
TILES = 0x1
DEEP_IMAGES = 0x2  # An image field that is not 8-bit gray, RGB or RGBA.
OBJECTS = 0x8  # Keypoints, instance masks, or boxes with attributes.
VIDEOS = 0x10
KNOWN_FEATURES = TILES | DEEP_IMAGES | OBJECTS | VIDEOS

# A pointer's low bits are the offset of a value's header within its own sample, so a sample can be copied to another
# file unchanged. Its high bits are a tag, by which a loader recognises the pointers in a custom field's record.
POINTER_OFFSET_BITS = 40
POINTER_OFFSET_MASK = (1 << POINTER_OFFSET_BITS) - 1
POINTER_TAG = 0x53544B

ROW_PREFIX = np.dtype([("checksum", "<u4"), ("headers_checksum", "<u4"), ("offset", "<u8"), ("size", "<u8")])
RECORD_ALIGNMENT = 8


def align(size: int, to: int = ALIGNMENT) -> int:
    return -(-size // to) * to


@functools.lru_cache(64)  # Thousands of shards share one.
def row_type(record_types: tuple[np.dtype[Any], ...]) -> np.dtype[Any]:
    """The type of one index row. Field number `n` has its record under the name `record_name(n)`."""
    names = list(ROW_PREFIX.names or ())
    formats = [ROW_PREFIX[name] for name in names]
    offsets = [member_offset(ROW_PREFIX, name) for name in names]
    size = ROW_PREFIX.itemsize
    for number, record_type in enumerate(record_types):
        names.append(record_name(number))
        formats.append(record_type)
        offsets.append(size)
        size += align(record_type.itemsize, RECORD_ALIGNMENT)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def record_name(field_number: int) -> str:
    return f"record{field_number}"


def member_offset(record_type: np.dtype[Any], name: str) -> int:
    members: Any = record_type.fields
    return int(members[name][1])


def row_checksum(row: Buffer, position: int) -> int:
    """The checksum starts from the row's position, so that an intact row in the wrong place fails too."""
    return zlib.crc32(row[4:], position & 0xFFFFFFFF)


def part_checksums(data: Buffer, value_checksum: int) -> Array:
    """Each starts from the value's checksum and the part's number, so that an intact part in the wrong place fails."""
    view, starts = memoryview(data), range(0, len(data), PART_SIZE)
    sums = [zlib.crc32(view[at : at + PART_SIZE], (value_checksum + n) & 0xFFFFFFFF) for n, at in enumerate(starts)]
    return np.array(sums, "<u4").view(np.uint8)


def pack_header(features: int = 0) -> bytes:
    checked = HEADER.pack(MAGIC, VERSION, features, 0)[:-4]
    return checked + struct.pack("<I", zlib.crc32(checked))


def is_beton(head: bytes) -> bool:
    """FFCV's files have no magic number: they start with a version, a count of fields and a page size."""
    return head[:2] == b"\2\0" and head[2:4] != b"\0\0" and int.from_bytes(head[4:8], "little").bit_count() == 1


def check_header(header: bytes, path: str) -> tuple[int, int]:
    """The format version and required features of a file that starts with `header`, if Stoker can read it."""
    if not header:
        raise CorruptDatasetError("the file is empty. Write it again with `write_dataset`", path)
    if is_beton(header):
        command = shlex.join(["write_dataset", path, os.path.splitext(path)[0].removesuffix(".stoker") + ".stoker"])
        raise CorruptDatasetError(f"this is an FFCV file. Convert it once, with `{command}`", path)
    if problem := failed_download(bytes(header)):
        raise CorruptDatasetError(f"this is {problem}", path)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise CorruptDatasetError("this is not a Stoker file. Convert your data with `write_dataset` first", path)
    if len(header) < HEADER.size:
        raise CorruptDatasetError("the file is cut short within its header. Copy or write it again", path)
    _, version, features, checksum = HEADER.unpack(header)
    if zlib.crc32(header[:-4]) != checksum:
        raise CorruptDatasetError("the header is damaged. Copy or write the file again", path)
    if version != VERSION:
        raise newer_file_error(path, f"format version {version}")
    if unknown := features & ~KNOWN_FEATURES:
        raise newer_file_error(path, f"the feature flags {unknown:#x}")
    return int(version), int(features)


class Trailer(NamedTuple):
    index_offset: int
    description_offset: int
    description_checksum: int

    def pack(self) -> bytes:
        return TRAILER.pack(*self, zlib.crc32(struct.pack("<QQI", *self)), END_MAGIC)

    @classmethod
    def unpack(cls, data: bytes, file_size: int, path: str) -> Trailer:
        if len(data) != TRAILER.size or not data.endswith(END_MAGIC):
            raise CorruptDatasetError(
                f"the end marker is missing after {file_size:,} bytes, so the file is cut short or was never "
                "finished. Copy or write it again",
                path,
            )
        trailer = cls(*TRAILER.unpack(data)[:3])
        in_order = HEADER.size <= trailer.index_offset <= trailer.description_offset <= file_size - TRAILER.size
        if trailer.pack() != data or not in_order or trailer.index_offset % ALIGNMENT:
            raise CorruptDatasetError("the trailer is damaged. Copy or write the file again", path)
        return trailer
