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
from ..simd.lanewise import absolute, convert, floor, maximum, minimum, rint, select
from ..simd.loops import keep_rolled
from ..simd.scalars import i64
from ..simd.span import Span, cast, clear, span_of
from ..simd.vector import Vector, ramp, splat
from .arena import round_up, take

NEAREST, BILINEAR, BICUBIC = range(3)

#: A weight of one, in fixed point.
ONE = 1 << 14
#: Filters are padded to a multiple of this many outputs, so that later steps can work on whole vectors.
PADDING = 32
#: In fixed point, each weight and each product is rounded. With more taps than this, the errors could add up to a tenth
#: of a level, so longer filters keep their weights as floats.
MOST_FIXED_TAPS = 64
# The weights of this many outputs are computed together.
_OUTPUTS = 16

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
    # Only nearest-neighbour sampling needs the rest, to break ties as Pillow does. See `_nearest_centres`.
    box_start: int  # The first source pixel of the crop, in the upright image.
    skipped: int  # The number of outputs before the first that is computed.
    mirrored_in: int  # The source's extent if it is stored mirrored, and otherwise 0.


class Filter(NamedTuple):
    """Output `n` is the sum over `t < taps` of sample `start + first[n] + t` times `weights[t * stride + n]`.

    Every output has the same number of taps, so that the loops over them are predictable. Each weight is an int32 that
    holds the same int16 twice, because x86 can copy 32 bits from memory to all lanes of a vector without a shuffle, but
    not 16. While a filter is being made, and if it has more than `MOST_FIXED_TAPS`, they are float32 instead.
    """

    start: int
    length: int  # The number of samples from `start` on that the filter may read.
    first: Span
    weights: Span
    taps: int
    stride: int


@inline
def whole_axis(low: int, extent: int, size: int, reverse: bool) -> Axis:
    """The axis that resizes the `extent` source pixels from `low` on to `size` output pixels."""
    return Axis(low, low + extent, float(low), extent / size, size, reverse, low, 0, 0)


@inline
def mirrored(axis: Axis, extent: int) -> Axis:
    """The axis that gives the same outputs when the source, of `extent` pixels, is stored mirrored."""
    start = extent - (axis.start + axis.size * axis.scale)
    low, high = extent - axis.high, extent - axis.low
    return Axis(low, high, start, axis.scale, axis.size, not axis.reversed, axis.box_start, axis.skipped, extent)


@inline
def sample_range(axis: Axis, subsampling: int, extent: int) -> tuple[int, int]:
    """The start and stop of the samples that `axis` reads from a subsampled plane of an image `extent` pixels long."""
    if subsampling == 2:  # Interpolation reaches the neighbouring samples.
        return max(axis.low - 1 >> 1, 0), min((axis.high >> 1) + 1, extent + 1 >> 1)
    return axis.low // subsampling, (axis.high + subsampling - 1) // subsampling


@inline
def is_unscaled(axis: Axis) -> bool:
    """Whether each output is one source pixel, whatever the interpolation."""
    return axis.scale == 1 and axis.start == int(axis.start)


def most_taps(scale: float) -> int:
    """An upper bound on the number of taps of any filter that shrinks by `scale`."""
    return math.ceil(4 * max(scale, 1)) + 2


@routine
def make_filter(
    axis: Axis, extent: int, subsampling: int, smooth: bool, kept: int, interpolation: int, reverse: bool, arena: Span
) -> Filter:
    """Return the filter for one axis of a layer, in an image that is `extent` pixels long.

    The weights of a subsampled layer include libjpeg's upsampling, so the layer is never enlarged first. If `smooth`, a
    pixel at half resolution is 3/4 of its own sample and 1/4 of the next nearest. Otherwise it is its own sample.
    """
    method, reach = NEAREST if is_unscaled(axis) else interpolation, int(smooth and subsampling == 2)
    floats = _float_filter(axis, extent, subsampling, reach, method, reverse, arena)
    if kept < ALL:
        floats = _reduced_filter(floats, kept, arena)
    # Each of the two axes undoes half of a reduced layer's loss of contrast.
    return _normalised(floats, ONE * (CONTRAST**-0.5 if kept < ALL else 1.0))


@routine
def make_float_filter(axis: Axis, extent: int, interpolation: int, arena: Span) -> Filter:
    """Like `make_filter` for an image of more than 8 bits, whose weights must stay float32."""
    method = NEAREST if is_unscaled(axis) else interpolation
    floats = _float_filter(axis, extent, 1, 0, method, axis.reversed, arena)
    for n in range(0, floats.stride, _OUTPUTS):
        whole = splat(0, np.float32, _OUTPUTS)
        for at in range(n, len(floats.weights), floats.stride):
            keep_rolled()
            whole += load(floats.weights, at, _OUTPUTS)
        for at in range(n, len(floats.weights), floats.stride):
            keep_rolled()
            store(floats.weights, at, load(floats.weights, at, _OUTPUTS) / maximum(whole, 1e-20))
    return floats


@inline
def _float_filter(
    axis: Axis, extent: int, subsampling: int, reach: int, interpolation: int, reverse: bool, arena: Span
) -> Filter:
    """The weights before they are normalised. A sample contributes to its own pixels and to `reach` on either side."""
    low, high = sample_range(axis, subsampling, extent)
    stretch = 1.0 if interpolation == NEAREST else max(axis.scale, 1.0)
    support = stretch * (0.5 if interpolation == NEAREST else 1.0 if interpolation == BILINEAR else 2.0)
    taps = min((math.ceil(2 * support) + 2 * reach + subsampling - 2) // subsampling + 1, high - low)
    stride = round_up(axis.size, PADDING)
    first, weights = take(arena, 4 * stride, np.int32), take(arena, 4 * taps * stride, np.float32)
    # Coordinates count from sample `low`, which keeps them precise in float32.
    origin = low * subsampling
    last_pixel = (extent + subsampling - 1) // subsampling * subsampling - 1 - origin
    # For nearest-neighbour sampling, `first` holds the centres for now. The loop reads each before overwriting it.
    has_ties, nearest = interpolation == NEAREST and not is_unscaled(axis), cast(first, np.float32)
    if has_ties:
        _nearest_centres(axis, reverse, origin, nearest)
    for n in range(0, stride, _OUTPUTS):
        outputs = minimum(ramp(np.float32, _OUTPUTS) + n, axis.size - 1)
        centres = ((axis.size - 1) - outputs if reverse else outputs) * axis.scale
        centres += axis.start - origin + 0.5 * axis.scale
        if has_ties:
            centres = load(nearest, n, _OUTPUTS)
        window = _Window(centres, 1 / stretch, float(axis.low - origin), float(axis.high - origin), interpolation)
        start = floor((floor(centres + (0.5 - support)) + (0.5 - reach)) * (1 / subsampling))
        start = minimum(maximum(start, 0.0), high - low - taps)
        store(first, n, convert(start, np.int32))
        # Go through the pixels once. A sample's weight is complete when the last pixel that it reaches has been seen.
        own = third_last = second_last = last = splat(0, np.float32, _OUTPUTS)
        tap = 0
        for offset in range(-reach, taps * subsampling + reach):
            keep_rolled()
            # At the edge of the image, a sample also takes the share of its missing neighbour.
            weight = _pixel_weight(window, minimum(maximum(start * subsampling + offset, -origin), last_pixel))
            own += weight
            if offset == (tap + 1) * subsampling - 1 + reach:
                store(weights, tap * stride + n, third_last + (second_last + last) * 3.0 + weight if reach else own)
                own, tap = splat(0, np.float32, _OUTPUTS), tap + 1
            third_last, second_last, last = second_last, last, weight
    return Filter(low, high - low, first, weights, taps, stride)


@inline
def _nearest_centres(axis: Axis, reverse: bool, origin: int, centres: Span) -> None:
    """Fill `centres` with the centre of each output's nearest source pixel, counted from pixel `origin`.

    An output often lies exactly between two source pixels: from 256 to 224, every seventh does. Pillow finds positions
    by adding the scale again and again, and the rounding errors of that sum decide such ties. So the same sum is used.
    """
    position = 0.5 * axis.scale
    for _ in range(axis.skipped):
        keep_rolled()
        position += axis.scale
    for n in range(axis.size):
        keep_rolled()
        centre = axis.box_start + int(position) + 0.5
        place = axis.size - 1 - n if reverse != (axis.mirrored_in > 0) else n
        centres[place] = (axis.mirrored_in - centre if axis.mirrored_in else centre) - origin
        position += axis.scale
    for n in range(axis.size, len(centres)):
        keep_rolled()
        centres[n] = centres[axis.size - 1]


@inline
def _normalised(floats: Filter, total: float) -> Filter:
    """Scale the weights in place, so that those of each output pixel add up to `total`.

    Up to `MOST_FIXED_TAPS` taps, they also become integers. Their running sum is rounded, and not each weight, so
    the errors do not accumulate and a flat area keeps its level.
    """
    start, length, first, weights, taps, stride = floats
    pairs = cast(weights, np.int32)
    for n in range(0, stride, _OUTPUTS):
        whole = running = splat(0, np.float32, _OUTPUTS)
        for tap in range(taps):
            keep_rolled()
            whole += load(weights, tap * stride + n, _OUTPUTS)
        factor, before = total / maximum(whole, 1e-20), splat(0, np.int32, _OUTPUTS)
        for tap in range(taps):
            keep_rolled()
            weight = load(weights, tap * stride + n, _OUTPUTS) * factor
            if taps > MOST_FIXED_TAPS:
                store(weights, tap * stride + n, weight)
                continue
            running += weight
            rounded = convert(rint(running), np.int32)
            store(pairs, tap * stride + n, (rounded - before & 0xFFFF) | rounded - before << 16)
            before = rounded
    return Filter(start, length, first, pairs, taps, stride)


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
        weight = select(pixels == nearest, splat(1, np.float32, _OUTPUTS), 0.0)
    return select((pixels >= window.low) & (pixels < window.high), weight, 0.0)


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


@routine
def _reduced_filter(full: Filter, kept: int, arena: Span) -> Filter:
    """Rewrite `full` as a filter over the reduced samples of the blocks that it reads."""
    start, stop = (full.start >> 3) * kept, (full.start + full.length + 7 >> 3) * kept
    taps, stride = min(((full.taps + 6 >> 3) + 1) * kept, stop - start), full.stride
    first, weights = take(arena, 4 * stride, np.int32), take(arena, 4 * taps * stride, np.float32)
    shares = span_of(_FROM_FOUR) if kept == 4 else span_of(_FROM_TWO)
    clear(cast(weights, np.uint8))
    for n in range(stride):
        position = (full.start & 7) + i64(full.first[n])
        first[n] = min((position >> 3) * kept, stop - start - taps)
        for tap in range(full.taps):
            weight, block = full.weights[tap * stride + n], (position >> 3) * kept - first[n]
            for sample in range(kept):
                keep_rolled()
                weights[(block + sample) * stride + n] += weight * shares[sample * ALL + (position & 7)]
            position += 1
    return Filter(start, stop - start, first, weights, taps, stride)
