"""The stored layout of sample tiles, which hold an image's pixels without loss. docs/sample-tiles.md specifies it.

A value is a header, a table of offsets, the tiles and some padding. Each byte of a pixel is a *plane*: an RGB image
has three, and an image with 13 bands of uint16 has 26. The same code therefore packs samples of every type.
"""

from __future__ import annotations

import numpy as np

#: A tile is as tall as one of the resize's bands. Wider tiles would pack slightly better, but a crop has to decode
#: every tile that it touches from that tile's left edge.
TILE_ROWS, TILE_COLUMNS = 16, 32

#: `item_size` is the number of bytes in one sample.
HEADER = np.dtype([("height", "<u4"), ("width", "<u4"), ("channels", "<u4"), ("item_size", "<u4")])
HEADER_SIZE = HEADER.itemsize
OFFSET_SIZE = 8

#: Zeros after the last tile, so that a vector load that starts within a tile ends within the value.
PADDING = 32

#: Within a tile, each plane starts with a control byte and a base value.
PLANE_HEADER_SIZE = 2
#: The control byte holds the number of stored columns, plus this bit if the previous channel was subtracted.
RELATIVE = 0x80

#: The most bits that a difference takes.
WIDEST = 8
#: The most bytes that one plane of one tile takes.
LARGEST_PLANE = PLANE_HEADER_SIZE + TILE_COLUMNS * (1 + TILE_ROWS)


def count_tiles(height: int, width: int) -> int:
    return -(-height // TILE_ROWS) * -(-width // TILE_COLUMNS)


def tiles_start(height: int, width: int) -> int:
    """The offset of the first tile. The table before it has an entry for each tile, and one for their end."""
    return HEADER_SIZE + OFFSET_SIZE * (count_tiles(height, width) + 1)
