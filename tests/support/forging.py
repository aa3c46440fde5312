"""Files with any content and sound checksums, laid out as docs/format.md says and without Stoker's code."""

import json
import struct
import zlib

TAG = 0x53544B << 40


def sealed(data):
    return data + struct.pack("<I", zlib.crc32(data))


def header(version=1, features=0):
    return sealed(b"\x89STOKER\n" + struct.pack("<II44x", version, features))


def value(data, field=0, size=None):
    start = struct.pack("<QI", len(data) if size is None else size, field)
    return start + struct.pack("<I", zlib.crc32(start + data)) + data + bytes(-len(data) % 16)


def row(values, records, position=0, offset=64, size=None):
    headers = zlib.crc32(b"".join(value[:16] for value in values))
    rest = struct.pack("<IQQ", headers, offset, sum(map(len, values)) if size is None else size) + records
    return struct.pack("<I", zlib.crc32(rest, position)) + rest


def ending(text, index_offset, description_offset):
    return sealed(struct.pack("<QQI", index_offset, description_offset, zlib.crc32(text))) + b"\nREKOTS\x89"


def assemble(samples, rows, description, start=None):
    text = description if isinstance(description, bytes) else json.dumps(description, separators=(",", ":")).encode()
    front = (start or header()) + samples
    return front + rows + text + ending(text, len(front), len(front) + len(rows))


def take_apart(data):
    """The arguments of `assemble`."""
    index_offset, description_offset = struct.unpack_from("<QQ", data, len(data) - 32)
    return data[64:index_offset], data[index_offset:description_offset], json.loads(data[description_offset:-32])
