"""`BoxField`: bounding boxes with labels and other attributes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...dataset_format.common.account import Remark, report
from ...dataset_format.common.arguments import one_of
from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.write.encoder import Malloc
from ...pipeline.interop.dtypes import dtype_name
from ...pipeline.operation import Operation
from ..base import Read
from .coordinates import LARGEST_FRACTION, CoordinateField, as_numbers, canvas_of, check_coordinates, parts_of
from .record import AREA, BOX

_FORMATS = ("xyxy", "xywh", "cxcywh")
_CORNERS = ("left", "top", "right", "bottom")
_OWN_KEYS = ("boxes", "labels", "canvas_size")
_FLOATS = ("float32", "float64")
_ATTRIBUTE_TYPES = ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", *_FLOATS)


class BoxField(CoordinateField):
    """Any number of boxes, each with a label and any other attributes.

    A value is an (N, 4) array, tensor or list, or a dict with "boxes" and optionally "labels" (0 by default)
    and "canvas_size": the (height, width) that pixel coordinates refer to, which is needed if the image's field
    has a `max_resolution`. torchvision's `BoundingBoxes` bring their own format and canvas size.
    `Dataset` gives such a dict, with "xyxy" boxes.

    Args:
        format: "xyxy" (corners), "xywh" (COCO's) or "cxcywh" (YOLO's).
        normalized: Whether coordinates are fractions of the image's width and height.
        attributes: The name and dtype of each other number that a box has, such as
            `{"iscrowd": "bool", "area": "float32"}`. A value's dict then has N numbers under each name. "area" is in
            the square of the coordinates' unit, and is scaled with the image.
    """

    type_name = "boxes"

    def __init__(
        self, format: str = "xyxy", *, normalized: bool = False, attributes: Mapping[str, Any] | None = None
    ) -> None:
        self.format, self.normalized = one_of("format", format, _FORMATS), normalized
        if not isinstance(attributes, Mapping | None):
            raise UsageError(f"attributes must map names to dtypes, as {{'iscrowd': 'bool'}} does, not {attributes!r}")
        self.attributes = {name: _attribute_type(name, dtype) for name, dtype in (attributes or {}).items()}

    def parameters(self) -> dict[str, Any]:
        return {"attributes": [list(pair) for pair in self.attributes.items()]} if self.attributes else {}

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> BoxField:
        arguments: dict[str, Any] = parameters | {"attributes": dict(parameters.get("attributes", ()))}
        return cls(**arguments)

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        parts = parts_of(value, "boxes")
        for key in parts:
            if key not in _OWN_KEYS and key not in self.attributes:
                _report_unstored(key)
        corners = self._corners(parts["boxes"])
        canvas = self._canvas(parts, "boxes", len(corners))
        boxes = np.zeros(len(corners), BOX)
        for name, column in zip(_CORNERS, corners.T, strict=True):
            boxes[name] = column
        if parts.get("labels") is not None:
            boxes["label"] = _labels(parts["labels"], len(boxes))
        columns = [boxes, *(_attribute(parts, name, dtype, len(boxes)) for name, dtype in self.attributes.items())]
        pointer, buffer = malloc(len(boxes) * self._bytes_per_box())
        buffer[:] = np.concatenate([column.view(np.uint8) for column in columns])
        destination[0] = pointer, len(boxes), *canvas

    def decode(self, record: Any, read: Read) -> Any:
        data, count = read(record["data_ptr"]), int(record["count"])
        if len(data) != count * self._bytes_per_box():
            raise CorruptDatasetError("the boxes' data does not fit their number")
        boxes = data[: count * BOX.itemsize].view(BOX)
        value = {
            "boxes": np.stack([boxes[name] for name in _CORNERS], axis=1),
            "labels": boxes["label"].astype(np.int64),
            "canvas_size": canvas_of(record),
        }
        for name, dtype in self.attributes.items():
            column = data[count * self._bytes_per_box(before=name) :][: count * np.dtype(dtype).itemsize]
            value[name] = column != 0 if dtype == "bool" else column.copy().view(dtype)
        return value

    def get_decoder_class(self) -> type[Operation]:
        from .decoders import BoxDecoder

        return BoxDecoder

    def _bytes_per_box(self, before: str | None = None) -> int:
        """The bytes of a box and all its attributes, or only of those that are stored before a given one."""
        names = list(self.attributes)
        names = names if before is None else names[: names.index(before)]
        return BOX.itemsize + sum(np.dtype(self.attributes[name]).itemsize for name in names)

    def _corners(self, given: Any) -> Array:
        layout = one_of("format", getattr(getattr(given, "format", None), "name", self.format).lower(), _FORMATS)
        values = as_numbers("boxes", given)
        if values.size and (values.ndim != 2 or values.shape[1] != 4):
            raise UsageError(
                f"boxes have the shape (N, 4), not {values.shape}. Labels go apart: {{'boxes': ..., 'labels': ...}}"
            )
        values = values.reshape(-1, 4).astype(np.float64)
        check_coordinates(values)
        first, second = values[:, :2], values[:, 2:]
        start = first - second / 2 if layout == "cxcywh" else first
        corners = values if layout == "xyxy" else np.hstack([start, start + second])
        for number in np.flatnonzero((corners[:, 2:] < corners[:, :2]).any(axis=1))[:1]:
            raise UsageError(
                f"box {number}, {values[number].tolist()}, has a negative size in the format {layout!r}. "
                "Correct it, or give BoxField the right format"
            )
        if self.normalized and np.abs(corners).max(initial=0) > LARGEST_FRACTION:
            raise UsageError(f"normalized boxes hold fractions, not {np.abs(values).max()}. Use normalized=False")
        return corners


def _report_unstored(key: Any) -> None:
    cure = (
        f"If it holds a number for each box, BoxField(attributes={{{key!r}: dtype}}) stores it. Otherwise leave it out"
    )
    report(Remark("warning", f"dicts of boxes whose {key!r} is not stored", cure, cure))


def _attribute_type(name: Any, dtype: Any) -> str:
    if not isinstance(name, str) or name in _OWN_KEYS:
        raise UsageError(f"an attribute's name must be text other than {', '.join(map(repr, _OWN_KEYS))}, not {name!r}")
    given = dtype if isinstance(dtype, str) else dtype_name(dtype)
    return str(one_of(f"the dtype of {name!r}", given, _FLOATS if name == AREA else _ATTRIBUTE_TYPES))


def _attribute(parts: Mapping[str, Any], name: str, dtype: str, count: int) -> Array:
    if count and parts.get(name) is None:
        raise UsageError(f"the field has the attribute {name!r}, so give {{'boxes': ..., {name!r}: ...}}")
    given = as_numbers(name, [] if parts.get(name) is None else parts[name], "biuf")
    if given.shape != (count,):
        raise UsageError(f"there are {count} boxes, but {name} has the shape {given.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        column = given.astype(dtype)
    wrong = given[np.isinf(column) & ~np.isinf(given) if dtype in _FLOATS else column != given]
    if len(wrong):
        raise UsageError(f"{name} is stored as {dtype}, which cannot hold {wrong[0]}. Give the attribute a wider dtype")
    return column


def _labels(value: Any, count: int) -> Array:
    labels = as_numbers("labels", value)
    if labels.shape != (count,):
        raise UsageError(f"there are {count} boxes, but labels has the shape {labels.shape}")
    wrong = labels[~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))]
    if len(wrong):
        raise UsageError(f"labels must be whole numbers from 0 to 2**31 - 1, not {wrong[0]}")
    return labels
