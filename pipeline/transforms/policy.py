"""What the augmentation policies share: named moves, and a kernel that plays random sequences of them."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.layout import Array
from ..context import Context
from ..draws import integer, uniform
from ..imaging.adjust import (
    AUTOCONTRAST,
    BRIGHTNESS,
    CONTRAST,
    EQUALIZE,
    POSTERIZE,
    SATURATION,
    SHARPNESS,
    SOLARIZE,
    adjust,
    open_picture,
)
from ..imaging.affine import Matrix
from ..imaging.filters import NEAREST
from ..imaging.options import Fill, fill_levels, interpolation_code, packed_fill
from ..imaging.shift import moves_rows, shift_rows
from ..imaging.tones import apply_tables
from ..imaging.warp import warp
from ..kernels import kernel
from ..packing import pack, unpack
from ..simd.span import copy, span_of
from .adjusting import PixelTransform

_WARP, _SHIFT = -1, -2
#: A move as the kernel reads it: its probability, its kind, and its amount or the six numbers of its matrix.
_MOVE_SIZE = 8
_FACTORS = {"Brightness": BRIGHTNESS, "Color": SATURATION, "Contrast": CONTRAST, "Sharpness": SHARPNESS}
_FIXED = {"AutoContrast": AUTOCONTRAST, "Equalize": EQUALIZE, "Invert": SOLARIZE}


class Move(NamedTuple):
    """`magnitude` is negated half of the time, if the move has a direction."""

    name: str
    magnitude: float
    probability: float = 1.0


class Policy(PixelTransform):
    """In each of its rounds, picks one of its sequences of moves."""

    def __init__(self, interpolation: Any, fill: Fill) -> None:
        interpolation_code(interpolation)
        fill_levels(fill)
        self.interpolation, self.fill = interpolation, fill

    @abstractmethod
    def _sequences(self, height: int, width: int) -> list[Sequence[Move]]:
        """All have one length, and are equally likely."""

    def _rounds(self) -> int:
        return 1

    def generate_code(self) -> Callable[..., Any]:
        return play_policy

    def settings(self) -> Array:
        height, width, channels = self._shape
        sequences, interpolation = self._sequences(height, width), interpolation_code(self.interpolation)
        # Each sequence is listed with every choice of signs, so that one draw picks those too.
        moves = [
            _encoded(move, sign, height, width, interpolation)
            for sequence in sequences
            for signs in itertools.product((1, -1), repeat=len(sequence))
            for move, sign in zip(sequence, signs, strict=True)
        ]
        fill = packed_fill(self.fill, channels)
        header = np.array([self._rounds(), len(sequences[0]), interpolation, fill], np.int64)
        background = np.frombuffer(fill.to_bytes(channels, "little") * width, np.uint8)
        return pack(header, np.array(moves, np.float64), background)


def _encoded(move: Move, sign: int, height: int, width: int, interpolation: int) -> list[float]:
    name, signed = move.name, sign * move.magnitude
    numbers: Sequence[float]
    if name in _FACTORS:
        numbers, is_idle = (_FACTORS[name], 1 + signed), signed == 0
    elif name in _FIXED:
        numbers, is_idle = (_FIXED[name],), False
    elif name == "Posterize":
        numbers, is_idle = (POSTERIZE, move.magnitude), move.magnitude == 8
    elif name == "Solarize":
        numbers, is_idle = (SOLARIZE, 255 * move.magnitude), False
    else:
        matrix = _matrix(name, signed, height, width)
        matrix = _fixed_point(matrix) if interpolation == NEAREST else matrix
        is_shift = moves_rows(matrix) and (interpolation == NEAREST or not matrix.b)
        numbers, is_idle = (_SHIFT if is_shift else _WARP, *matrix), matrix == (1, 0, 0, 0, 1, 0)
    return [0.0 if is_idle else move.probability, *numbers, *[0.0] * (_MOVE_SIZE - 1 - len(numbers))]


def _matrix(name: str, amount: float, height: int, width: int) -> Matrix:
    """From output to input. Shears keep the top left corner in place, as in the policies' papers."""
    cos, sin, x, y = math.cos(math.radians(amount)), math.sin(math.radians(amount)), width / 2, height / 2
    return {
        "Identity": Matrix(1, 0, 0, 0, 1, 0),
        "ShearX": Matrix(1, amount, 0, 0, 1, 0),
        "ShearY": Matrix(1, 0, 0, amount, 1, 0),
        "TranslateX": Matrix(1, 0, -int(amount), 0, 1, 0),
        "TranslateY": Matrix(1, 0, 0, 0, 1, -int(amount)),
        "Rotate": Matrix(cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y),
    }[name]


def _fixed_point(matrix: Matrix) -> Matrix:
    """Pillow finds nearest pixels with 16 bits after the point. A shear such as 0.2 leaves whole rows to that."""

    def row(across: float, down: float, shift: float) -> tuple[float, float, float]:
        exact = across, down, shift + (across + down) / 2
        across, down, first_centre = (math.floor(number * 65536 + 0.5) / 65536 for number in exact)
        return across, down, first_centre - (across + down) / 2

    return Matrix(*row(*matrix[:3]), *row(*matrix[3:]))


@kernel
def play_policy(images: Array, dst: Array, context: Context) -> Array:
    header, moves = unpack(context.settings, 0, np.int64), unpack(context.settings, 1, np.float64)
    rounds, length, interpolation, fill = header[0], header[1], header[2], header[3]
    _, height, width, channels = images.shape
    for sample in range(len(images)):
        key, pixels, pending = context.keys[sample], span_of(images[sample]), False
        picture = open_picture(pixels, width, channels, span_of(dst[sample]))
        for turn in range(rounds * length):
            sequence = integer(key, 2 * (turn // length), 0, len(moves) // (length * _MOVE_SIZE))
            move = moves[(sequence * length + turn % length) * _MOVE_SIZE :]
            if uniform(key, 2 * turn + 1) >= move[0]:
                continue
            if move[1] >= 0:
                pending = adjust(picture, pending, int(move[1]), move[2])
                continue
            if pending:
                apply_tables(picture.tables, pixels)
            source, pending = picture.spare[: len(pixels)], False
            copy(pixels, source)
            matrix = Matrix(move[2], move[3], move[4], move[5], move[6], move[7])
            if move[1] == _SHIFT:
                shift_rows(source, pixels, channels, matrix, unpack(context.settings, 2, np.uint8))
            else:
                warp(source, height, width, pixels, height, width, channels, matrix, interpolation, fill)
        if pending:
            apply_tables(picture.tables, pixels)
    return images
