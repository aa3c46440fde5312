"""The affine warps that only move rows, by whole pixels. Copies are many times faster than gathers."""

from __future__ import annotations

import math

from ..kernels import routine
from ..simd.span import Span, copy
from .affine import Matrix


def moves_rows(matrix: Matrix) -> bool:
    """Whether `shift_rows` gives what a warp to the nearest pixels would."""
    return (matrix.a, matrix.d, matrix.e) == (1, 0, 1)


@routine
def shift_rows(source: Span, target: Span, channels: int, matrix: Matrix, background: Span) -> None:
    """`background` is one row in the colour of what is uncovered."""
    size = len(background)
    height = len(source) // size
    for y in range(height):
        row, source_y = target[y * size : (y + 1) * size], math.floor(y + 0.5 + matrix.f)
        shift = math.floor(0.5 + matrix.b * (y + 0.5) + matrix.c) * channels
        if not 0 <= source_y < height or abs(shift) >= size:
            copy(background, row)
            continue
        start, stop = max(-shift, 0), min(size - shift, size)
        copy(source[source_y * size + start + shift : source_y * size + stop + shift], row[start:])
        copy(background[: abs(shift)], row[stop if shift > 0 else 0 :])
