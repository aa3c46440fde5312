"""What COCO, YOLO and Pascal VOC share: a source of images with objects, which checks the objects against the image.

Each format reads its files into an `Annotation` for each image. That happens before anything is written, so most faults
are found at once. What depends on the image's size is left to the workers, which open the image anyway.
"""

from __future__ import annotations

import pickle
from abc import abstractmethod
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....dataset_format.common.account import Remark, report
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.memory import Array
from ....fields.base import Field
from ....fields.box.field import BoxField
from ....fields.image import pillow
from ....fields.image.arrays import size_and_orientation
from ....fields.mask.instance_field import InstanceMaskField
from ..base import IndexedSource, SourceOptions, Unreadable
from ..names import Names
from ..tables import columns
from .outlines import OutlineMasks

#: Annotation tools round coordinates, so a box may reach this many pixels past the image without a remark.
_SLACK = 1.0

_OUTSIDE = Remark("warning", "boxes that reach outside their image, which the loader clips")
_TINY = Remark("warning", "boxes with less than a pixel of width or height in their image, which load as not valid")
_REVERSED = Remark("warning", "boxes of negative width or height, whose corners were exchanged")
_HIDDEN = Remark("warning", "labelled keypoints outside their image, which load as not labelled")
_NO_OUTLINE = Remark("warning", "objects without an outline, which get an empty instance mask")
_SCALED = Remark("warning", "images that were resized after they were annotated, whose annotations were scaled to fit")
_TURNED = Remark(
    "warning",
    "images that their EXIF data turns or mirrors, whose annotations are taken to fit the upright photo",
    "If the annotations were made without regard to EXIF, pass --no-orientation",
)
_DROPPED = Remark("ignored", "fields that were to be dropped")


@dataclass
class Annotation:
    """What is known of one image. Row n of the boxes, attributes, outlines and keypoints is one object."""

    #: The (height, width) that the coordinates refer to, if the file says so.
    size: tuple[int, int] | None = None
    #: Each object's left, top, right and bottom.
    boxes: Sequence[Sequence[float]] = ()
    labels: Sequence[int] = ()
    attributes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: Each object's outline in one of the forms that `OutlineMasks` takes.
    outlines: Sequence[Any] = ()
    #: x, y and visibility, in the shape (objects, keypoints, 3).
    keypoints: Array | None = None
    #: The values of all other fields, by name.
    values: dict[str, Any] = field(default_factory=dict)


class Pickles:
    """A list of values in one buffer, which forked workers can read without each getting a copy. See `Names`."""

    def __init__(self) -> None:
        self._data, self._bounds = bytearray(), array("q", [0])

    def append(self, value: Any) -> int:
        """Return the value's index."""
        self._data += pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self._bounds.append(len(self._data))
        return len(self._bounds) - 2

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self._data[self._bounds[index] : self._bounds[index + 1]])


class AnnotatedImages(IndexedSource):
    """A subclass appends to `_keys`, notes bad samples in `_problems`, adds its fields, and then calls `_finish`."""

    #: Whether coordinates are fractions of the image's width and height.
    _is_normalized = False

    def __init__(self, options: SourceOptions) -> None:
        super().__init__({"image": options.image_field()})
        self._options = options
        self.keys = self._keys = Names()
        #: What is wrong with each sample that is known to be bad, by its index.
        self._problems: dict[int, str] = {}

    @abstractmethod
    def _read_image(self, index: int) -> bytes: ...

    @abstractmethod
    def _annotation(self, index: int) -> Annotation: ...

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        if index in self._problems:
            raise UsageError(self._problems[index])
        annotation, image = self._annotation(index), self._read_image(index)
        values = annotation.values | {"image": image}
        if "boxes" in self.fields or "instances" in self.fields or "keypoints" in self.fields:
            values = self._objects(annotation, self._size_of(image, annotation)) | values
        return tuple(values[name] for name in self.fields)

    def _add_object_fields(self, attributes: Mapping[str, str], has_outlines: bool, keypoints: Field | None) -> None:
        self.fields["boxes"] = BoxField(attributes=attributes)
        if has_outlines:
            self.fields["instances"] = InstanceMaskField(max_resolution=self._options.max_resolution)
        if keypoints is not None:
            self.fields["keypoints"] = keypoints

    def _finish(self, name: object, other_columns: Collection[str] = ()) -> None:
        """Apply `--column`, and stop at a bad sample unless it is to be skipped."""
        options, optional = self._options, list(self.fields)[1:]
        columns.check_forced_types(list(dict.fromkeys([*optional, *other_columns])), options, name)
        for column in optional:
            if (kind := columns.forced_type(column, options)) == "drop":
                del self.fields[column]
                self.account.add(_DROPPED, column)
            elif kind is not None and column not in other_columns:
                raise UsageError(f"--column can drop the field '{column}', but cannot give it another type")
        self.columns = {column: column for column in self.fields}
        bad = [Unreadable(self._keys[index], cause) for index, cause in sorted(self._problems.items())]
        bad += self.unreadable
        if bad and not options.skip_bad:
            rest = f" (one of {len(bad):,} bad samples)" if len(bad) > 1 else ""
            raise bad[0]._replace(cause=bad[0].cause + rest).as_error(len(self._problems) < len(self))

    def _size_of(self, image: bytes, annotation: Annotation) -> tuple[int, int]:
        """The (height, width) that the image is stored for. It is checked against the size in the annotation."""
        (saved_size, orientation), applies = size_and_orientation(image), self._options.apply_orientation
        as_saved, upright = (pillow.upright_size(saved_size, turn) for turn in (1, orientation))
        size, other = (upright, as_saved) if applies else (as_saved, upright)
        stated = annotation.size
        if not len(annotation.boxes):
            return size
        if stated is not None and stated != size:
            sizes = f"the image is {size[1]}x{size[0]}, but its annotation is for {stated[1]}x{stated[0]}"
            if _have_one_aspect(stated, size):
                report(_SCALED)
            elif not _have_one_aspect(stated, other):
                raise UsageError(f"{sizes}. Correct the size in the annotation, or use the image that it was made for")
            elif applies:
                raise UsageError(f"{sizes}. If it was annotated without regard to EXIF, pass --no-orientation")
            else:
                raise UsageError(f"{sizes}, the photo as its EXIF data turns it. Leave out --no-orientation")
        # Only a quarter turn of a photo that is not square lets the stated size show which way was meant.
        if applies and orientation != 1 and (stated is None or size == other):
            report(_TURNED)
        return size

    def _objects(self, annotation: Annotation, size: tuple[int, int]) -> dict[str, Any]:
        """The values of the fields of objects, in the pixels of an image of this size."""
        canvas = (1, 1) if self._is_normalized else annotation.size or size
        scale = np.array([size[1] / canvas[1], size[0] / canvas[0]])
        corners = np.array(annotation.boxes, np.float64).reshape(-1, 2, 2) * scale
        ordered = np.sort(corners, axis=1)
        inside = np.clip(ordered, 0, size[::-1])
        is_tiny = (inside[:, 1] - inside[:, 0] < 1).any(axis=1)
        _report_each(_REVERSED, (ordered != corners).any(axis=(1, 2)))
        _report_each(_TINY, is_tiny)
        _report_each(_OUTSIDE, (np.abs(ordered - inside) > _SLACK).any(axis=(1, 2)) & ~is_tiny)
        boxes = {"boxes": ordered.reshape(-1, 4), "labels": annotation.labels, "canvas_size": size}
        boxes |= annotation.attributes
        if "area" in boxes:
            boxes["area"] = np.array(boxes["area"]) * scale.prod()
        values: dict[str, Any] = {"boxes": boxes}
        if "instances" in self.fields:
            _report_each(_NO_OUTLINE, [outline is None for outline in annotation.outlines])
            masks = OutlineMasks(annotation.outlines, canvas, size)
            values["instances"] = masks if len(annotation.outlines) else np.zeros((0, *size), bool)
        if annotation.keypoints is not None:
            points = annotation.keypoints * [*scale, 1]
            is_outside = (np.abs(points[..., :2] - np.clip(points[..., :2], 0, size[::-1])) > 1e-4).any(axis=2)
            _report_each(_HIDDEN, is_outside & (points[..., 2] > 0))
            values["keypoints"] = {"keypoints": points, "canvas_size": size}
        return values


def finite_numbers(values: Any, what: str) -> Array:
    """A list of numbers as float64. Numbers in quotes count too, since some exporters write them so."""
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all():
        raise UsageError(f"{what} must be numbers, not {values!r:.80}. Correct it")
    return numbers


def stated_size(height: Any, width: Any) -> tuple[int, int] | None:
    """The size in an annotation. Tools that could not read the image write 0, or nothing."""
    try:
        size = round(float(height)), round(float(width))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def box_around(points: Array) -> list[float]:
    """The corners of the box around (x, y) rows."""
    return [*points.min(axis=0), *points.max(axis=0)]


def _have_one_aspect(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Whether one size is the other times some factor, apart from rounding the smaller one to whole pixels."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def _report_each(remark: Remark, flags: Any) -> None:
    for _ in range(np.count_nonzero(flags)):
        report(remark)
