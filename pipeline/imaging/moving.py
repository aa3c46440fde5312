"""The moves that do not resize: their random draws, and flipping and shifting images of any pixel type."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..jit.draws import Key, integer, uniform
from ..jit.kernels import inline, routine
from ..jit.user_matrix import call_matrix
from ..moves import CONSTANT, EDGE, MATRIX_NUMBERS, REFLECT
from ..simd.span import Span, cast, copy, stack_span
from .painting import paint
from .warp import Matrix, inverse_affine, inverted

_NUMBERS_SIZE = 8 * MATRIX_NUMBERS


class Raster(NamedTuple):
    """An image as rows of pixels that take `pixel_size` bytes each."""

    pixels: Span  # Bytes.
    height: int
    width: int
    pixel_size: int


@inline
def is_taken(move: Any, key: Key) -> bool:
    """Whether a move that happens with some probability happens for the sample with this key."""
    return bool(move.chance[0] <= uniform(key, 0) < move.chance[1])


@inline
def shift_of(move: Any, key: Key) -> tuple[int, int]:
    """Draw the number of pixels by which a move shifts the image down, and to the right."""
    down = integer(key, 0, int(move.shift_y[0]), int(move.shift_y[1]) + 1)
    return down * move.zoom, integer(key, 1, int(move.shift_x[0]), int(move.shift_x[1]) + 1) * move.zoom


@inline
def matrix_of(move: Any, key: Key) -> Matrix:
    """Draw an affine move's parameters, and return the matrix that maps output coordinates to input coordinates."""
    matrix = _users_matrix(move, key) if move.function else _drawn_matrix(move, key)
    return Matrix(matrix.a, matrix.b, matrix.c * move.zoom, matrix.d, matrix.e, matrix.f * move.zoom)


@inline
def _users_matrix(move: Any, key: Key) -> Matrix:
    numbers = cast(stack_span(_NUMBERS_SIZE), np.float64)
    for n in range(MATRIX_NUMBERS):
        numbers[n] = move.parameters[n]
    call_matrix(move.function, key, numbers)
    return inverted(Matrix(numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]))


@inline
def _drawn_matrix(move: Any, key: Key) -> Matrix:
    return inverse_affine(
        move.centre[0],
        move.centre[1],
        within(move.angle, key, 0),
        round(within(move.shift_x, key, 1)) + move.offset[0],
        round(within(move.shift_y, key, 2)) + move.offset[1],
        within(move.scale, key, 3),
        within(move.shear_x, key, 4),
        within(move.shear_y, key, 5),
    )


@inline
def within(bounds: Any, key: Key, draw: int) -> float:
    return float(bounds[0] + (bounds[1] - bounds[0]) * uniform(key, draw))


@inline
def flip_down(source: Raster, target: Span) -> None:
    """Copy `source` to `target` upside down."""
    row = source.width * source.pixel_size
    for y in range(source.height):
        copy(source.pixels[y * row : (y + 1) * row], target[(source.height - 1 - y) * row :])


@routine
def shift(source: Raster, target: Raster, down: int, right: int, padding_mode: int, fill_row: Span) -> None:
    """Copy `source` to `target` with its top left pixel at (down, right). Pad what it leaves uncovered."""
    size = source.pixel_size
    source_row, row = source.width * size, target.width * size
    top, bottom = min(max(down, 0), target.height), max(min(down + source.height, target.height), 0)
    left, end = min(max(right, 0), target.width), max(min(right + source.width, target.width), 0)
    if padding_mode != CONSTANT:
        for y in range(target.height):
            line, out = (
                source.pixels[_folded(y - down, source.height, padding_mode) * source_row :],
                target.pixels[y * row :],
            )
            if left < end:
                copy(line[(left - right) * size : (end - right) * size], out[left * size :])
            for n in range(left + target.width - end):
                x = n if n < left else n - left + end
                start = _folded(x - right, source.width, padding_mode) * size
                for byte in range(size):
                    out[x * size + byte] = line[start + byte]
        return
    if top < bottom and left < end:
        first, length = (top - down) * source_row + (left - right) * size, (end - left) * size
        rows = bottom - top
        if source_row == row:  # One long copy is much faster for small images. The borders are painted afterwards.
            rows, length = 1, (rows - 1) * row + length
        for y in range(rows):
            start = first + y * source_row
            copy(source.pixels[start : start + length], target.pixels[(top + y) * row + left * size :])
    paint(target.pixels, 0, row, top, row, fill_row)
    paint(target.pixels, bottom * row, row, target.height - bottom, row, fill_row)
    if left:
        paint(target.pixels, top * row, row, bottom - top, left * size, fill_row)
    if end < target.width:
        paint(target.pixels, top * row + end * size, row, bottom - top, row - end * size, fill_row)


@inline
def _folded(position: int, extent: int, padding_mode: int) -> int:
    """The source pixel that edge, reflect or symmetric padding shows at `position`, which may be outside the image."""
    if padding_mode == EDGE or extent == 1:
        return min(max(position, 0), extent - 1)
    skips_edge = int(padding_mode == REFLECT)
    while not 0 <= position < extent:
        position = skips_edge - 1 - position if position < 0 else 2 * extent - 1 - skips_edge - position
    return position
