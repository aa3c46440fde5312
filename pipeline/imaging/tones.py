"""Tone curves: a look-up table of 256 levels for each channel, with Pillow's rounding.

Each curve is applied to the tables rather than to the image, so any number of curves costs one pass over the image.
"""

from __future__ import annotations

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, first_true, maximum, minimum, select
from ..simd.pixels import load_rgb, store_pixels
from ..simd.shuffles import lane
from ..simd.span import Span, cast, stack_span
from ..simd.tables import look_up
from ..simd.target import LANES
from ..simd.vector import Vector, ramp, splat
from .blocks import BYTES, SPILL_SIZE, close_block, open_block

#: There are always three tables. For a gray image they are equal, so that the loop for RGB works on it too.
TABLES_SIZE = 3 * 256
_COUNTS_SIZE = 2 * TABLES_SIZE * 8


@inline
def _blend(base: Vector, values: Vector, factor: float) -> Vector:
    """Interpolate from `base` (a factor of 0) to `values` (a factor of 1) as Pillow does, and return bytes."""
    # Clipping between the product and the sum prevents a fused multiply-add, which would round differently from Pillow.
    return convert(maximum(minimum((values - base) * factor, 255.0 - base) + base, 0.0), np.uint8)


@inline
def reset_tables(tables: Span) -> None:
    """Make the tables map each level to itself."""
    for at in range(0, TABLES_SIZE, BYTES):
        store(tables, at, ramp(np.uint8, BYTES) + at)


@inline
def blend_tables(tables: Span, base: int, factor: float) -> None:
    """Blend each level with the level `base`: 0 for brightness, and the mean gray for contrast."""
    for at in range(0, TABLES_SIZE, LANES):
        store(tables, at, _blend(splat(base, np.float32, LANES), convert(load(tables, at, LANES), np.float32), factor))


@inline
def mask_tables(tables: Span, mask: int) -> None:
    """Keep only the bits of each level that are set in `mask`, which posterizes."""
    for at in range(0, TABLES_SIZE, BYTES):
        store(tables, at, load(tables, at, BYTES) & mask)


@inline
def invert_tables(tables: Span, threshold: int) -> None:
    """Invert the levels from `threshold` up, which solarizes."""
    for at in range(0, TABLES_SIZE if threshold < 256 else 0, BYTES):
        levels = load(tables, at, BYTES)
        store(tables, at, select(levels >= threshold, levels ^ 255, levels))


@routine
def apply_tables(tables: Span, image: Span) -> None:
    """Replace each byte of the image by its entry in its channel's table."""
    spill, differ = stack_span(SPILL_SIZE), False
    for at in range(0, 2 * 256, BYTES):
        differ |= first_true(load(tables, at, BYTES) != load(tables, at + 256, BYTES)) < BYTES
    if not differ:  # Only autocontrast and equalization treat the channels differently.
        for at in range(0, len(image), BYTES):
            block = open_block(image, at, BYTES, spill)
            store(block, 0, look_up(tables, load(block, 0, BYTES)))
            close_block(image, at, BYTES, spill)
        return
    for at in range(0, len(image), 3 * BYTES):
        block = open_block(image, at, 3 * BYTES, spill)
        red, green, blue = load_rgb(block, BYTES)
        store_pixels(block, (look_up(tables, red), look_up(tables[256:], green), look_up(tables[512:], blue)))
        close_block(image, at, 3 * BYTES, spill)


@inline
def _extremes(image: Span, start: int, channels: int) -> tuple[int, int]:
    """Return the lowest and the highest level in channel number `start`."""
    lows, highs = splat(255, np.uint8, BYTES), splat(0, np.uint8, BYTES)
    step = BYTES - BYTES % channels  # A multiple of `channels`, so that each lane always sees the same channel.
    at, low, high = start, 255, 0
    while at + BYTES <= len(image):
        levels = load(image, at, BYTES)
        lows, highs = minimum(lows, levels), maximum(highs, levels)
        at += step
    for number in range(0, BYTES, channels):
        low, high = min(low, lane(lows, number)), max(high, lane(highs, number))
    for rest in range(at, len(image), channels):
        low, high = min(low, image[rest]), max(high, image[rest])
    return low, high


@routine
def stretch_tables(tables: Span, image: Span, channels: int) -> None:
    """Set tables that were just reset so that each channel of the image spans 0 to 255 (autocontrast)."""
    low = high = 0
    for channel in range(3):
        if channel < channels:
            low, high = _extremes(image, channel, channels)
        if low < high:
            scale = 255.0 / (high - low)
            for level in range(256):
                tables[256 * channel + level] = min(max(int(level * scale - low * scale), 0), 255)


@inline
def _histograms(image: Span, channels: int, counts: Span) -> None:
    # Neighbouring pixels often have the same level, and increments of one counter cannot overlap in the CPU. So
    # alternate pixels use separate counters, which are added up at the end.
    whole = len(image) - len(image) % 6
    for at in range(0, whole, 6):
        for place in range(6):
            counts[256 * place + image[at + place]] += 1
    for at in range(whole, len(image)):
        counts[256 * (at - whole) + image[at]] += 1
    for entry in range(256 * channels, len(counts)):
        counts[entry & 255 if channels == 1 else entry - TABLES_SIZE] += counts[entry]


@routine
def equalize_tables(tables: Span, image: Span, channels: int) -> None:
    """Set tables that were just reset so that they flatten the histogram of each channel of the image."""
    all_counts = cast(stack_span(_COUNTS_SIZE), np.int64)
    _histograms(image, channels, all_counts)
    for channel in range(3):
        counts, top = all_counts[256 * (channel % channels) :], 255
        while top and not counts[top]:
            top -= 1
        step = (len(image) // channels - counts[top]) // 255
        below = step // 2
        for level in range(256 if step else 0):
            tables[256 * channel + level] = min(int(below / step), 255)
            below += counts[level]
