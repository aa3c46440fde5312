"""The kernels that choose each sample's frame (`pipeline.sizes`): the box of the image to keep, and its size.

A frame starts as the whole image, unresized. Each rule takes the frames of a batch, their random keys, and an array of
integers with its settings.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.imaging.frames import centred
from ...pipeline.jit.draws import Key, integer
from ...pipeline.jit.kernels import brief_kernel, inline
from ...pipeline.memory import ROW
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import span_at

#: What a kernel that looks for a faulty sample returns if there is none.
NONE_FOUND = -1
# SigLIP 2's processor searches for its scale to this precision, from a tenth of it up to the largest scale.
_SCALE_PRECISION, _LARGEST_SCALE = 1e-5, 100.0

_centred = inline(centred)


@brief_kernel
def start_frames(frames: Array, storage_state: Array, size_offset: int, tallest: int, widest: int) -> int:
    """Make each frame the whole image, whose size is in its row. Returns the first sample with an impossible size."""
    for sample in range(len(frames)):
        frame, size = frames[sample], span_at(storage_state[sample, ROW] + size_offset, 2, np.uint32)
        height, width = i64(size[0]), i64(size[1])
        if not (0 < height <= tallest and 0 < width <= widest):
            return sample
        frame.source_height, frame.source_width, frame.box_height, frame.box_width = height, width, height, width
        frame.top = frame.left = frame.offset_y = frame.offset_x = 0
        _resize_to(frame, height, width)
    return NONE_FOUND


@brief_kernel
def finish_frames(frames: Array, multiple_of: int, tallest: int, widest: int) -> int:
    """Work out the batch's size. Returns the first sample whose frame would lead outside its image or its memory."""
    height = width = 0
    for sample in range(len(frames)):
        frame = frames[sample]
        if not (
            0 <= frame.top < frame.source_height
            and 0 < frame.box_height <= frame.source_height - frame.top
            and 0 <= frame.left < frame.source_width
            and 0 < frame.box_width <= frame.source_width - frame.left
            and 0 < frame.height <= tallest
            and 0 < frame.width <= widest
        ):
            return sample
        height, width = max(height, frame.height), max(width, frame.width)
    height, width = height + -height % multiple_of, width + -width % multiple_of
    for sample in range(len(frames)):
        frame = frames[sample]
        frame.area = frame.height * frame.width
        frame.batch_height, frame.batch_width, frame.batch_area = height, width, height * width
    return NONE_FOUND


@inline
def _resize_to(frame: Any, height: int, width: int) -> None:
    frame.resized_height, frame.resized_width, frame.height, frame.width = height, width, height, width


@brief_kernel
def crop_at_random(frames: Array, keys: Array, settings: Array) -> None:
    """Settings: the crop's height and width, the shorter side to resize to first or 0, and whether to be central.

    A side that is too short for the crop lands between borders.
    """
    height, width, shorter_side = settings[0], settings[1], settings[2]
    for sample in range(len(frames)):
        frame = frames[sample]
        if shorter_side:
            short = min(frame.box_height, frame.box_width)
            _resize_to(frame, shorter_side * frame.box_height // short, shorter_side * frame.box_width // short)
        _place(frame, height, width, keys[sample], not settings[3])
        if not shorter_side:  # What is cut off need not be decoded, not even as a margin for the filter.
            frame.top, frame.offset_y = max(-frame.offset_y, 0), max(frame.offset_y, 0)
            frame.left, frame.offset_x = max(-frame.offset_x, 0), max(frame.offset_x, 0)
            frame.resized_height = frame.box_height = min(frame.box_height, height)
            frame.resized_width = frame.box_width = min(frame.box_width, width)


@inline
def _place(frame: Any, height: int, width: int, key: Key, is_random: bool) -> None:
    """Put the resized box on an output of this size: in the centre, or wherever one of the two covers the other."""
    frame.height, frame.width = height, width
    down, across = height - frame.resized_height, width - frame.resized_width
    if is_random:
        frame.offset_y = integer(key, 0, min(down, 0), max(down, 0) + 1)
        frame.offset_x = integer(key, 1, min(across, 0), max(across, 0) + 1)
    else:
        frame.offset_y, frame.offset_x = _centred(frame.resized_height, height), _centred(frame.resized_width, width)


@brief_kernel
def resize_shortest_side(frames: Array, keys: Array, settings: Array) -> None:
    """Settings: the limit of the longer side or 0, then the choices for the shorter. It rounds as DETR's processor."""
    for sample in range(len(frames)):
        frame, limit = frames[sample], settings[0]
        short, long = min(frame.box_height, frame.box_width), max(frame.box_height, frame.box_width)
        size = settings[integer(keys[sample], 0, 1, len(settings))]
        exact = float(size)
        if limit and long / short * size > limit:
            exact = limit * float(short) / long
            size = max(round(exact), 1)
        other = long if size == short else max(int(exact * long / short), 1)
        # Where the shorter side rounds to what it was, the processor would leave the longer one over the limit.
        other = min(other, limit) if limit else other
        if frame.box_width < frame.box_height:
            _resize_to(frame, other, size)
        else:
            _resize_to(frame, size, other)


@brief_kernel
def fit_and_crop(frames: Array, keys: Array, settings: Array) -> None:
    """Resize each image, at its own aspect ratio, until it just covers a box or just fits inside it. Then crop it.

    Settings: the crop's height and width, the box's, whether to fit inside, and whether the crop is at a random place.
    """
    for sample in range(len(frames)):
        frame = frames[sample]
        down, across = frame.box_height / settings[2], frame.box_width / settings[3]
        shrinking = max(down, across) if settings[4] else min(down, across)
        frame.resized_height = max(round(frame.box_height / shrinking), 1)
        frame.resized_width = max(round(frame.box_width / shrinking), 1)
        _place(frame, settings[0], settings[1], keys[sample], settings[5] != 0)


@brief_kernel
def fit_patches(frames: Array, keys: Array, settings: Array) -> None:
    """Settings: a patch's side, and the most patches. It finds the largest scale at which the image needs no more."""
    side, most = settings[0], settings[1]
    for sample in range(len(frames)):
        frame, low, high = frames[sample], _SCALE_PRECISION / 10, _LARGEST_SCALE
        while high - low >= _SCALE_PRECISION:
            scale = (low + high) / 2
            if float(_patches(frame.box_height, scale, side)) * _patches(frame.box_width, scale, side) <= most:
                low = scale
            else:
                high = scale
        rows = min(_patches(frame.box_height, low, side), most)
        _resize_to(frame, rows * side, min(_patches(frame.box_width, low, side), most // rows) * side)


@inline
def _patches(pixels: int, scale: float, side: int) -> int:
    return max(math.ceil(pixels * scale / side), 1)
