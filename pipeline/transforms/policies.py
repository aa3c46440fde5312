"""`RandAugment`, `TrivialAugmentWide` and `AutoAugment`, with torchvision's moves and magnitudes.

A *move* here is one named change of colour or geometry. Before each epoch, a policy lists every sequence of moves
that it may choose. One kernel then picks from that table for each image.
"""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import one_of, whole_number
from ...dataset_format.common.memory import Array
from ..context import Context, pack, unpack
from ..imaging import colours
from ..imaging.colours import adjust, open_picture
from ..imaging.filters import NEAREST
from ..imaging.options import Fill, fill_levels, interpolation_code, packed_fill
from ..imaging.tones import apply_tables
from ..imaging.warp import Matrix, moves_rows, shift_rows, warp
from ..jit.draws import integer, uniform
from ..jit.kernels import kernel
from ..simd.span import copy, span_of
from .colour import PixelTransform

#: The kinds of geometric move: any warp, and one that only shifts rows. Colour moves have kinds from 0 up.
_WARP, _SHIFT = -1, -2
#: A move as the kernel reads it: its probability, its kind, and its amount or the six numbers of its matrix.
_MOVE_SIZE = 8
_FACTORS = {
    "Brightness": colours.BRIGHTNESS,
    "Color": colours.SATURATION,
    "Contrast": colours.CONTRAST,
    "Sharpness": colours.SHARPNESS,
}
_FIXED = {"AutoContrast": colours.AUTOCONTRAST, "Equalize": colours.EQUALIZE, "Invert": colours.SOLARIZE}
#: The most magnitudes that a policy may have. The kernel's table grows with them, and is built before every epoch.
_MOST_BINS = 1000


class Augmentation(NamedTuple):
    """One move. If it has a direction, its `magnitude` is negated half of the time."""

    name: str
    magnitude: float
    probability: float = 1.0


class AugmentationPolicy(PixelTransform):
    """The base of the policies. In each of its rounds, a policy picks one of its sequences of moves and makes them."""

    def __init__(self, interpolation: Any, fill: Fill) -> None:
        interpolation_code(interpolation)
        fill_levels(fill)
        self.interpolation, self.fill = interpolation, fill

    @abstractmethod
    def _sequences(self, height: int, width: int) -> list[Sequence[Augmentation]]:
        """The sequences to choose from, for images of this size. All have the same length and are equally likely."""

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


def _magnitudes(bins: int, height: int, width: int, wide: bool = False) -> dict[str, list[float]]:
    """Each move's magnitude in each bin."""
    import torch

    def steps(first: float, last: float) -> list[float]:
        # Shifts and thresholds are later cut to whole numbers, so they match torchvision's only with torch's rounding.
        return torch.linspace(first, last, bins, dtype=torch.float32, device="cpu").tolist()

    shear, factor, dropped_bits = (0.99, 0.99, 6) if wide else (0.3, 0.9, 4)
    return {
        **dict.fromkeys(("Identity", "AutoContrast", "Equalize"), steps(0, 0)),
        **dict.fromkeys(("ShearX", "ShearY"), steps(0, shear)),
        **dict.fromkeys(("Brightness", "Color", "Contrast", "Sharpness"), steps(0, factor)),
        "TranslateX": steps(0, 32 if wide else 150 / 331 * width),
        "TranslateY": steps(0, 32 if wide else 150 / 331 * height),
        "Rotate": steps(0, 135 if wide else 30),
        "Posterize": [round(8 - number * dropped_bits / (bins - 1)) for number in range(bins)],
        "Solarize": steps(1, 0),
    }


def _bins(value: Any) -> int:
    return whole_number("num_magnitude_bins", value, 2, _MOST_BINS)


class RandAugment(AugmentationPolicy, builtin="RandAugment"):
    """Makes `num_ops` moves on each uint8 image, each drawn from 14 changes of colour and geometry.

    Args:
        num_ops: The number of moves.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: The number of strengths.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's `InterpolationMode`.
        fill: The colour of what a geometric move uncovers: one level, or one for each channel. Black by default.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Fill = None,
    ) -> None:
        super().__init__(interpolation, fill)
        self.num_ops, self.magnitude, self.num_magnitude_bins = num_ops, magnitude, num_magnitude_bins
        self._rounds()
        self._bin()

    def _rounds(self) -> int:
        return whole_number("num_ops", self.num_ops, 0)

    def _bin(self) -> int:
        return whole_number("magnitude", self.magnitude, 0, _bins(self.num_magnitude_bins) - 1)

    def _sequences(self, height: int, width: int) -> list[Sequence[Augmentation]]:
        chosen, magnitudes = self._bin(), _magnitudes(self.num_magnitude_bins, height, width)
        return [[Augmentation(name, values[chosen])] for name, values in magnitudes.items()]


class TrivialAugmentWide(AugmentationPolicy, builtin="TrivialAugmentWide"):
    """Makes one of `RandAugment`'s moves on each uint8 image, with a random strength from a wider range.

    Args:
        num_magnitude_bins: The number of strengths.
        interpolation: As for `RandAugment`.
        fill: Likewise.
    """

    def __init__(self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Fill = None) -> None:
        super().__init__(interpolation, fill)
        self.num_magnitude_bins = _bins(num_magnitude_bins)

    def _sequences(self, height: int, width: int) -> list[Sequence[Augmentation]]:
        magnitudes = _magnitudes(_bins(self.num_magnitude_bins), height, width, wide=True)
        return [[Augmentation(name, value)] for name, values in magnitudes.items() for value in values]


class AutoAugment(AugmentationPolicy, builtin="AutoAugment"):
    """Applies one of 25 learned pairs of moves to each uint8 image.

    Args:
        policy: "imagenet", "cifar10" or "svhn", or torchvision's `AutoAugmentPolicy`.
        interpolation: As for `RandAugment`.
        fill: Likewise.
    """

    def __init__(self, policy: Any = "imagenet", interpolation: Any = "nearest", fill: Fill = None) -> None:
        super().__init__(interpolation, fill)
        self.policy = policy
        self._table()

    def _table(self) -> str:
        return LEARNED_POLICIES[one_of("policy", getattr(self.policy, "value", self.policy), tuple(LEARNED_POLICIES))]

    def _sequences(self, height: int, width: int) -> list[Sequence[Augmentation]]:
        magnitudes = _magnitudes(10, height, width) | {"Invert": [0.0] * 10}

        def move(name: str, probability: str, level: str = "0") -> Augmentation:
            return Augmentation(name, magnitudes[name][int(level)], float(probability))

        return [[move(*text.split()) for text in line.split(",")] for line in self._table().strip().splitlines()]


def _encoded(move: Augmentation, sign: int, height: int, width: int, interpolation: int) -> list[float]:
    """The move's row in the kernel's table. A move that would change nothing gets the probability 0."""
    name, signed = move.name, sign * move.magnitude
    numbers: Sequence[float]
    if name in _FACTORS:
        numbers, is_idle = (_FACTORS[name], 1 + signed), signed == 0
    elif name in _FIXED:
        numbers, is_idle = (_FIXED[name],), False
    elif name == "Posterize":
        numbers, is_idle = (colours.POSTERIZE, move.magnitude), move.magnitude == 8
    elif name == "Solarize":
        numbers, is_idle = (colours.SOLARIZE, 255 * move.magnitude), False
    else:
        matrix = _matrix(name, signed, height, width)
        matrix = _fixed_point(matrix) if interpolation == NEAREST else matrix
        is_shift = moves_rows(matrix) and (interpolation == NEAREST or not matrix.b)
        numbers, is_idle = (_SHIFT if is_shift else _WARP, *matrix), matrix == (1, 0, 0, 0, 1, 0)
    return [0.0 if is_idle else move.probability, *numbers, *[0.0] * (_MOVE_SIZE - 1 - len(numbers))]


def _matrix(name: str, amount: float, height: int, width: int) -> Matrix:
    """The matrix from an output pixel to its source.

    Shears keep the top left corner in place, as in the policies' papers.
    """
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
    """Round the matrix to 16 bits after the point, as Pillow does when it finds nearest pixels.

    With a shear such as 0.2, whole rows lie exactly between two pixels, and that rounding decides which is taken.
    """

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


#: The policies of "AutoAugment: Learning Augmentation Strategies from Data" (Cubuk et al., 2019), with torchvision's
#: numbers. A line is a pair of moves. Each has a name, a probability and, where it takes one, a strength from 0 to 9.
LEARNED_POLICIES = {
    "imagenet": """
        Posterize 0.4 8, Rotate 0.6 9
        Solarize 0.6 5, AutoContrast 0.6
        Equalize 0.8, Equalize 0.6
        Posterize 0.6 7, Posterize 0.6 6
        Equalize 0.4, Solarize 0.2 4
        Equalize 0.4, Rotate 0.8 8
        Solarize 0.6 3, Equalize 0.6
        Posterize 0.8 5, Equalize 1.0
        Rotate 0.2 3, Solarize 0.6 8
        Equalize 0.6, Posterize 0.4 6
        Rotate 0.8 8, Color 0.4 0
        Rotate 0.4 9, Equalize 0.6
        Equalize 0.0, Equalize 0.8
        Invert 0.6, Equalize 1.0
        Color 0.6 4, Contrast 1.0 8
        Rotate 0.8 8, Color 1.0 2
        Color 0.8 8, Solarize 0.8 7
        Sharpness 0.4 7, Invert 0.6
        ShearX 0.6 5, Equalize 1.0
        Color 0.4 0, Equalize 0.6
        Equalize 0.4, Solarize 0.2 4
        Solarize 0.6 5, AutoContrast 0.6
        Invert 0.6, Equalize 1.0
        Color 0.6 4, Contrast 1.0 8
        Equalize 0.8, Equalize 0.6
    """,
    "cifar10": """
        Invert 0.1, Contrast 0.2 6
        Rotate 0.7 2, TranslateX 0.3 9
        Sharpness 0.8 1, Sharpness 0.9 3
        ShearY 0.5 8, TranslateY 0.7 9
        AutoContrast 0.5, Equalize 0.9
        ShearY 0.2 7, Posterize 0.3 7
        Color 0.4 3, Brightness 0.6 7
        Sharpness 0.3 9, Brightness 0.7 9
        Equalize 0.6, Equalize 0.5
        Contrast 0.6 7, Sharpness 0.6 5
        Color 0.7 7, TranslateX 0.5 8
        Equalize 0.3, AutoContrast 0.4
        TranslateY 0.4 3, Sharpness 0.2 6
        Brightness 0.9 6, Color 0.2 8
        Solarize 0.5 2, Invert 0.0
        Equalize 0.2, AutoContrast 0.6
        Equalize 0.2, Equalize 0.6
        Color 0.9 9, Equalize 0.6
        AutoContrast 0.8, Solarize 0.2 8
        Brightness 0.1 3, Color 0.7 0
        Solarize 0.4 5, AutoContrast 0.9
        TranslateY 0.9 9, TranslateY 0.7 9
        AutoContrast 0.9, Solarize 0.8 3
        Equalize 0.8, Invert 0.1
        TranslateY 0.7 9, AutoContrast 0.9
    """,
    "svhn": """
        ShearX 0.9 4, Invert 0.2
        ShearY 0.9 8, Invert 0.7
        Equalize 0.6, Solarize 0.6 6
        Invert 0.9, Equalize 0.6
        Equalize 0.6, Rotate 0.9 3
        ShearX 0.9 4, AutoContrast 0.8
        ShearY 0.9 8, Invert 0.4
        ShearY 0.9 5, Solarize 0.2 6
        Invert 0.9, AutoContrast 0.8
        Equalize 0.6, Rotate 0.9 3
        ShearX 0.9 4, Solarize 0.3 3
        ShearY 0.8 8, Invert 0.7
        Equalize 0.9, TranslateY 0.6 6
        Invert 0.9, Equalize 0.6
        Contrast 0.3 3, Rotate 0.8 4
        Invert 0.8, TranslateY 0.0 2
        ShearY 0.7 6, Solarize 0.4 8
        Invert 0.6, Rotate 0.8 4
        ShearY 0.3 7, TranslateX 0.9 3
        ShearX 0.1 6, Invert 0.6
        Solarize 0.7 2, TranslateY 0.6 7
        ShearY 0.8 4, Invert 0.8
        ShearX 0.7 9, TranslateY 0.8 3
        ShearY 0.8 5, AutoContrast 0.7
        ShearX 0.7 2, Invert 0.1
    """,
}
