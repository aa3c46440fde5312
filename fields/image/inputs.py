"""The forms in which an image can be given: encoded bytes, a path, a PIL image, an array or a tensor."""

from __future__ import annotations

import os
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.limits import check_image_size
from ...dataset_format.common.memory import Array
from ...pipeline.interop.dtypes import dtype_name, is_tensor, to_array
from .formats import deep_advice, dtype_for, without_large_metadata

#: Encoded bytes, a PIL image, or uint8 pixels in HWC order.
ImageSource: TypeAlias = bytes | Image.Image | Array


def read_input(value: Any, layout: str) -> ImageSource:
    """Check a user's value, and convert it to an `ImageSource`. A path is read, and `layout` is an array's."""
    if isinstance(value, bytes | bytearray | memoryview):
        return without_large_metadata(bytes(value))
    if type(value) is np.ndarray and value.dtype == np.uint8:
        return _in_hwc(value, layout)
    if isinstance(value, str | os.PathLike):
        try:
            with open(value, "rb", buffering=0) as file:
                return without_large_metadata(file.read())
        except OSError as error:
            raise UsageError(f"cannot read {os.fspath(value)}: {error.strerror}") from error
    if isinstance(value, Image.Image):
        if not value.width or not value.height:
            raise UsageError(f"the image has no pixels: its size is {value.size}")
        check_image_size(value.height, value.width)
        return value
    if not is_array(value):
        raise UsageError(f"expected encoded bytes, a path, a PIL image or an array, but got {type(value).__name__}")
    return _in_hwc(_as_uint8(value.cpu() if is_tensor(value) else value, layout), layout)


def is_array(value: Any) -> bool:
    return is_tensor(value) or hasattr(value, "__array__") or isinstance(value, list | tuple)


def _as_uint8(value: Any, layout: str) -> Array:
    pixels, name = to_array(value), dtype_name(value.dtype) if hasattr(value, "dtype") else None
    if pixels.dtype.kind == "f" or name == "bfloat16":
        advice = deep_advice("float32", _bands(pixels, layout))
        raise UsageError(f"pixels must be uint8, not {name or 'float'}. Convert them to 0..255. {advice}")
    if name is None and pixels.dtype.kind == "i" and pixels.size and pixels.min() >= 0 and pixels.max() <= 255:
        pixels = pixels.astype(np.uint8)  # A list has no dtype of its own.
    if pixels.dtype != np.uint8:
        advice = deep_advice(dtype_for(pixels.dtype), _bands(pixels, layout))
        raise UsageError(f"pixels must be uint8, not {pixels.dtype}. Convert them. {advice}")
    return pixels


def _bands(pixels: Array, layout: str) -> int:
    return int(pixels.shape[2 if layout == "hwc" else 0]) if pixels.ndim == 3 else 1


def _in_hwc(pixels: Array, layout: str) -> Array:
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and layout == "chw":
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        axes, other = ("(H, W, C)", "chw") if layout == "hwc" else ("(C, H, W)", "hwc")
        advice = " If these are an encoded file's bytes, pass bytes(array)" * (len(shape) == 1)
        if len(shape) == 3 and pixels.size:
            advice = f" For the other order of axes, pass layout={other!r}. {deep_advice('uint8', pixels.shape[2])}"
        raise UsageError(f"an image has the shape (H, W) or {axes} with 1, 3 or 4 channels, not {shape}.{advice}")
    check_image_size(*pixels.shape[:2])
    return pixels
