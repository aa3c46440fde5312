"""A JPEG's quantised DCT coefficients in memory, and the layout of the tiles that store them.

A tile holds 16 blocks as two halves of 2×4 blocks. For each frequency it has a pair of groups (`groups.py`), one group
for each half, so one int16 vector is one frequency of all 16 blocks. In the luma plane the halves lie one above the
other. In the chroma plane they are Cb and Cr of the same place. `docs/tiles.md` specifies the bytes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array


class Coefficients(NamedTuple):
    """All that decides a JPEG's pixels. Coefficients and quantisers are in zigzag order, as in the JPEG."""

    height: int
    width: int
    #: The horizontal and vertical sampling factors of gray, or of Y, Cb and Cr.
    sampling: tuple[tuple[int, int], ...]
    #: uint16 of shape (components, 64).
    quantisers: Array
    #: For each component, int16 of shape (rows, columns, 64). Blocks beyond those that the image needs are ignored.
    blocks: tuple[Array, ...]


#: A stored value is this header, each component's quantisers (uint16), the tiles' offsets (uint32), and the tiles.
HEADER = np.dtype(
    [
        ("height", "<u4"),
        ("width", "<u4"),
        ("components", "u1"),  # 1 or 3.
        ("subsampling_x", "u1"),  # Pixels for each chroma sample, 1 to 4.
        ("subsampling_y", "u1"),
        ("reserved", "u1", 5),
    ]
)
HEADER_SIZE = HEADER.itemsize
QUANTISERS_SIZE = 2 * 64
MOST_SUBSAMPLING = 4

LUMA, CHROMA = range(2)
#: The blocks across a tile, and the blocks down each of its halves.
TILE_COLUMNS, HALF_ROWS = 4, 2
#: The most bytes that reading a tile can pass over, whatever it holds: a count, 64 bytes of widths, and 128 groups.
LONGEST_TILE = 1 + 64 + 128 * 15

#: No block may have a larger sum of squared dequantised coefficients. Within this limit every value in the 16-bit
#: inverse DCT fits. A block of 8-bit pixels has at most 1024**2 before it is quantised.
MOST_ENERGY = 1904**2

#: For each place in zigzag order, its frequency as `8 * vertical + horizontal`.
ZIGZAG = np.array(sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8)))
#: The same for the order in a tile. It is zigzag order, except that the lowest 2×2 frequencies come first and the rest
#: of the lowest 4×4 next, so that a decoder that needs only those reads only the start of each tile.
FREQUENCIES = np.array(sorted(ZIGZAG, key=lambda n: (max(n // 8, n % 8) >= 2, max(n // 8, n % 8) >= 4)), np.uint8)


def tile_grid(height: int, width: int, subsampling_x: int, subsampling_y: int, plane: int) -> tuple[int, int]:
    """The rows and columns of tiles in a plane of an image. The subsampling applies to the chroma plane alone."""
    if plane == LUMA:
        return -(-height // (16 * HALF_ROWS)), -(-width // (8 * TILE_COLUMNS))
    return -(-height // (8 * HALF_ROWS * subsampling_y)), -(-width // (8 * TILE_COLUMNS * subsampling_x))
