"""Affine maps of the plane. Pixel (x, y) covers the square from (x, y) to (x + 1, y + 1)."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..kernels import inline, routine


class Matrix(NamedTuple):
    """Takes (x, y) to (a x + b y + c, d x + e y + f)."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float


@routine
def inverse_affine(
    centre_x: float,
    centre_y: float,
    angle: float,
    shift_x: float,
    shift_y: float,
    scale: float,
    shear_x: float,
    shear_y: float,
) -> Matrix:
    """From output to input, for an image that is sheared, turned clockwise and scaled about a centre, then shifted.

    Angles are in degrees, and mean what they do in torchvision's `affine`.
    """
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    slant_x, slant_y = math.tan(math.radians(shear_x)), math.tan(math.radians(shear_y))
    # The images of the two unit vectors.
    a, d = scale * (cos + sin * slant_y), scale * (sin - cos * slant_y)
    b, e = -a * slant_x - scale * sin, -d * slant_x + scale * cos
    c, f = centre_x + shift_x - a * centre_x - b * centre_y, centre_y + shift_y - d * centre_x - e * centre_y
    return inverted(Matrix(a, b, c, d, e, f))


@inline
def inverted(matrix: Matrix) -> Matrix:
    factor = 1 / (matrix.a * matrix.e - matrix.b * matrix.d)
    a, b, d, e = matrix.e * factor, -matrix.b * factor, -matrix.d * factor, matrix.a * factor
    return Matrix(a, b, -a * matrix.c - b * matrix.f, d, e, -d * matrix.c - e * matrix.f)


@inline
def applied(matrix: Matrix, x: float, y: float) -> tuple[float, float]:
    return matrix.a * x + matrix.b * y + matrix.c, matrix.d * x + matrix.e * y + matrix.f
