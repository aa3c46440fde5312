"""A reader of sample tiles that is written from docs/sample-tiles.md alone, and imports nothing from Stoker."""

import struct


def read_sample_tiles(value):
    """Returns (height, width, channels, item_size), and the pixels' bytes row by row."""
    value = bytes(value)
    header = height, width, channels, item_size = struct.unpack_from("<4I", value)
    assert min(header) >= 1
    planes = channels * item_size
    corners = [(top, left) for top in range(0, height, 16) for left in range(0, width, 32)]
    offsets = struct.unpack_from(f"<{len(corners) + 1}Q", value, 16)
    pixels = bytearray(height * width * planes)
    for (top, left), start, stop in zip(corners, offsets, offsets[1:], strict=False):
        assert 16 <= start <= stop <= len(value) - 32
        for p, plane in enumerate(read_tile(value[start:stop], planes, item_size)):
            for y in range(min(16, height - top)):
                for x in range(min(32, width - left)):
                    pixels[((top + y) * width + left + x) * planes + p] = plane[x][y]
    return header, bytes(pixels)


def read_tile(tile, planes, item_size):
    """A list of planes, each a list of 32 columns of 16 bytes."""
    decoded, at = [], 0
    for p in range(planes):
        assert at + 2 <= len(tile)
        count, relative, base = tile[at] & 127, tile[at] >> 7, tile[at + 1]
        assert count <= 32
        assert p >= item_size or not relative
        widths = tile[at + 2 : at + 2 + count].ljust(32, b"\0")
        at += 2 + count
        sums, plane = [base] * 16, []
        for x in range(32):
            differences = []
            for width in (widths[x] & 15, widths[x] >> 4):
                differences += read_group(tile[at : at + width], width)
                at += width
            sums = [a + b for a, b in zip(sums, differences, strict=True)]
            reference = decoded[p - item_size][x] if relative else [0] * 16
            plane.append([(a + b) % 256 for a, b in zip(sums, reference, strict=True)])
        decoded.append(plane)
    assert at == len(tile)
    return decoded


def read_group(data, width):
    assert width <= 8
    bits = int.from_bytes(data, "little")
    unsigned = [bits >> k * width & 2**width - 1 for k in range(8)]
    return [number - 2**width if 2 * number >= 2**width else number for number in unsigned]
