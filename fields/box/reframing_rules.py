"""The kernels that repeat torchvision's IoU crop, zoom-out, scale jitter and crops on frames (`pipeline.sizes`).

Each rule changes the frames of a batch. It takes their keys, and its settings as floats.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import Key, integer, random_bits, uniform
from ...pipeline.jit.kernels import brief_kernel, inline, kernel
from ...pipeline.memory import ROW, value_span
from ...pipeline.simd.span import Span, cast, span_at
from .record import BOX, BOXES_RECORD

#: torchvision draws options until a crop is found, which may be never. After this many, the image is left whole.
_MOST_ROUNDS = 100


@brief_kernel
def adopt_by_chance(frames: Array, keys: Array, changed: Array, p: float) -> None:
    """Replace each frame with its `changed` one, with the probability `p`."""
    for sample in range(len(frames)):
        if uniform(keys[sample], 0) < p:
            frames[sample] = changed[sample]


@brief_kernel
def zoom_out(frames: Array, keys: Array, settings: Array) -> None:
    """Settings: the probability, and the range of the factor."""
    for sample in range(len(frames)):
        frame, key = frames[sample], keys[sample]
        if uniform(key, 0) < settings[0]:
            factor = settings[1] + (settings[2] - settings[1]) * uniform(key, 1)
            height, width = int(frame.height * factor), int(frame.width * factor)
            frame.offset_x += int((width - frame.width) * uniform(key, 2))
            frame.offset_y += int((height - frame.height) * uniform(key, 3))
            frame.height, frame.width = height, width


@kernel
def crop_by_overlap(frames: Array, keys: Array, settings: Array, storage_state: Array, record_offset: int) -> None:
    """Settings: the ranges of the scale and of the aspect ratio, the number of trials, and then the options.

    The frames are not resized yet. The boxes' record is at `record_offset` in each sample's row.
    """
    for sample in range(len(frames)):
        record = span_at(storage_state[sample, ROW] + record_offset, 1, BOXES_RECORD)[0]
        boxes = cast(value_span(record.data_ptr, storage_state[sample : sample + 1]), BOX)
        boxes = boxes[: min(len(boxes), np.int64(record.count))]
        for number in range(_MOST_ROUNDS if len(boxes) else 0):
            key = random_bits(keys[sample], number)
            least = settings[integer(key, 0, 5, len(settings))]
            if least >= 1 or _try_crops(frames[sample], boxes, record, least, settings, key):
                break


@inline
def _try_crops(frame: Any, boxes: Span, record: Any, least: float, settings: Array, key: Key) -> bool:
    for draw in range(1, 4 * int(settings[4]), 4):
        width = int(frame.width * (settings[0] + (settings[1] - settings[0]) * uniform(key, draw)))
        height = int(frame.height * (settings[0] + (settings[1] - settings[0]) * uniform(key, draw + 1)))
        if not (width and height and settings[2] <= width / height <= settings[3]):
            continue
        # The crop's corner in the stored image. After a zoom-out, it may lie outside that.
        left = int((frame.width - width) * uniform(key, draw + 2)) - frame.offset_x + frame.left
        top = int((frame.height - height) * uniform(key, draw + 3)) - frame.offset_y + frame.top
        if _best_overlap(frame, boxes, record, top, left, height, width) >= least:
            bottom = min(top + height, frame.top + frame.box_height)
            right = min(left + width, frame.left + frame.box_width)
            frame.top, frame.left = max(top, frame.top), max(left, frame.left)
            frame.offset_y, frame.offset_x = frame.top - top, frame.left - left
            frame.resized_height = frame.box_height = bottom - frame.top
            frame.resized_width = frame.box_width = right - frame.left
            frame.height, frame.width = height, width
            return True
    return False


@inline
def _best_overlap(frame: Any, boxes: Span, record: Any, top: int, left: int, height: int, width: int) -> float:
    """The largest intersection over union of a crop with a box whose centre is in it, or -1 if there is none."""
    best, stored_height, stored_width = -1.0, float(frame.source_height), float(frame.source_width)
    down, across = stored_height / (record.height or stored_height), stored_width / (record.width or stored_width)
    for n in range(len(boxes)):
        x0, x1 = max(boxes[n].left * across, 0.0), min(boxes[n].right * across, stored_width)
        y0, y1 = max(boxes[n].top * down, 0.0), min(boxes[n].bottom * down, stored_height)
        if (
            x0 < x1
            and y0 < y1
            and max(left, frame.left) < (x0 + x1) / 2 < min(left + width, frame.left + frame.box_width)
            and max(top, frame.top) < (y0 + y1) / 2 < min(top + height, frame.top + frame.box_height)
        ):
            shared = (min(x1, left + width) - max(x0, left)) * (min(y1, top + height) - max(y0, top))
            best = max(best, shared / ((x1 - x0) * (y1 - y0) + height * width - shared))
    return best


@brief_kernel
def resize_canvas(frames: Array, keys: Array, settings: Array) -> None:
    """Settings: two sides, and the range of a factor. If that is 0, they are the height and the width to resize to."""
    for sample in range(len(frames)):
        frame, height, width = frames[sample], int(settings[0]), int(settings[1])
        if settings[2]:
            factor = settings[2] + (settings[3] - settings[2]) * uniform(keys[sample], 0)
            factor *= min(settings[1] / frame.height, settings[0] / frame.width)
            height, width = max(int(frame.height * factor), 1), max(int(frame.width * factor), 1)
        frame.offset_y, frame.resized_height = _rescaled(frame.offset_y, frame.box_height, frame.height, height)
        frame.offset_x, frame.resized_width = _rescaled(frame.offset_x, frame.box_width, frame.width, width)
        frame.height, frame.width = height, width


@inline
def _rescaled(offset: int, extent: int, old: int, new: int) -> tuple[int, int]:
    """The place and the length of the image when its canvas is resized. Its edges are rounded to whole pixels."""
    first = min(round(offset * new / old), new - 1)
    return first, max(round((offset + extent) * new / old) - first, 1)


@brief_kernel
def crop_canvas(frames: Array, keys: Array, settings: Array) -> None:
    """Settings: the crop's height and width, and whether it is `FixedSizeCrop` and not `RandomCrop`."""
    height, width = int(settings[0]), int(settings[1])
    for sample in range(len(frames)):
        frame, key = frames[sample], keys[sample]
        spare_y, spare_x = frame.height - height, frame.width - width
        if settings[2]:
            top, left = int(max(spare_y, 0) * uniform(key, 0)), int(max(spare_x, 0) * uniform(key, 0))
        else:
            top = integer(key, 0, min(spare_y, 0), max(spare_y, 0) + 1)
            left = integer(key, 1, min(spare_x, 0), max(spare_x, 0) + 1)
        # After a zoom-out the crop could miss the image, but the decoder needs at least one pixel to draw.
        frame.offset_y = min(max(frame.offset_y - top, 1 - frame.resized_height), height - 1)
        frame.offset_x = min(max(frame.offset_x - left, 1 - frame.resized_width), width - 1)
        frame.height, frame.width = height, width
