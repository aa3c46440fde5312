"""`MaskField`, which stores a label for each pixel, run-length encoded if that is smaller."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from ...dataset_format.common.account import report
from ...dataset_format.common.arguments import one_of, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.limits import check_image_size
from ...dataset_format.common.memory import Array
from ...dataset_format.write.encoder import Malloc
from ...pipeline.interop.dtypes import dtype_name, is_tensor, to_array
from ..base import BuiltinField, Read
from ..image import losses, pillow
from ..image.field import ImageField
from ..image.formats import ARRAY_ADVICE, deep_advice
from ..image.inputs import read_input
from .record import MASK_RECORD, PLAIN, RUNS

if TYPE_CHECKING:
    from ...pipeline.operation import Operation

_LONGEST_RUN = 65535


def read_labels(value: Any, apply_orientation: bool) -> Array:
    """Convert any of the forms that `MaskField` takes to an array of integers of shape (H, W)."""
    if isinstance(value, bytes | bytearray | memoryview | str | os.PathLike | Image.Image):
        source: Any = read_input(value, "hwc")
        image = pillow.loaded(source if isinstance(source, Image.Image) else pillow.open_image(source))
        orientation = pillow.orientation_of(image) if apply_orientation else 1
        losses.note_orientation("mask", orientation, image.size)
        labels = np.asarray(ImageOps.exif_transpose(image) if orientation != 1 else image)
        if image.format == "JPEG":
            report(losses.JPEG_MASK, (int(labels.min()), int(labels.max())))
        if image.mode == "LA":
            labels = labels[..., 0]
        elif image.mode in ("RGB", "RGBA") and (labels[..., :3] == labels[..., :1]).all():
            labels = labels[..., 0]  # Gray, saved as colour.
    elif is_tensor(value) or hasattr(value, "__array__") or isinstance(value, list | tuple):
        labels = to_array(value.cpu() if is_tensor(value) else value)
    else:
        raise UsageError(f"expected encoded bytes, a path, a PIL image or an array, but got {type(value).__name__}")
    if labels.ndim == 3 and 1 in (labels.shape[0], labels.shape[2]):
        labels = labels[..., 0] if labels.shape[2] == 1 else labels[0]
    if labels.ndim != 2 or not labels.size:
        raise UsageError(
            f"a mask has one label for each pixel, in the shape (H, W), not {labels.shape}. "
            f"Turn colours or one-hot planes into label numbers first. {ARRAY_ADVICE}"
        )
    check_image_size(labels.shape[0], labels.shape[1], "the mask")
    losses.note_orientation("mask", 1, (labels.shape[1], labels.shape[0]))  # An array has no EXIF data.
    if labels.dtype.kind not in "biu":
        raise UsageError(f"labels must be integers, not {labels.dtype}. {deep_advice('float32', 1)}")
    # Pillow stores True as the byte 255, and comparing turns that into a proper bool.
    return labels.view(np.uint8) != 0 if labels.dtype == bool else labels


def shrunk(labels: Array, image_field: ImageField) -> Array:
    """Shrink a mask to the size at which `image_field` stores its image, taking the nearest label for each pixel."""
    sizes = image_field._encoder().stored_size((labels.shape[1], labels.shape[0]))[::-1]
    if sizes == labels.shape:
        return labels
    picks = [(2 * np.arange(size) + 1) * side // (2 * size) for size, side in zip(sizes, labels.shape, strict=True)]
    return labels[np.ix_(*picks)]


def image_field_for(max_resolution: int | None, fields: Iterable[Any]) -> ImageField | None:
    """The image field that shrinks to this resolution.

    It matters which: `ImageField` rounds a shrunk size to the nearest pixel, and `RGBImageField` rounds it down.
    """
    images = (field for field in fields if isinstance(field, ImageField))
    return next((image for image in images if image.max_resolution == max_resolution), None)


class MaskField(BuiltinField):
    """A label for each pixel, kept exactly: encoded bytes, a path, a PIL image, or an integer array or tensor.

    A palette image gives its indices, not its colours. `Dataset` gives an array of shape (H, W).

    Args:
        dtype: "uint8", or "uint16" for labels above 255.
        max_resolution: The longest side. Give it the value that the image's field has.
        apply_orientation: Whether masks are turned upright as their own EXIF data says.
    """

    type_name = "mask"
    #: Codec 2 is never assigned, and counts as damage. A higher one means that a newer Stoker wrote the file.
    last_codec = 2
    _image_field: ImageField | None = None

    def __init__(
        self, dtype: Any = "uint8", *, max_resolution: int | None = None, apply_orientation: bool = True
    ) -> None:
        name = dtype if isinstance(dtype, str) else dtype_name(dtype)
        self.dtype = np.dtype(one_of("dtype", name, ("uint8", "uint16")))
        self.max_resolution = None if max_resolution is None else whole_number("max_resolution", max_resolution, 1)
        self.apply_orientation = apply_orientation

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return MASK_RECORD

    def parameters(self) -> dict[str, Any]:
        return {"dtype": self.dtype.name}

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        labels = read_labels(value, self.apply_orientation)
        low, high, most = int(labels.min()), int(labels.max()), np.iinfo(self.dtype).max
        if low < 0 or high > most:
            advice = "Use MaskField('uint16')" if low >= 0 and high <= 65535 else f"Renumber the labels. {ARRAY_ADVICE}"
            raise UsageError(f"labels must be from 0 to {most}, but the mask has {low if low < 0 else high}. {advice}")
        image_field = self._image_field or ImageField(max_resolution=self.max_resolution)
        labels = np.ascontiguousarray(shrunk(labels, image_field), self.dtype)
        runs = _as_runs(labels)
        codec, data = (RUNS, runs) if runs.nbytes < labels.nbytes else (PLAIN, labels.reshape(-1).view(np.uint8))
        pointer, buffer = malloc(len(data))
        buffer[:] = data
        destination[0] = pointer, *labels.shape, codec

    def decode(self, record: Any, read: Read) -> Any:
        data, height, width = read(record["data_ptr"]), int(record["height"]), int(record["width"])
        check_image_size(height, width, "the mask")
        if record["codec"] == PLAIN and 0 < len(data) == height * width * self.dtype.itemsize:
            return data.view(self.dtype).reshape(height, width).copy()
        if record["codec"] == RUNS and height and width and len(data) % 4 == 0 and len(data) > 4 * (height + 1):
            firsts, runs = data[: 4 * (height + 1)].view("<u4"), data[4 * (height + 1) :].view("<u2").reshape(-1, 2)
            starts = np.concatenate([[0], np.cumsum(runs[:, 0], dtype=np.int64)])
            is_whole = firsts.max() == firsts[-1] == len(runs) and runs[:, 1].max() <= np.iinfo(self.dtype).max
            if is_whole and np.array_equal(starts[firsts], np.arange(height + 1) * width):
                return np.repeat(runs[:, 1].astype(self.dtype), runs[:, 0]).reshape(height, width)
        raise CorruptDatasetError("the mask's data does not fit its size")

    def get_decoder_class(self) -> type[Operation]:
        from .decoder import MaskDecoder

        return MaskDecoder

    def _beside(self, fields: Iterable[Any]) -> MaskField:
        """Called by the writer with all fields. Return a copy that shrinks masks to exactly their images' sizes."""
        field = copy.copy(self)
        field._image_field = image_field_for(self.max_resolution, fields)
        return field


def _as_runs(labels: Array) -> Array:
    """Encode a mask in the RUNS form."""
    begins = np.ones(labels.shape, bool)
    begins[:, 1:] = labels[:, 1:] != labels[:, :-1]
    begins[:, ::_LONGEST_RUN] = True
    starts = np.flatnonzero(begins)
    firsts = np.searchsorted(starts, np.arange(len(labels) + 1) * labels.shape[1]).astype("<u4")
    runs = np.stack([np.diff(starts, append=labels.size), labels.reshape(-1)[starts]], axis=1).astype("<u2")
    return np.concatenate([firsts.view(np.uint8), runs.reshape(-1).view(np.uint8)])
