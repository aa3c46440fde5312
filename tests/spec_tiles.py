"""A reader of coefficient tiles, written from docs/tiles.md in plain Python. It shares no code with Stoker."""

import math
import re
import struct
from pathlib import Path

_PAGE = (Path(__file__).parents[1] / "docs" / "tiles.md").read_text(encoding="utf-8")
#: The number of the frequency at [8 * vertical + horizontal], from the page's own table.
ORDER = [int(number) for number in re.search(r"```\n([\d\s]+)```", _PAGE)[1].split()]
WIDTHS = (*range(11), 12)


def read_group(data):
    width, bits = len(data), int.from_bytes(data, "little")
    numbers = [bits >> k * width & (1 << width) - 1 for k in range(8)]
    return [number - (1 << width) if width and number >> width - 1 else number for number in numbers]


def smallest_width(numbers):
    return next(w for w in WIDTHS if all(-(2 ** (w - 1)) <= number < 2 ** (w - 1) for number in numbers))


def read_tile(tile):
    """For each half and each of its eight blocks, 64 coefficients in the page's order."""
    count, halves = tile[0], [[[0] * 64 for _ in range(8)] for _ in range(2)]
    at = 1 + count
    assert count <= 64 and (count == 0 or tile[count] != 0)
    for frequency, widths in enumerate(tile[1:at]):
        for half, width in zip(halves, (widths & 15, widths >> 4), strict=True):
            numbers, at = read_group(tile[at : at + width]), at + width
            assert width == smallest_width(numbers)
            for block, number in zip(half, numbers, strict=True):
                block[frequency] = number
    assert at == len(tile)
    return halves


def read_coefficients(value):
    """Check every rule of the page, and return the size, the subsampling, the quantisers and the blocks.

    Each component's blocks are a dict by row and column. Blocks and quantisers are lists, row by row of frequencies.
    """
    height, width, components, sx, sy, zeros = struct.unpack_from("<IIBBB5s", value)
    assert height and width and zeros == bytes(5)
    assert (components, sx, sy) == (1, 1, 1) or (components == 3 and 1 <= sx <= 4 and 1 <= sy <= 4)
    quantisers = [struct.unpack_from("<64H", value, 16 + 128 * component) for component in range(components)]
    # For each tile, the component, row and column of the first block of each half.
    tiles = [
        ((0, 4 * r, 4 * c), (0, 4 * r + 2, 4 * c))
        for r in range(math.ceil(height / 32))
        for c in range(math.ceil(width / 32))
    ]
    if components == 3:
        rows, columns = math.ceil(height / (16 * sy)), math.ceil(width / (32 * sx))
        tiles += [((1, 2 * r, 4 * c), (2, 2 * r, 4 * c)) for r in range(rows) for c in range(columns)]
    start = 16 + 128 * components
    offsets = struct.unpack_from(f"<{len(tiles) + 1}I", value, start)
    assert offsets[0] == start + 4 * len(offsets) and offsets[-1] == len(value)
    blocks = [{} for _ in range(components)]
    for number, places in enumerate(tiles):
        halves = read_tile(value[offsets[number] : offsets[number + 1]])
        for (component, top, left), half in zip(places, halves, strict=True):
            across, down = (sx, sy) if component else (1, 1)
            for k, block in enumerate(half):
                row, column = top + k % 2, left + k // 2
                assert sum((c * max(q, 1)) ** 2 for c, q in zip(block, quantisers[component], strict=True)) <= 1904**2
                if 8 * row * down < height and 8 * column * across < width:
                    blocks[component][row, column] = [block[n] for n in ORDER]
                else:
                    assert not any(block)
    return (height, width), (sx, sy), [[table[n] for n in ORDER] for table in quantisers], blocks


def read_pixels(value, orientation):
    """The upright image as rows of pixels, each a list of one or three levels."""
    (height, width), (sx, sy), quantisers, blocks = read_coefficients(value)
    planes = [_samples(*component) for component in zip(blocks, quantisers, strict=True)]
    smooth, rows = max(sx, sy) <= 2, []
    for y in range(height):
        rows.append([])
        for x in range(width):
            luma = planes[0][y, x]
            if len(planes) == 1:
                rows[-1].append([luma])
                continue
            downs, acrosses = _neighbours(y, sy, height, smooth), _neighbours(x, sx, width, smooth)
            blue, red = (sum(a * b * p[v, u] for v, a in downs for u, b in acrosses) - 128 for p in planes[1:])
            colours = luma + 1.402 * red, luma - 0.344136 * blue - 0.714136 * red, luma + 1.772 * blue
            rows[-1].append([_level(colour) for colour in colours])
    if orientation in (2, 3, 6, 7):
        rows = [row[::-1] for row in rows]
    return rows[::-1] if orientation in (3, 4, 7, 8) else rows


def _level(value):
    return min(max(math.floor(value + 0.5), 0), 255)


def _samples(blocks, quantisers):
    """JPEG's inverse DCT, by its definition."""
    basis = [
        [math.cos((2 * n + 1) * k * math.pi / 16) / (2 if k else math.sqrt(8)) for n in range(8)] for k in range(8)
    ]
    samples = {}
    for (row, column), block in blocks.items():
        terms = [(basis[n // 8], basis[n % 8], c * quantisers[n]) for n, c in enumerate(block) if c]
        for y in range(8):
            for x in range(8):
                samples[8 * row + y, 8 * column + x] = _level(128 + sum(v[y] * u[x] * c for v, u, c in terms))
    return samples


def _neighbours(pixel, subsampling, extent, smooth):
    """The chroma samples that make a pixel along one axis, with their weights."""
    own = pixel // subsampling
    if not (smooth and subsampling == 2):
        return [(own, 1)]
    return [(own, 0.75), (min(max(own + (1 if pixel % 2 else -1), 0), (extent - 1) // 2), 0.25)]
