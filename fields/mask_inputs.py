"""The forms in which a mask can be given."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..dataset_format.errors import UsageError
from ..dataset_format.layout import Array
from ..dataset_format.limits import check_image_size
from ..pipeline.interop import is_tensor, to_array
from .image import pillow
from .image.field import ImageField
from .image.inputs import read_input


def read_labels(value: Any, apply_orientation: bool) -> Array:
    """Integers of shape (H, W)."""
    if isinstance(value, bytes | bytearray | memoryview | str | os.PathLike | Image.Image):
        source: Any = read_input(value, "hwc")
        image = pillow.loaded(source if isinstance(source, Image.Image) else pillow.open_image(source))
        is_turned = apply_orientation and pillow.orientation_of(image) != 1
        labels = np.asarray(ImageOps.exif_transpose(image) if is_turned else image)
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
            "Turn colours or one-hot planes into label numbers first"
        )
    check_image_size(labels.shape[0], labels.shape[1], "the mask")
    if labels.dtype.kind not in "biu":
        raise UsageError(f"labels must be integers, not {labels.dtype}. Convert them, or use an NDArrayField")
    return labels != 0 if labels.dtype == bool else labels  # Pillow's true is the byte 255.


def shrunk(labels: Array, image_field: ImageField) -> Array:
    """To the size that the field gives an image, by the nearest pixel."""
    sizes = image_field._encoder().stored_size((labels.shape[1], labels.shape[0]))[::-1]
    if sizes == labels.shape:
        return labels
    picks = [(2 * np.arange(size) + 1) * side // (2 * size) for size, side in zip(sizes, labels.shape, strict=True)]
    return labels[np.ix_(*picks)]
