"""What the fields of boxes and of keypoints share: coordinates on a canvas that is stretched over the image."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from ...dataset_format.common.arguments import image_size, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...pipeline.interop.dtypes import is_tensor, to_array
from ..base import BuiltinField
from ..image.field import ImageField
from ..image.losses import note_canvas
from .record import BOXES_RECORD

#: Fractions a little above 1 are common in annotations. Much larger ones are pixels that were given as fractions.
LARGEST_FRACTION = 2.0


class CoordinateField(BuiltinField):
    """A field with any number of objects in each sample, which are placed by their coordinates."""

    #: Whether the coordinates that it is given are fractions of the image's width and height.
    normalized: bool
    _needs_canvas = False

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return BOXES_RECORD

    def _beside(self, fields: Iterable[Any]) -> Self:
        """The writer calls this to get a copy of the field that knows whether the sample's image may be shrunk."""
        field = copy.copy(self)
        field._needs_canvas = any(isinstance(other, ImageField) and other.max_resolution for other in fields)
        return field

    def _canvas(self, parts: Mapping[str, Any], key: str, count: int) -> tuple[int, int]:
        """The height and width to record for the `count` objects in `parts[key]`."""
        if self.normalized:
            return 1, 1
        size = parts.get("canvas_size", getattr(parts[key], "canvas_size", None))
        if size is not None:
            canvas = image_size("canvas_size", size)
            whole_number("canvas_size", max(canvas), 1, 2**32 - 1)
            if count:
                note_canvas(canvas[::-1])
            return canvas
        if self._needs_canvas and count:
            raise UsageError(
                f"the image's field has a max_resolution, so {key} in pixels must say which size they refer to. "
                f"Give {{{key!r}: ..., 'canvas_size': (height, width)}}, or fractions with normalized=True"
            )
        return 0, 0


def parts_of(value: Any, key: str) -> Mapping[str, Any]:
    """A value as a dict that has its coordinates under `key`."""
    parts = value if isinstance(value, Mapping) else {key: value}
    if key not in parts:
        raise UsageError(f"a dict of {key} needs the key {key!r}, but has {list(parts)}")
    return parts


def canvas_of(record: Any) -> tuple[int, int] | None:
    """The `canvas_size` that `Dataset` gives."""
    canvas = int(record["height"]), int(record["width"])
    return canvas if all(canvas) else None


def check_coordinates(values: Array) -> None:
    if not (np.abs(values) < 2.0**31).all():
        raise UsageError(f"coordinates must be finite and below 2**31, but one is {np.abs(values).max()}")


def as_numbers(name: str, value: Any, kinds: str = "iuf") -> Array:
    try:
        array = to_array(value.detach().cpu() if is_tensor(value) else value)
    except ValueError:
        raise UsageError(f"{name} must be numbers in rows of one length") from None
    if array.dtype.kind not in kinds:
        raise UsageError(f"{name} must be numbers, not {array.dtype if array.ndim else type(value).__name__}")
    return array
