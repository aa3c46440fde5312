"""Drawing a part of an image of any dtype and layout onto another, and where a mosaic puts its four images."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..jit.draws import Key, integer, uniform
from ..jit.kernels import inline, routine
from ..simd.span import Span, cast, copy, stack_span
from .arena import open_arena
from .canvas import Canvas
from .filters import NEAREST
from .formats import UINT8
from .frames import Stretch, frame_of, placed_axis, visible, zoomed
from .moving import Raster, is_taken, within
from .resize import Geometry, resize, rows_layer
from .warp import Matrix, applied

#: The number of images in a mosaic, and what `mosaic_source` gives for a tile that a sample does not have.
TILES, NO_SOURCE = 4, -1


@routine
def place(source: Raster, target: Raster, down: Stretch, across: Stretch, interpolation: int, scratch: Span) -> None:
    """Resize a box of `source` onto its place in `target`, and leave the rest of that as it is.

    Any interpolation but NEAREST takes a pixel's bytes for its channels. `scratch` is sized by `resize.scratch_size`.
    """
    (top, rows), (left, columns), size = visible(down, target.height), visible(across, target.width), source.pixel_size
    if rows <= 0 or columns <= 0:
        return
    if interpolation != NEAREST:
        axes = placed_axis(down, target.height, False)[0], placed_axis(across, target.width, False)[0]
        geometry = Geometry(source.height, source.width, axes[0], axes[1], interpolation, top, left)
        levels = cast(stack_span(32), np.float32)
        levels[0] = levels[1] = levels[2] = levels[3] = 1
        canvas = Canvas(target.pixels, target.height, target.width, size, False, UINT8, False, levels[:4], levels[4:])
        layer = rows_layer(source.pixels, source.width, size)
        resize(layer, layer, False, geometry, canvas, open_arena(scratch))
        return
    picks = cast(scratch, np.int32)[:columns]
    for x in range(columns):
        picks[x] = _nearest(across, left + x)
    for y in range(top, top + rows):
        row, out = (
            source.pixels[_nearest(down, y) * source.width * size :],
            target.pixels[(y * target.width + left) * size :],
        )
        if across.size == across.extent:
            copy(row[picks[0] * size : (picks[0] + columns) * size], out)
        elif size == 1:
            _pick(row, picks, 1, out)
        elif size % 4:
            _pick(row, picks, size, out)
        else:
            _pick(cast(row, np.uint32), picks, size // 4, cast(out, np.uint32))


@inline
def _nearest(stretch: Stretch, output: int) -> int:
    """The source pixel under the centre of an output pixel."""
    return stretch.low + (2 * (output - stretch.offset) + 1) * stretch.extent // (2 * stretch.size)


@inline
def _pick(row: Span, picks: Span, count: int, out: Span) -> None:
    for x in range(len(picks)):
        for n in range(count):
            out[x * count + n] = row[picks[x] * count + n]


@routine
def place_warped(source: Raster, target: Raster, matrix: Matrix) -> None:
    """Give each pixel of `target` the source pixel that the matrix takes its centre to, if there is one."""
    size = source.pixel_size
    for y in range(target.height):
        for x in range(target.width):
            across, down = applied(matrix, x + 0.5, y + 0.5)
            if 0 <= across < source.width and 0 <= down < source.height:
                start = (math.floor(down) * source.width + math.floor(across)) * size
                for n in range(size):
                    target.pixels[(y * target.width + x) * size + n] = source.pixels[start + n]


@inline
def mosaic_source(move: Any, key: Key, tile: int, sample: int, count: int) -> int:
    """The position, in a batch of `count`, of the image in one tile of a sample's mosaic. Tile 0 is its own."""
    if tile and not is_taken(move, key):
        return NO_SOURCE
    if not tile or count == 1:
        return sample
    return (sample + 1 + (integer(key, 1, 0, count - 1) + tile) % (count - 1)) % count


@routine
def mosaic_tile(first: Any, move: Any, key: Key, tile: int, height: int, width: int) -> tuple[Stretch, Stretch]:
    """The vertical and the horizontal `Stretch` of one tile, which has a corner at the mosaic's centre.

    If the move `trims`, the images are letterboxed by their `first` move, and the tile's stored `height` and `width`
    say where its borders are.
    """
    rows, columns = move.height // move.zoom, move.width // move.zoom
    down, across = Stretch(0, rows, rows, 0), Stretch(0, columns, columns, 0)
    if is_taken(move, key):
        if move.trims:
            down, across = frame_of(first, height, width, key)
        corner, scale = (integer(key, 2, 0, TILES) + tile) % TILES, within(move.scale, key, 3)
        y = rows * (0.5 + scale * (uniform(key, 4) - 0.5)) + within(move.shift_y, key, 5)
        x = columns * (0.5 + scale * (uniform(key, 6) - 0.5)) + within(move.shift_x, key, 7)
        down, across = _beside(down, scale, round(y), corner < 2), _beside(across, scale, round(x), corner % 2 == 0)
    return zoomed(down, move.zoom), zoomed(across, move.zoom)


@inline
def _beside(content: Stretch, scale: float, centre: int, is_before: bool) -> Stretch:
    """Scale the pixels that `content` covers, so that they end or start at `centre`."""
    size = max(round(content.size * scale), 1)
    return Stretch(content.offset, content.size, size, centre - size if is_before else centre)
