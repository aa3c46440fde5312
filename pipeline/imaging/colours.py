"""Changes that mix the channels of an RGB image, in place, with Pillow's rounding."""

from __future__ import annotations

import numpy as np

from ..kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, maximum, minimum, select
from ..simd.shuffles import deinterleave, interleave, lane
from ..simd.span import Span, stack_span
from ..simd.target import LANES
from ..simd.vector import Vector, splat
from .blocks import SPILL_SIZE, close_block, open_block
from .tones import blend

_BLOCK = 3 * LANES
#: As many bytes as 32-bit sums of levels can take at once.
_SUMMED_BYTES = _BLOCK << 20


@inline
def _load_pixels(block: Span) -> tuple[Vector, Vector, Vector]:
    red, green, blue = deinterleave((load(block, 0, LANES), load(block, LANES, LANES), load(block, 2 * LANES, LANES)))
    return convert(red, np.float32), convert(green, np.float32), convert(blue, np.float32)


@inline
def _store_pixels(block: Span, red: Vector, green: Vector, blue: Vector) -> None:
    parts = interleave((red, green, blue))
    store(block, 0, parts[0])
    store(block, LANES, parts[1])
    store(block, 2 * LANES, parts[2])


@inline
def _whole(values: Vector) -> Vector:
    """The floor of positive lanes, on CPUs that have no instruction for it too."""
    return convert(convert(values, np.int32), np.float32)


@inline
def _luma(red: Vector, green: Vector, blue: Vector) -> Vector:
    """ITU-R 601 with 16-bit weights, which float32 holds exactly."""
    return convert(red * (19595 / 65536) + 0.5 + green * (38470 / 65536) + blue * (7471 / 65536), np.int32)


@routine
def mean_luma(image: Span, channels: int) -> int:
    total, spill = 0, stack_span(SPILL_SIZE)
    for start in range(0, len(image), _SUMMED_BYTES):
        sums = splat(0, np.int32, LANES)
        for at in range(start, min(start + _SUMMED_BYTES, len(image)), _BLOCK):
            red, green, blue = _load_pixels(open_block(image, at, _BLOCK, spill))
            sums += _luma(red, green, blue) if channels == 3 else convert(red + green + blue, np.int32)
        for number in range(LANES):
            total += lane(sums, number)
    return int(total * channels / max(len(image), 1) + 0.5)


@routine
def saturate(image: Span, factor: float) -> None:
    """A factor of 0 gives gray."""
    spill = stack_span(SPILL_SIZE)
    for at in range(0, len(image), _BLOCK):
        block = open_block(image, at, _BLOCK, spill)
        red, green, blue = _load_pixels(block)
        gray = convert(_luma(red, green, blue), np.float32)
        _store_pixels(block, blend(gray, red, factor), blend(gray, green, factor), blend(gray, blue, factor))
        close_block(image, at, _BLOCK, spill)


@inline
def _channel(value: Vector, chroma: Vector, sixths: Vector) -> Vector:
    """One channel of a colour whose hue is `sixths` past the point where that channel starts to fall."""
    sixths = select(sixths >= 6.0, sixths - 6.0, sixths)
    return convert(value + 0.5 - chroma * minimum(maximum(minimum(sixths, 4.0 - sixths), 0.0), 1.0), np.uint8)


@routine
def turn_hue(image: Span, turns: float) -> None:
    """Hue and saturation pass through 8 bits, as in Pillow. Exact ones would differ by more than a level."""
    spill, shift = stack_span(SPILL_SIZE), int(turns * 255)
    for at in range(0, len(image), _BLOCK):
        block = open_block(image, at, _BLOCK, spill)
        red, green, blue = _load_pixels(block)
        value = maximum(maximum(red, green), blue)
        spread = value - minimum(minimum(red, green), blue)
        from_red = green - blue + select(green < blue, spread * 6.0, 0.0)
        from_others = select(green == value, blue - red + spread * 2.0, red - green + spread * 4.0)
        hue = convert(select(red == value, from_red, from_others) * 42.5 / maximum(spread, 1.0), np.int32)
        sixths = convert(hue + shift & 255, np.float32) * (6 / 255)
        chroma = _whole(spread * 255.0 / maximum(value, 1.0)) * value * (1 / 255)
        _store_pixels(
            block,
            _channel(value, chroma, sixths + 5.0),
            _channel(value, chroma, sixths + 3.0),
            _channel(value, chroma, sixths + 1.0),
        )
        close_block(image, at, _BLOCK, spill)
