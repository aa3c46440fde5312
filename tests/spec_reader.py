"""A reader written from docs/format.md and its pages on tiles. It uses none of Stoker's code or a file's `record`s."""

import base64
import contextlib
import hashlib
import io
import json
import struct
from zlib import crc32

import numpy as np
from PIL import Image
from spec_sample_tiles import read_sample_tiles
from spec_tiles import read_pixels

P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
KEY, PARTS = 0xFFFFFFFF, 0xFFFFFFFE
TILES = 0x1
DEEP_IMAGES = 0x2
OBJECTS = 0x8
VIDEOS = 0x10
KNOWN = TILES | DEEP_IMAGES | OBJECTS | VIDEOS


def read_file(data):
    """The description, and each sample as a dict with its key under None."""
    magic, version, features, header_crc = struct.unpack_from("<8sII44xI", data)
    assert (magic, version, features & ~KNOWN, header_crc) == (
        b"\x89STOKER\n",
        1,
        0,
        crc32(data[:60]),
    )
    index, start, text_crc, own_crc, magic = struct.unpack("<QQII8s", data[-32:])
    assert (text_crc, own_crc, magic) == (crc32(data[start:-32]), crc32(data[-32:-12]), b"\nREKOTS\x89")
    description = json.loads(data[start:-32].decode())
    fields = description["fields"]
    if any(field["type"] in ("keypoints", "instances") or "attributes" in field["parameters"] for field in fields):
        assert features & OBJECTS
    if any(field["type"] == "image" and "dtype" in field["parameters"] for field in fields):
        assert features & DEEP_IMAGES
    if any(field["type"] == "video" for field in fields):
        assert features & VIDEOS
    row_size = 24 + sum(padded(size_of(field["record"]), 8) for field in fields)
    rows = [data[at : at + row_size] for at in range(index, start, row_size)]
    assert start - index == description["num_samples"] * row_size
    schema = json.dumps([[[f["name"], f["type"]] for f in fields], description["classes"]], separators=(",", ":"))
    identity = hashlib.sha256(schema.encode()).digest() + b"".join(bytes(4) + r[4:8] + bytes(8) + r[16:] for r in rows)
    assert int(description["digest"], 16) == int.from_bytes(identity, "big") % P256_ORDER
    return description, [read_sample(data, row, number, fields) for number, row in enumerate(rows)]


def padded(size, to):
    return size + -size % to


def size_of(record):
    if isinstance(record, str):
        return np.dtype(record).itemsize
    return record["size"] if "size" in record else size_of(record["element"]) * int(np.prod(record["shape"]))


def read_sample(data, row, number, fields):
    checksum, headers_crc, offset, size = struct.unpack_from("<IIQQ", row)
    assert checksum == crc32(row[4:], number)
    sample, values, headers, at = {None: None}, {}, b"", 0
    previous = None
    while at < size:
        header = data[offset + at :][:16]
        length, field_number, checksum = struct.unpack("<QII", header)
        values[(0x53544B << 40) + at] = value = data[offset + at + 16 :][:length]
        assert checksum == crc32(header[:12] + value)
        if field_number == KEY:
            sample[None] = value.decode()
        if field_number == PARTS:
            assert value == part_checksums(*previous)
        previous = value, checksum
        headers, at = headers + header, at + 16 + padded(length, 16)
    assert headers_crc == crc32(headers)
    at = 24
    for field in fields:
        sample[field["name"]] = read_value(field["type"], field["parameters"], row[at:], values)
        at += padded(size_of(field["record"]), 8)
    return sample


def part_checksums(value, checksum):
    parts = [value[at : at + 4096] for at in range(0, len(value), 4096)]
    return b"".join(struct.pack("<I", crc32(part, (checksum + n) % 2**32)) for n, part in enumerate(parts))


def read_video(record, value):
    """Each frame's time and pixels."""
    start, duration, count, height, width, seed, least, greatest, is_regular = struct.unpack_from("<8xQd4I3B", record)
    assert len(value) == start + 72 * count
    times, frames = [], []
    for number in range(count):
        row = value[start + 72 * number :][:72]
        checksum, headers_crc, at, size = struct.unpack_from("<IIQQ", row)
        assert checksum == crc32(row[4:], seed + number) and at + size <= start
        values, headers, end = [], b"", at + size
        while at < end:
            length, kind, checksum = struct.unpack_from("<QII", value, at)
            values.append((kind, value[at + 16 :][:length]))
            assert checksum == crc32(value[at : at + 12] + values[-1][1])
            headers, at = headers + value[at : at + 16], at + 16 + padded(length, 16)
        *size, codec, orientation, time, stamp = struct.unpack_from("<40xIIB2xB4xdq", row)
        assert (headers_crc, size) == (crc32(headers), [height, width]) and least <= codec <= greatest
        times.append(time)
        if codec == 2:
            frames.append(upright(decoded_frame(values, stamp), orientation))
        else:
            frames.append(read_value("image", {"mode": "RGB"}, row[24:], {0x53544B << 40: values[0][1]}))
    assert is_regular == all(abs(time * count / duration - number) <= 0.25 for number, time in enumerate(times))
    return {"times": times, "duration": duration, "frames": frames}


def decoded_frame(values, stamp):
    import av

    (kind, setup), frames = values[0], []
    assert kind == 1
    codec, pixel_format, tag, *numbers = struct.unpack_from("<24s24s4s3I3Bx", setup)
    decoder = av.CodecContext.create(codec.rstrip(b"\0").decode(), "r")
    decoder.pix_fmt, decoder.codec_tag, decoder.extradata = (
        pixel_format.rstrip(b"\0").decode(),
        tag.decode(),
        setup[68:],
    )
    names = "width", "height", "bits_per_coded_sample", "reorder_depth", "colorspace", "color_range"
    for name, number in zip(names, numbers, strict=True):
        setattr(decoder, name, number)
    for number, (kind, data) in enumerate(values):
        if kind == 0:
            packet = av.Packet(data)
            packet.pts = number
            with contextlib.suppress(av.InvalidDataError):
                frames += decoder.decode(packet)
    (frame,) = (frame for frame in frames + decoder.decode(None) if frame.pts == stamp)
    return frame.to_ndarray(format="rgb24")


def read_value(kind, parameters, record, values):
    if kind in ("int", "float"):
        return struct.unpack_from("<q" if kind == "int" else "<d", record)[0]
    if kind == "custom":
        return base64.b64decode(parameters["binary"]), record
    value = values[struct.unpack_from("<Q", record)[0]]
    if kind in ("bytes", "text", "json"):
        assert len(value) == struct.unpack_from("<8xQ", record)[0]
        return {"bytes": bytes, "text": bytes.decode, "json": json.loads}[kind](value)
    if kind in ("array", "tensor"):
        shape = [struct.unpack_from("<8xQ", record)[0] if axis is None else axis for axis in parameters["shape"]]
        if parameters["dtype"] == "bfloat16":
            return (np.frombuffer(value, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)
        return np.frombuffer(value, parameters["dtype"]).reshape(shape)
    if kind == "video":
        return read_video(record, value)
    if kind == "boxes":
        count, *canvas = struct.unpack_from("<8x3I", record)
        boxes = np.frombuffer(value, [("corners", "<f4", 4), ("label", "<i4")], count)
        found = {"boxes": boxes["corners"], "labels": boxes["label"], "canvas_size": canvas if any(canvas) else None}
        at = boxes.nbytes
        for name, dtype in parameters.get("attributes", []):
            found[name] = np.frombuffer(value, dtype, count, at)
            at += found[name].nbytes
        assert at == len(value)
        return found
    if kind == "keypoints":
        count, *canvas = struct.unpack_from("<8x3I", record)
        points = np.frombuffer(value, "<f4").reshape(count, len(parameters["names"]), 3)
        return {"keypoints": points, "canvas_size": canvas if any(canvas) else None}
    if kind == "instances":
        count, height, width = struct.unpack_from("<8x3I", record)
        firsts, runs = np.frombuffer(value, "<u4", count + 1), np.frombuffer(value[4 * count + 4 :], "<2u4")
        masks = np.zeros((count, height * width), bool)
        for number, mask in enumerate(masks):
            for start, end in runs[firsts[number] : firsts[number + 1]]:
                mask[start:end] = True
        return masks.reshape(count, height, width)
    if kind == "mask":
        height, width, codec = struct.unpack_from("<8xIIB", record)
        if codec == 0:
            return np.frombuffer(value, parameters["dtype"]).reshape(height, width)
        firsts, runs = np.frombuffer(value, "<u4", height + 1), np.frombuffer(value[4 * height + 4 :], "<2u2")
        return np.array([np.repeat(row[:, 1], row[:, 0]) for row in np.split(runs, firsts[1:-1])])
    index_pointer, height, width, codec, channels, depth, orientation = struct.unpack_from("<8xQII4B", record)
    dtype = np.dtype(parameters.get("dtype", "uint8")).newbyteorder("<")
    assert (kind, depth, bool(index_pointer)) == ("image", 8 * dtype.itemsize, codec == 1)
    if "dtype" in parameters:
        assert (codec, channels, orientation) == (4, min(parameters["channels"], 255), 1)
        channels = parameters["channels"]
    if codec == 0:
        return np.frombuffer(value, np.uint8).reshape(height, width, channels)
    if codec == 3:
        pixels = np.array(read_pixels(value, orientation), np.uint8)
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        return np.atleast_3d(image.convert(parameters["mode"]))
    if codec == 4:
        shape, data = read_sample_tiles(value)
        assert shape == (height, width, channels, dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(height, width, channels)
    if codec == 1:
        check_jpeg_index(value, values[index_pointer])
    return upright(np.atleast_3d(np.asarray(Image.open(io.BytesIO(value)).convert(parameters["mode"]))), orientation)


def upright(pixels, orientation):
    pixels = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def check_jpeg_index(jpeg, index):
    """Decode the whole scan bit by bit, and compare each entry with the state that this reaches."""
    height, width, components, across, down, step, interval, scan_end, *offsets = struct.unpack_from("<HH4B9I", index)
    image = Image.open(io.BytesIO(jpeg))
    assert (image.size, image.layers) == ((width, height), components)
    assert [jpeg[at] & 15 for at in offsets[:components]] == [layer[3] for layer in image.layer]
    tables, entries = [huffman_codes(jpeg, at) for at in offsets[3:]], list(struct.iter_unpack("<I3h", index[44:]))
    bits, predictors, reached = Bits(jpeg, entries[0][0]), [0, 0, 0], []
    columns = -(-width // (8 * across))
    for mcu in range(-(-height // (8 * down)) * columns):
        if interval and mcu and mcu % interval == 0:
            bits.align()
            bits.position, predictors = bits.position + 16, [0, 0, 0]
        if mcu % columns % step == 0:
            reached.append((bits.position, *predictors))
        for component in [0] * across * down + [1, 2][: components - 1]:
            dc_table, ac_table = tables[2:] if component else tables[:2]
            predictors[component] += bits.number(bits.symbol(dc_table))
            coefficient = 1
            while coefficient < 64 and (symbol := bits.symbol(ac_table)):
                bits.number(symbol & 15)
                coefficient += 1 + (symbol >> 4)
    bits.align()
    assert (reached, bits.position) == (entries, 8 * scan_end)


def huffman_codes(jpeg, at):
    codes, code = {}, 0
    for length, count in enumerate(jpeg[at : at + 16], 1):
        codes |= {(length, code + number): jpeg[at + 16 + len(codes) + number] for number in range(count)}
        code = (code + count) * 2
    return codes


class Bits:
    def __init__(self, jpeg, position):
        self.jpeg, self.position = jpeg, position

    def bit(self):
        byte, shift = self.jpeg[self.position // 8], 7 - self.position % 8
        self.position += 9 if byte == 0xFF and shift == 0 else 1
        return byte >> shift & 1

    def align(self):
        while self.position % 8:
            self.bit()

    def symbol(self, codes):
        code = 0
        for length in range(1, 17):
            code = 2 * code + self.bit()
            if (length, code) in codes:
                return codes[length, code]
        raise AssertionError("no such code")

    def number(self, size):
        value = sum(self.bit() << shift for shift in reversed(range(size)))
        return value if 2 * value >= 1 << size else value - (1 << size) + 1 if size else 0
