"""Bands: the form in which the resize takes its source.

A band is `BAND_ROWS` rows of an image, stored column by column: the level at row `y` of column `x` and channel `c` is
byte `(x * channels + c) * BAND_ROWS + y`. One vector then holds one column of one channel, so resizing horizontally
is a weighted sum of whole vectors. Decoders write bands directly, and an ordinary image is transposed band by band.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..jit.kernels import routine
from ..simd.loops import keep_rolled
from ..simd.pixels import TILE, transpose_bytes
from ..simd.span import Span, cast, stack_span

#: The height of a band, on every CPU.
BAND_ROWS = TILE

#: The bits of a layer's `repeats`.
ACROSS, DOWN = 1, 2

_STARTS_SIZE = 8 * BAND_ROWS


class Layer(NamedTuple):
    """One or more interleaved 8-bit channels of the same resolution, such as RGB, luma alone, or Cb and Cr."""

    data: Span
    in_bands: bool  # Whether `data` holds bands. Otherwise it holds ordinary rows.
    stride: int  # Bytes from one band or row to the next.
    channels: int
    left: int  # The coordinates of the first sample in `data`.
    top: int
    subsampling_x: int  # Pixels for each sample, from 1 to 4.
    subsampling_y: int
    kept: int  # Samples on each side of an 8×8 block: `ALL`, or 4 or 2 in a reduced layer (see filters.py).
    repeats: int  # The axes, of `ACROSS` and `DOWN`, along which samples are repeated where libjpeg would interpolate.


@routine
def rows_to_band(rows: Span, stride: int, count: int, band: Span) -> None:
    """Transpose the first `count` bytes of each row into a band. If `rows` ends early, its last row is repeated."""
    starts = cast(stack_span(_STARTS_SIZE), np.int64)
    for y in range(1, BAND_ROWS):
        starts[y] = y * stride if y * stride < len(rows) else starts[y - 1]
    if count < TILE:
        for at in range(count * BAND_ROWS):
            keep_rolled()
            band[at] = rows[starts[at % BAND_ROWS] + at // BAND_ROWS]
        return
    for tile in range(0, count, TILE):
        x = min(tile, count - TILE)  # The last tile overlaps the one before, so that it stays within the rows.
        transpose_bytes(rows[x:], starts, band[x * BAND_ROWS :], BAND_ROWS)
