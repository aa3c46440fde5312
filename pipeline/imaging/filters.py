"""The weights of a resize along one axis. They follow Pillow: antialiased, and cut off at the edges of the crop.

A JPEG that shrinks a lot is decoded to a *reduced* layer, which keeps only the lowest frequencies of each 8×8 block,
as 4×4 or 2×2 samples. The resize would almost erase the other frequencies anyway. The filter for the full layer is
rewritten in terms of the reduced samples, so the crop's edges, the interpolation and the chroma upsampling stay those
of the full layer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import absolute, convert, floor, maximum, minimum, select
from ..simd.scalars import i64
from ..simd.span import Span, cast, clear, span_of
from ..simd.target import LANES
from ..simd.vector import Vector, ramp, splat
from .arena import round_up, take

NEAREST, BILINEAR, BICUBIC = range(3)

#: The number of samples on each side of a block that is not reduced.
ALL = 8
#: A reduced sample is stored as `128 + (level - 128) * CONTRAST`. Reduced samples overshoot 0 and 255 at sharp edges,
#: and clipping them would darken line art.
CONTRAST = 2 / 3

# A reduced layer must still have this many samples for each output pixel. With these values, mosaics of sharp photos
# stay within the documented accuracy.
_BILINEAR_MARGIN, _BICUBIC_MARGIN = 2.0, 3.0
# Smaller crops are not reduced: too many of their pixels lie in blocks that straddle the crop's edge.
_SHORTEST_SIDE = 512


class Axis(NamedTuple):
    """One axis of a resize. Output pixel `n` of `size` is centred on source coordinate `start + (n + 0.5) * scale`."""

    low: int  # Source pixels outside `range(low, high)` have no weight.
    high: int
    start: float
    scale: float
    size: int
    reversed: bool  # Whether the output is flipped along this axis.


class Filter(NamedTuple):
    """Output `n` is the sum over `t < taps` of sample `first[n] + t` times `weights[t * stride + n]`.

    Every output has the same number of taps, so that the loops over them are predictable.
    """

    first: Span
    weights: Span
    taps: int
    stride: int


@inline
def whole_axis(low: int, extent: int, size: int, reverse: bool) -> Axis:
    """The axis that resizes the `extent` source pixels from `low` on to `size` output pixels."""
    return Axis(low, low + extent, float(low), extent / size, size, reverse)


@inline
def mirrored(axis: Axis, extent: int) -> Axis:
    """The axis that gives the same outputs when the source, of `extent` pixels, is stored mirrored."""
    start = extent - (axis.start + axis.size * axis.scale)
    return Axis(extent - axis.high, extent - axis.low, start, axis.scale, axis.size, not axis.reversed)


@inline
def sample_range(axis: Axis, subsampling: int, extent: int) -> tuple[int, int]:
    """The start and stop of the samples that `axis` reads from a subsampled plane of an image `extent` pixels long."""
    if subsampling == 1:
        return axis.low, axis.high
    return max(axis.low - 1 >> 1, 0), min((axis.high >> 1) + 1, extent + 1 >> 1)


def most_taps(scale: float) -> int:
    """An upper bound on the number of taps of any filter that shrinks by `scale`."""
    return math.ceil(4 * max(scale, 1)) + 2


@routine
def make_filter(axis: Axis, subsampling: int, extent: int, interpolation: int, reverse: bool, arena: Span) -> Filter:
    """The filter for one plane. `first` counts from the start of its `sample_range`.

    For a plane at half resolution, the weights also do libjpeg's upsampling, in which a pixel is 3/4
    of its own sample and 1/4 of the next nearest. So the plane is never enlarged before it is resized.
    """
    low, high = sample_range(axis, subsampling, extent)
    stretch = 1.0 if interpolation == NEAREST else max(axis.scale, 1.0)
    support = stretch * (0.5 if interpolation == NEAREST else 1.0 if interpolation == BILINEAR else 2.0)
    pixel_taps = math.ceil(2 * support)
    taps, stride = min(pixel_taps if subsampling == 1 else pixel_taps // 2 + 2, high - low), round_up(axis.size, LANES)
    first, weights = take(arena, 4 * stride, np.int32), take(arena, 4 * taps * stride, np.float32)
    # Coordinates count from `low`, which keeps them precise in float32.
    origin = low * subsampling
    for n in range(0, stride, LANES):
        outputs = minimum(ramp(np.float32, LANES) + n, axis.size - 1)
        centres = ((axis.size - 1) - outputs if reverse else outputs) * axis.scale
        centres += axis.start - origin + 0.5 * axis.scale
        window = _Window(centres, 1 / stretch, float(axis.low - origin), float(axis.high - origin), interpolation)
        start = floor(centres + (0.5 - support))
        if subsampling == 2:
            start = floor((start - 1.0) * 0.5)
        start = minimum(maximum(start, 0.0), high - low - taps)
        store(first, n, convert(start, np.int32))
        total = splat(0, np.float32, LANES)
        for tap in range(taps):
            if subsampling == 1:
                weight = _pixel_weight(window, start + tap)
            else:
                weight = _sample_weight(window, start + tap, -low, (extent - 1 >> 1) - low)
            store(weights, tap * stride + n, weight)
            total += weight
        inverse = 1.0 / maximum(total, 1e-20)
        for tap in range(taps):
            store(weights, tap * stride + n, load(weights, tap * stride + n, LANES) * inverse)
    return Filter(first, weights, taps, stride)


class _Window(NamedTuple):
    """The interpolation kernel, placed at the centres of a vector of output pixels and cut off at `low` and `high`."""

    centres: Vector
    sharpness: float
    low: float
    high: float
    interpolation: int


@inline
def _pixel_weight(window: _Window, pixels: Vector) -> Vector:
    """The weight of each source pixel in its lane's output, before the weights are normalised."""
    distance = absolute(pixels + 0.5 - window.centres) * window.sharpness
    if window.interpolation == BILINEAR:
        weight = maximum(1.0 - distance, 0.0)
    elif window.interpolation == BICUBIC:  # Keys' kernel with a = -0.5.
        near = (distance * 1.5 - 2.5) * distance * distance + 1.0
        far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5
        weight = select(distance < 1.0, near, select(distance < 2.0, far, 0.0))
    else:
        nearest = minimum(maximum(floor(window.centres), window.low), window.high - 1)
        weight = select(pixels == nearest, splat(1, np.float32, LANES), 0.0)
    return select((pixels >= window.low) & (pixels < window.high), weight, 0.0)


@inline
def _sample_weight(window: _Window, samples: Vector, first_sample: int, last_sample: int) -> Vector:
    """The weight of each half-resolution sample: the sum of its shares in the four pixels that it contributes to.

    At the edge of the image, a sample also takes the share of its missing neighbour.
    """
    even, odd = _pixel_weight(window, samples * 2.0), _pixel_weight(window, samples * 2.0 + 1.0)
    before = select(samples == first_sample, even, _pixel_weight(window, samples * 2.0 - 1.0))
    after = select(samples == last_sample, odd, _pixel_weight(window, samples * 2.0 + 2.0))
    return (even + odd) * 3.0 + before + after


def _expansion(kept: int) -> Array:
    """The matrix that interpolates a block's eight full-resolution samples from its `kept` reduced ones."""
    frequencies = np.arange(kept)[:, None] * np.pi
    # The second factor is the damping of higher frequencies that averaging two neighbouring samples causes.
    reduced = np.cos(frequencies * (np.arange(kept) + 0.5) / kept) * np.cos(frequencies / 16)
    shares = np.linalg.solve(reduced, np.cos(frequencies * (np.arange(ALL) + 0.5) / ALL))
    return shares.astype(np.float32).ravel()


_FROM_FOUR, _FROM_TWO = _expansion(4), _expansion(2)


@inline
def samples_to_keep(down: Axis, across: Axis, interpolation: int) -> int:
    """The fewest samples on each side of an 8×8 block (2, 4 or `ALL`) that keep this resize accurate."""
    if interpolation == NEAREST or min(down.high - down.low, across.high - across.low) < _SHORTEST_SIDE:
        return ALL
    spare = min(down.scale, across.scale) / (_BILINEAR_MARGIN if interpolation == BILINEAR else _BICUBIC_MARGIN)
    return 2 if spare >= 4 else 4 if spare >= 2 else ALL


@inline
def reduced_range(low: int, high: int, kept: int) -> tuple[int, int]:
    """The start and stop of the reduced samples that cover the full-resolution samples from `low` up to `high`."""
    return (low >> 3) * kept, (high + 7 >> 3) * kept


@routine
def reduced_filter(full: Filter, low: int, high: int, kept: int, arena: Span) -> Filter:
    """Rewrite `full`, which reads the samples from `low` up to `high`, as a filter over their `reduced_range`."""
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
