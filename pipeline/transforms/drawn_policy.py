"""`DrawnPolicy`: an augmentation policy that draws the strength of each move, and may blend several results.

timm's RandAugment, AutoAugment and AugMix, and torchvision's AugMix, are all settings of it. The policies in
policies.py list every move that they can make in advance, which is not possible when strengths are continuous.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import real_number, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ..context import Context, pack, unpack
from ..imaging import colours
from ..imaging.colours import Picture, adjust, open_picture
from ..imaging.filters import BICUBIC, BILINEAR
from ..imaging.options import EITHER, Fill, fill_levels, packed_fill
from ..imaging.tones import TABLES_SIZE, apply_tables
from ..imaging.warp import Matrix, warp
from ..jit.draws import Key, integer, normal, random_bits, uniform
from ..jit.kernels import inline, kernel, routine
from ..simd.scalars import i64
from ..simd.span import Span, cast, copy, span_of
from ..state import Allocation, AllocationQuery, State
from .colour import PixelTransform

#: Kinds of move besides the adjustments of `imaging.colours`, which count up from 0. Those up to ROTATE are warps.
SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y, ROTATE, SOLARIZE_ADD, BLUR, RANDOM_BLUR = range(-8, 0)
#: The sequences that a sample has used are kept as the bits of one integer.
_MOST_DISTINCT = 63
#: The greatest standard deviation of a blur, in pixels. It is also the greatest that timm's policies use.
_MOST_BLUR = 2.0
#: The least standard deviation of RANDOM_BLUR. The move's amount is the greatest.
_LEAST_BLUR = 0.1


class DrawnMove(NamedTuple):
    """One move. Its amount is `base + gain * strength`, limited to the range from `low` to `high`."""

    kind: int
    base: float = 0.0
    gain: float = 0.0
    #: Whether `gain * strength` is negated half of the time, and whether its fraction is dropped.
    is_signed: bool = False
    is_whole: bool = False
    low: float = -math.inf
    high: float = math.inf
    #: Whether `gain` is a share of the image's width (SHIFT_X) or height (SHIFT_Y).
    is_relative: bool = False
    probability: float = 1.0
    #: The strength is normal with this mean and deviation, and limited to the range from 0 to `strongest`. With an
    #: infinite deviation it is uniform from 0 to `strength`.
    strength: float = 1.0
    deviation: float = 0.0
    strongest: float = 1.0
    interpolation: int = BILINEAR


_MOVE = np.dtype([(name, np.float64) for name in DrawnMove._fields])


class DrawnPolicy(PixelTransform, builtin="DrawnPolicy"):
    """In each of its rounds, picks one of `sequences` and makes its moves on a uint8 image.

    Args:
        name: What `Loader.explain` calls it.
        sequences: The lists of moves to choose from.
        rounds: The range (least, most) of the number of rounds.
        weights: How likely each sequence is. With weights, no sequence is picked twice for one image.
        fill: The colour of what a geometric move uncovers.
        width: If above 0, this many copies of the image are augmented, and blended with it as AugMix does.
        alpha: The concentration of the Dirichlet and beta distributions from which the blend's weights are drawn.
    """

    def __init__(
        self,
        name: str,
        sequences: Sequence[Sequence[DrawnMove]],
        rounds: tuple[int, int] = (1, 1),
        weights: Sequence[float] | None = None,
        fill: Fill = None,
        width: int = 0,
        alpha: float = 1.0,
    ) -> None:
        fill_levels(fill)
        least = whole_number("rounds", rounds[0], 0)
        self.name, self.sequences, self.weights, self.fill = name, sequences, weights, fill
        self.rounds = least, whole_number("rounds", rounds[1], least)
        self.width, self.alpha = whole_number("width", width, 0), real_number("alpha", alpha, 0.01)
        if not any(sequences):
            raise UsageError("it needs at least one move")
        if weights is not None and not (
            len(weights) == len(sequences) <= _MOST_DISTINCT
            and sum(real_number("weights", weight, 0) > 0 for weight in weights) >= self.rounds[1]
        ):
            raise UsageError(f"weights must be one for each of up to {_MOST_DISTINCT} sequences, enough for all rounds")

    def __repr__(self) -> str:
        return (
            f"DrawnPolicy({self.name!r}, <{len(self.sequences)} sequences>, rounds={self.rounds}, width={self.width})"
        )

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        state, _ = super().declare_state_and_memory(previous_state)
        # A blend also keeps the original image, and a float32 sum for each of its levels.
        kept = state.nbytes if self.width else 1
        sizes = colours.scratch_size(state.nbytes), kept, 4 * kept
        return state, tuple(AllocationQuery((size,), np.uint8) for size in sizes)

    def generate_code(self) -> Callable[..., Any]:
        return play_drawn_policy

    def settings(self) -> Array:
        height, width, channels = self._shape
        moves = [
            move._replace(gain=move.gain * (width if move.kind == SHIFT_X else height)) if move.is_relative else move
            for sequence in self.sequences
            for move in sequence
        ]
        header = [*self.rounds, self.width, packed_fill(self.fill, channels)]
        return pack(
            np.array(header, np.int64),
            np.array([self.alpha], np.float64),
            np.array(moves, np.float64),
            np.cumsum([0, *map(len, self.sequences)], dtype=np.int64),
            np.array(() if self.weights is None else self.weights, np.float64),
        )

    def _describe(self) -> str:
        return self.name


@inline
def _amount(move: Any, key: Key) -> float:
    if move.deviation == math.inf:
        strength = move.strength * uniform(key, 1)
    else:
        strength = move.strength + move.deviation * normal(key, 1)
    change = move.gain * min(max(strength, 0.0), move.strongest)
    change = float(int(change)) if move.is_whole else change
    change = -change if move.is_signed and uniform(key, 2) < 0.5 else change
    return float(min(max(move.base + change, move.low), move.high))


@inline
def _matrix(kind: int, amount: float, height: int, width: int) -> Matrix:
    """The matrix from an output pixel to its source. Shears keep the top left corner in place."""
    if kind == ROTATE:
        cos, sin, x, y = math.cos(math.radians(amount)), math.sin(math.radians(amount)), width / 2, height / 2
        return Matrix(cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)
    shear_x, shear_y = amount * (kind == SHEAR_X), amount * (kind == SHEAR_Y)
    return Matrix(1.0, shear_x, amount * (kind == SHIFT_X), shear_y, 1.0, amount * (kind == SHIFT_Y))


@routine
def _blur_line(source: Span, target: Span, step: int, weights: tuple[int, int, int]) -> None:
    """Filter with five symmetric taps that are `step` bytes apart. The weights are fractions of 2**24."""
    size, (centre, near, far) = len(source), weights
    for at in range(size):
        first, last = at - 2 * step, at + 2 * step
        if first < 0 or last >= size:  # The pixels at the ends are repeated.
            first, last = max(first, at % step), min(last, size - step + at % step)
        total = centre * i64(source[at]) + far * (i64(source[first]) + i64(source[last]))
        total += near * (i64(source[max(at - step, first)]) + i64(source[min(at + step, last)]))
        target[at] = total + (1 << 23) >> 24


@inline
def _blur(pixels: Span, spare: Span, row: int, channels: int, sigma: float) -> None:
    """Pillow's Gaussian blur, for a `sigma` of up to 2: three box filters along each axis.

    A box covers `whole` pixels on either side, and the share of the next that gives it a third of the variance.
    """
    variance = sigma * sigma / 3
    whole = int((math.sqrt(12 * variance + 1) - 1) / 2)
    share = (2 * whole + 1) * (3 * variance - whole * (whole + 1)) / (6 * ((whole + 1) ** 2 - variance))
    inner = int((1 << 24) / (2 * (whole + share) + 1))
    outer = ((1 << 24) - (2 * whole + 1) * inner) // 2
    weights = (inner, inner, outer) if whole else (inner, outer, 0)
    source, target = pixels, spare[: len(pixels)]
    for turn in range(6):
        length, step = (row, channels) if turn < 3 else (len(pixels), row)
        for start in range(0, len(pixels), length):
            _blur_line(source[start : start + length], target[start:], step, weights)
        source, target = target, source


@inline
def _make_move(picture: Picture, pending: bool, move: Any, key: Key, fill: int) -> bool:
    """Make one move. `pending` and the result are as for `adjust`."""
    pixels, width, channels, tables, spare = picture
    kind, amount, height = int(move.kind), _amount(move, key), len(pixels) // (width * channels)
    if kind >= 0:
        return adjust(picture, pending, kind, amount)
    if kind == SOLARIZE_ADD:
        adjust(picture, pending, colours.POSTERIZE, 8.0)  # This changes no level, but it readies the tables.
        for entry in range(TABLES_SIZE):
            if tables[entry] < 128:
                tables[entry] = min(tables[entry] + int(amount), 255)
        return True
    if pending:
        apply_tables(tables, pixels)
    if kind <= ROTATE:
        interpolation = int(move.interpolation)
        if interpolation == EITHER:
            interpolation = BILINEAR if uniform(key, 3) < 0.5 else BICUBIC
        source, matrix = spare[: len(pixels)], _matrix(kind, amount, height, width)
        copy(pixels, source)
        warp(source, height, width, pixels, height, width, channels, matrix, interpolation, fill)
    else:
        sigma = amount if kind == BLUR else _LEAST_BLUR + (amount - _LEAST_BLUR) * uniform(key, 3)
        _blur(pixels, spare, width * channels, channels, min(sigma, _MOST_BLUR))
    return False


@inline
def _pick_unused(weights: Span, used: int, chance: float) -> int:
    """Choose by weight among the sequences whose bit in `used` is not set."""
    total, chosen = 0.0, 0
    for number in range(len(weights)):
        total += 0.0 if used >> number & 1 else weights[number]
    rest = chance * total
    for number in range(len(weights)):
        if rest >= 0 and weights[number] > 0 and not used >> number & 1:
            chosen, rest = number, rest - weights[number]
    return chosen


@routine
def _gamma(key: Key, alpha: float) -> float:
    """A draw from the gamma distribution, by Marsaglia and Tsang's method. Such draws over their sum are Dirichlet."""
    shape, draw = alpha + 2 / 3, 1
    while True:
        x = normal(key, draw)
        root = 1 + x / math.sqrt(9 * shape)
        cube = root * root * root
        if cube > 0 and math.log(1 - uniform(key, draw + 1)) < x * x / 2 + shape * (1 - cube + math.log(cube)):
            # That is a draw for alpha + 1, since the method needs at least 1. The last factor takes it down to alpha.
            return float(max(shape * cube * (1 - uniform(key, 0)) ** (1 / alpha), 1e-300))
        draw += 2


@inline
def _play_rounds(picture: Picture, key: Key, settings: Array) -> None:
    header, moves = unpack(settings, 0, np.int64), unpack(settings, 2, _MOVE)
    starts, weights = unpack(settings, 3, np.int64), unpack(settings, 4, np.float64)
    pending, used = False, 0
    for turn in range(integer(key, 0, header[0], header[1] + 1)):
        round_key = random_bits(key, 1 + turn)
        if len(weights):
            chosen = _pick_unused(weights, used, uniform(round_key, 0))
            used |= 1 << chosen
        else:
            chosen = integer(round_key, 0, 0, len(starts) - 1)
        for number in range(starts[chosen], starts[chosen + 1]):
            move_key = random_bits(round_key, 1 + number)
            if uniform(move_key, 0) < moves[number].probability:
                pending = _make_move(picture, pending, moves[number], move_key, header[3])
    if pending:
        apply_tables(picture.tables, picture.pixels)


@kernel
def play_drawn_policy(images: Array, dst: Any, context: Context) -> Array:
    copies, alpha = unpack(context.settings, 0, np.int64)[2], unpack(context.settings, 1, np.float64)[0]
    for sample in range(len(images)):
        key, pixels = context.keys[sample], span_of(images[sample])
        picture = open_picture(pixels, images.shape[2], images.shape[3], span_of(dst[0][sample]))
        original, sums = span_of(dst[1][sample]), cast(span_of(dst[2][sample]), np.float32)
        # Draws 0 and 1 share the result between the original and the copies. Each copy then has a weight and a key.
        kept, total = 0.0, 0.0
        if copies:
            kept = _gamma(random_bits(key, 0), alpha)
            kept /= kept + _gamma(random_bits(key, 1), alpha)
            copy(pixels, original)
            for at in range(len(pixels)):
                sums[at] = np.float32(kept) * np.float32(pixels[at])
            for number in range(copies):
                total += _gamma(random_bits(key, 2 + 2 * number), alpha)
        for number in range(max(copies, 1)):
            if number:
                copy(original, pixels)
            _play_rounds(picture, random_bits(key, 3 + 2 * number), context.settings)
            if copies:
                weight = np.float32((1 - kept) * _gamma(random_bits(key, 2 + 2 * number), alpha) / total)
                for at in range(len(pixels)):
                    sums[at] += weight * np.float32(pixels[at])
        for at in range(len(pixels) if copies else 0):
            pixels[at] = min(np.int32(sums[at]), 255)
    return images
