"""Reduced layers, which keep only the lowest frequencies of each 8×8 block, as 4×4 or 2×2 samples.

A resize that shrinks far enough all but erases the other frequencies. Its filter is projected onto the
kept ones, so the crop's edges, the interpolation and the chroma upsampling stay those of the full layer.
"""

from __future__ import annotations

import numpy as np

from ...dataset_format.layout import Array
from ..kernels import inline, routine
from ..simd.scalars import i64
from ..simd.span import Span, cast, clear, span_of
from .arena import take
from .filters import BILINEAR, NEAREST, Axis, Filter

#: Samples on each side of a block that is not reduced.
ALL = 8
#: Reduced samples are stored closer to 128 by this. They overshoot at sharp edges, and clipping would darken line art.
CONTRAST = 2 / 3

# Samples that must remain for each output pixel. These hold the accuracy figures on mosaics of sharp photos.
_BILINEAR_MARGIN, _BICUBIC_MARGIN = 2.0, 3.0
# A smaller crop has too many of its pixels in blocks that its edges cut.
_SHORTEST_SIDE = 512


def _expansion(kept: int) -> Array:
    """The share of each reduced sample in each of a block's eight full ones."""
    frequencies = np.arange(kept)[:, None] * np.pi
    # The samples are damped as means of neighbours would be.
    reduced = np.cos(frequencies * (np.arange(kept) + 0.5) / kept) * np.cos(frequencies / 16)
    shares = np.linalg.solve(reduced, np.cos(frequencies * (np.arange(ALL) + 0.5) / ALL))
    return shares.astype(np.float32).ravel()


_FROM_FOUR, _FROM_TWO = _expansion(4), _expansion(2)


@inline
def samples_to_keep(down: Axis, across: Axis, interpolation: int) -> int:
    """The fewest on each side of a block that serve this resize."""
    if interpolation == NEAREST or min(down.high - down.low, across.high - across.low) < _SHORTEST_SIDE:
        return ALL
    spare = min(down.scale, across.scale) / (_BILINEAR_MARGIN if interpolation == BILINEAR else _BICUBIC_MARGIN)
    return 2 if spare >= 4 else 4 if spare >= 2 else ALL


@inline
def reduced_range(low: int, high: int, kept: int) -> tuple[int, int]:
    """The reduced samples that stand for the full ones from `low` up to `high`."""
    return (low >> 3) * kept, (high + 7 >> 3) * kept


@routine
def reduced_filter(full: Filter, low: int, high: int, kept: int, arena: Span) -> Filter:
    """The filter over the `reduced_range` of the samples that `full` reads."""
    start, stop = reduced_range(low, high, kept)
    taps, stride = min(((full.taps + 6 >> 3) + 1) * kept, stop - start), full.stride
    first, weights = take(arena, 4 * stride, np.int32), take(arena, 4 * taps * stride, np.float32)
    shares = span_of(_FROM_FOUR) if kept == 4 else span_of(_FROM_TWO)
    clear(cast(weights, np.uint8))
    for n in range(stride):
        position = (low & 7) + i64(full.first[n])
        first[n] = min((position >> 3) * kept, stop - start - taps)
        for tap in range(full.taps):
            weight, block = full.weights[tap * stride + n], (position >> 3) * kept - first[n]
            for sample in range(kept):
                weights[(block + sample) * stride + n] += weight * shares[sample * ALL + (position & 7)]
            position += 1
    return Filter(first, weights, taps, stride)
