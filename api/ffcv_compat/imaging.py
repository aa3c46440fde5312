"""The image functions that FFCV users' own decoders call. They work compiled and in Python, through Pillow."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable
from PIL import Image

from ..dataset_format.common.errors import PipelineError
from ..dataset_format.common.memory import Array
from ..fields.image import pillow
from ..pipeline.imaging.frames import centre_box, random_box
from ..pipeline.jit.kernels import brief_kernel
from ..pipeline.memory import memcpy

__all__ = [
    "centre_crop",
    "encode_jpeg",
    "get_center_crop",
    "get_random_crop",
    "imdecode",
    "resize_crop",
    "resizer",
]


@register_jitable  # type: ignore[untyped-decorator]
def imdecode(
    source: Array,
    dst: Array,
    source_height: int,
    source_width: int,
    crop_height: int | None = None,
    crop_width: int | None = None,
    offset_x: int = 0,
    offset_y: int = 0,
    scale_factor_num: int = 1,
    scale_factor_denom: int = 1,
    enable_crop: bool = False,
    do_flip: bool = False,
) -> int:
    """Decode an image to RGB at the start of `dst`; flip, crop and scale it, in that order. Returns 0."""
    height = source_height if crop_height is None else crop_height
    width = source_width if crop_width is None else crop_width
    box = np.array([offset_x, offset_y, offset_x + width, offset_y + height], np.int64)
    scale, is_cropped, is_flipped = scale_factor_num / scale_factor_denom, bool(enable_crop or do_flip), bool(do_flip)
    _decode_with_gil(source, dst, box, scale, is_cropped, is_flipped)
    return 0


# Users compile `imdecode` with nogil, for which numba would warn of a block that needs the interpreter.
@register_jitable(nogil=False)  # type: ignore[untyped-decorator]
def _decode_with_gil(source: Array, dst: Array, box: Array, scale: float, is_cropped: bool, is_flipped: bool) -> None:
    with numba.objmode():
        _decode(source, dst, box, scale, is_cropped, is_flipped)


def _decode(source: Array, dst: Array, box: Array, scale: float, is_cropped: bool, is_flipped: bool) -> None:
    image = pillow.in_mode(pillow.loaded(pillow.open_image(source.data)), "RGB")
    if is_flipped:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if is_cropped:
        image = image.crop(tuple(box.tolist()))
    if scale != 1:
        width, height = (int(np.ceil(side * scale)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    memcpy(np.asarray(image), dst)


@register_jitable  # type: ignore[untyped-decorator]
def resize_crop(source: Array, start_row: int, end_row: int, start_col: int, end_col: int, destination: Array) -> None:
    """Resize a part of an RGB image to fill `destination`."""
    _resize_with_gil(source, np.array([start_col, start_row, end_col, end_row], np.int64), destination)


@register_jitable(nogil=False)  # type: ignore[untyped-decorator]
def _resize_with_gil(source: Array, box: Array, destination: Array) -> None:
    with numba.objmode():
        _resize(source, box, destination)


def _resize(source: Array, box: Array, destination: Array) -> None:
    left, top, right, bottom = box.tolist()
    if not (0 <= top < bottom <= source.shape[0] and 0 <= left < right <= source.shape[1]):
        raise PipelineError(f"resize_crop: [{top}:{bottom}, {left}:{right}] is not within an image of {source.shape}")
    size = destination.shape[1], destination.shape[0]
    destination[...] = Image.fromarray(source[top:bottom, left:right]).resize(size, Image.Resampling.BILINEAR)


@register_jitable  # type: ignore[untyped-decorator]
def get_random_crop(height: int, width: int, scale: Any, ratio: Any) -> tuple[int, int, int, int]:
    """(top, left, height, width), drawn from `np.random` as `RandomResizedCrop` draws."""
    scales, ratios = (float(scale[0]), float(scale[1])), (float(ratio[0]), float(ratio[1]))
    return _random_box(np.int64(height), np.int64(width), scales, ratios, np.int64(np.random.random() * 2.0**53))


@register_jitable  # type: ignore[untyped-decorator]
def centre_crop(height: int, width: int, ratio: float) -> tuple[int, int, int, int]:
    """(top, left, height, width) of the central square whose side is `ratio` of the shorter side."""
    return _centre_box(np.int64(height), np.int64(width), float(ratio))


@register_jitable  # type: ignore[untyped-decorator]
def get_center_crop(height: int, width: int, _: Any, ratio: float) -> Any:
    """`centre_crop` with the arguments of `get_random_crop`."""
    return centre_crop(height, width, ratio)


@brief_kernel
def _random_box(height: Any, width: Any, scale: Any, ratio: Any, key: Any) -> tuple[int, int, int, int]:
    box = random_box(height, width, scale, ratio, np.uint64(key))
    return box.top, box.left, box.height, box.width


@brief_kernel
def _centre_box(height: Any, width: Any, ratio: float) -> tuple[int, int, int, int]:
    box = centre_box(height, width, ratio)
    return box.top, box.left, box.height, box.width


def encode_jpeg(numpy_image: Array, quality: int) -> Array:
    """The bytes of an RGB image as a JPEG."""
    return np.frombuffer(pillow.encoded(Image.fromarray(numpy_image), "JPEG", quality=quality), np.uint8)


def resizer(image: Array, target_resolution: int | None) -> Array:
    """The image, shrunk if a side is longer than `target_resolution`."""
    height, width = image.shape[:2]
    if target_resolution is None or max(height, width) <= target_resolution:
        return image
    width, height = (max(side * target_resolution // max(height, width), 1) for side in (width, height))
    return np.array(pillow.shrunk(Image.fromarray(image), "RGB", (width, height)))
