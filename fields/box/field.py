"""`BoxField`: bounding boxes with labels."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import image_size, one_of, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.write.encoder import Malloc
from ...pipeline.interop.dtypes import is_tensor, to_array
from ...pipeline.operation import Operation
from ..base import BuiltinField, Read
from ..image.field import ImageField
from .record import BOX, BOXES_RECORD

_FORMATS = ("xyxy", "xywh", "cxcywh")
_CORNERS = ("left", "top", "right", "bottom")
# Fractions a little above 1 are common in annotations. Much larger ones are pixels that were given as fractions.
_LARGEST_FRACTION = 2.0


class BoxField(BuiltinField):
    """Any number of boxes, each with a label.

    A value is an (N, 4) array, tensor or list, or a dict with "boxes" and optionally "labels" (0 by default)
    and "canvas_size": the (height, width) that pixel coordinates refer to, which is needed if the image's field
    has a `max_resolution`. torchvision's `BoundingBoxes` bring their own format and canvas size.
    `Dataset` gives such a dict, with "xyxy" boxes.

    Args:
        format: "xyxy" (corners), "xywh" (COCO's) or "cxcywh" (YOLO's).
        normalized: Whether coordinates are fractions of the image's width and height.
    """

    type_name = "boxes"
    _needs_canvas = False

    def __init__(self, format: str = "xyxy", *, normalized: bool = False) -> None:
        self.format, self.normalized = one_of("format", format, _FORMATS), normalized

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return BOXES_RECORD

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        parts = value if isinstance(value, Mapping) else {"boxes": value}
        if "boxes" not in parts:
            raise UsageError(f"a dict of boxes needs the key 'boxes', but has {list(parts)}")
        given, canvas = parts["boxes"], (1, 1) if self.normalized else (0, 0)
        size = parts.get("canvas_size", getattr(given, "canvas_size", None))
        if size is not None and not self.normalized:
            canvas = image_size("canvas_size", size)
            whole_number("canvas_size", max(canvas), 1, 2**32 - 1)
        corners = self._corners(given)
        if self._needs_canvas and len(corners) and not any(canvas):
            raise UsageError(
                "the image's field has a max_resolution, so boxes in pixels must say which size they refer to. "
                "Give {'boxes': ..., 'canvas_size': (height, width)}, or fractions with normalized=True"
            )
        boxes = np.zeros(len(corners), BOX)
        for name, column in zip(_CORNERS, corners.T, strict=True):
            boxes[name] = column
        if parts.get("labels") is not None:
            boxes["label"] = _labels(parts["labels"], len(boxes))
        pointer, buffer = malloc(boxes.nbytes)
        buffer[:] = boxes.view(np.uint8)
        destination[0] = pointer, len(boxes), *canvas

    def decode(self, record: Any, read: Read) -> Any:
        data, canvas = read(record["data_ptr"]), (int(record["height"]), int(record["width"]))
        if len(data) != int(record["count"]) * BOX.itemsize:
            raise CorruptDatasetError("the boxes' data does not fit their number")
        boxes = data.view(BOX)
        return {
            "boxes": np.stack([boxes[name] for name in _CORNERS], axis=1),
            "labels": boxes["label"].astype(np.int64),
            "canvas_size": canvas if all(canvas) else None,
        }

    def get_decoder_class(self) -> type[Operation]:
        from .decoders import BoxDecoder

        return BoxDecoder

    def _beside(self, fields: Iterable[Any]) -> BoxField:
        """The writer calls this to get a copy of the field that knows whether the sample's image may be shrunk."""
        field = copy.copy(self)
        field._needs_canvas = any(isinstance(other, ImageField) and other.max_resolution for other in fields)
        return field

    def _corners(self, given: Any) -> Array:
        layout = one_of("format", getattr(getattr(given, "format", None), "name", self.format).lower(), _FORMATS)
        values = _numbers("boxes", given)
        if values.size and (values.ndim != 2 or values.shape[1] != 4):
            raise UsageError(
                f"boxes have the shape (N, 4), not {values.shape}. Labels go apart: {{'boxes': ..., 'labels': ...}}"
            )
        values = values.reshape(-1, 4).astype(np.float64)
        if not (np.abs(values) < 2.0**31).all():
            raise UsageError(f"coordinates must be finite and below 2**31, but one is {np.abs(values).max()}")
        first, second = values[:, :2], values[:, 2:]
        start = first - second / 2 if layout == "cxcywh" else first
        corners = values if layout == "xyxy" else np.hstack([start, start + second])
        for number in np.flatnonzero((corners[:, 2:] < corners[:, :2]).any(axis=1))[:1]:
            raise UsageError(
                f"box {number}, {values[number].tolist()}, has a negative size in the format {layout!r}. "
                "Correct it, or give BoxField the right format"
            )
        if self.normalized and np.abs(corners).max(initial=0) > _LARGEST_FRACTION:
            raise UsageError(f"normalized boxes hold fractions, not {np.abs(values).max()}. Use normalized=False")
        return corners


def _numbers(name: str, value: Any) -> Array:
    try:
        array = to_array(value.detach().cpu() if is_tensor(value) else value)
    except ValueError:
        raise UsageError(f"{name} must be numbers in rows of one length") from None
    if array.dtype.kind not in "iuf":
        raise UsageError(f"{name} must be numbers, not {array.dtype if array.ndim else type(value).__name__}")
    return array


def _labels(value: Any, count: int) -> Array:
    labels = _numbers("labels", value)
    if labels.shape != (count,):
        raise UsageError(f"there are {count} boxes, but labels has the shape {labels.shape}")
    wrong = labels[~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))]
    if len(wrong):
        raise UsageError(f"labels must be whole numbers from 0 to 2**31 - 1, not {wrong[0]}")
    return labels
