"""`InstanceMaskField`: a binary mask for each object, stored as the runs of pixels that it covers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.limits import check_image_size
from ...dataset_format.common.memory import Array
from ...dataset_format.write.encoder import Malloc
from ...pipeline.interop.dtypes import is_tensor, to_array
from ..base import BuiltinField, Read
from ..image.field import ImageField
from .field import image_field_for, read_labels, shrunk
from .record import INSTANCES_RECORD

if TYPE_CHECKING:
    from ...pipeline.operation import Operation


class InstanceMaskField(BuiltinField):
    """A binary mask for each of any number of objects, kept exactly. Masks may overlap.

    A value is an array or tensor of shape (N, H, W), or any iterable of masks in the forms that `MaskField` takes,
    where None is an empty mask. Any one value besides 0 marks the object. `Dataset` gives bool of shape (N, H, W),
    where H and W are 0 if the value did not tell them.

    Args:
        max_resolution: The longest side. Give it the value that the image's field has.
    """

    type_name = "instances"
    _image_field: ImageField | None = None

    def __init__(self, *, max_resolution: int | None = None) -> None:
        self.max_resolution = None if max_resolution is None else whole_number("max_resolution", max_resolution, 1)

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return INSTANCES_RECORD

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        image_field = self._image_field or ImageField(max_resolution=self.max_resolution)
        value = to_array(value.cpu()) if is_tensor(value) else value
        shape = value.shape if isinstance(value, np.ndarray) else None
        is_masks = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        if not is_masks or (shape is not None and len(shape) != 3 and shape != (0,)):
            found = shape or type(value).__name__
            raise UsageError(
                f"instance masks are an array of shape (N, H, W) or a list of masks, not {found}. "
                "For a map of instance numbers, give labels == np.unique(labels[labels > 0])[:, None, None]"
            )
        size = shape[1:] if shape is not None and len(shape) == 3 and all(shape[1:]) else None
        edges = []
        for number, given in enumerate(value):
            if given is None or (shape is not None and size is None):
                edges.append(np.zeros(0, np.int64))
                continue
            mask = _binary(given, number)
            size = size or mask.shape
            if mask.shape != size:
                raise UsageError(
                    f"mask {number} has the shape {mask.shape}, but others have {size}. Give them one size"
                )
            edges.append(_edges(shrunk(mask, image_field)))
        width, height = image_field._encoder().stored_size((size[1], size[0])) if size else (0, 0)
        whole_number("the pixels of a mask", height * width, 0, 2**32 - 1)
        firsts = np.cumsum([0, *(len(each) // 2 for each in edges)])
        data = np.concatenate([firsts, *edges]).astype("<u4").view(np.uint8)
        pointer, buffer = malloc(len(data))
        buffer[:] = data
        destination[0] = pointer, len(edges), height, width

    def decode(self, record: Any, read: Read) -> Any:
        data, (count, height, width) = read(record["data_ptr"]), (int(record[n]) for n in ("count", "height", "width"))
        check_image_size(height, width, "each mask")
        if len(data) < 4 * (count + 1) or (len(data) - 4 * (count + 1)) % 8:
            raise CorruptDatasetError("the masks' data does not fit their number")
        numbers = data.view("<u4").astype(np.int64)
        firsts, edges = numbers[: count + 1], numbers[count + 1 :]
        if firsts[0] or 2 * firsts[-1] != len(edges) or (np.diff(firsts) < 0).any():
            raise CorruptDatasetError("the masks' data does not fit their number")
        masks = np.zeros((count, height * width), bool)  # Its pages take no memory until they are written.
        for number in np.flatnonzero(np.diff(firsts)):
            own = edges[2 * firsts[number] : 2 * firsts[number + 1]]
            if (np.diff(own) < 0).any() or own[-1] > height * width:
                raise CorruptDatasetError("the masks' data does not fit their size")
            masks[number, own[0] : own[-1]] = np.repeat(np.arange(len(own) - 1) % 2 == 0, np.diff(own))
        return masks.reshape(count, height, width)

    def get_decoder_class(self) -> type[Operation]:
        from .instance_decoder import InstanceMaskDecoder

        return InstanceMaskDecoder

    def _beside(self, fields: Iterable[Any]) -> InstanceMaskField:
        """Called by the writer with all fields. Return a copy that shrinks masks to exactly their images' sizes."""
        field = copy.copy(self)
        field._image_field = image_field_for(self.max_resolution, fields)
        return field


def _binary(given: Any, number: int) -> Array:
    labels = read_labels(given, apply_orientation=False)
    if labels.dtype == bool:
        return labels
    mask: Array = labels != 0
    if len(values := labels[mask]) and values.min() != values.max():
        raise UsageError(
            f"mask {number} has the values {values.min()} and {values.max()} besides 0, but an instance mask is "
            "binary. Give each object a mask of its own, or apply a threshold"
        )
    return mask


def _edges(mask: Array) -> Array:
    """The start and the end of each run, counted row by row. Most objects are small, so only their box is searched."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return rows
    box = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    y, x = np.divmod(np.flatnonzero(np.diff(box, prepend=False, append=False)), box.shape[1] + 1)
    edges: Array = (rows[0] + y) * mask.shape[1] + columns[0] + x
    return edges
