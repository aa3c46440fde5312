"""Everything that Pillow does for us: opening, converting, turning, resizing and encoding."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from ...dataset_format.errors import UsageError, describe_exception
from ...dataset_format.layout import Array, Buffer

_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: Buffer) -> Image.Image:
    """Read the header only. The type is told by content."""
    if not len(data):
        raise UsageError("the image is empty (0 bytes). Replace or remove it")
    try:
        return Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        raise UsageError(f"it is not an image that Pillow can read: it starts with {bytes(data[:12])!r}") from None
    except Exception as error:
        raise _unreadable(error) from error


def loaded(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:
        raise _unreadable(error) from error
    return image


def orientation_of(image: Image.Image) -> int:
    """What must still be done to a loaded image, or to a JPEG in any state, to set it upright."""
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # Damaged EXIF says nothing about the pixels.
        return 1
    return int(orientation) if orientation in _TURNS else 1


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """(height, width) from Pillow's (width, height)."""
    return size if orientation >= 5 else (size[1], size[0])


def in_mode(image: Image.Image, mode: str, orientation: int = 1) -> Image.Image:
    """The image upright and in `mode`."""
    if image.mode.startswith("I"):  # `convert` would clip 16-bit gray to white.
        levels = np.clip(np.asarray(image), 0, 65535).astype(np.uint32)
        image = Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    elif image.mode == "LAB":
        image = image.convert("RGB")
    if image.mode != mode:
        image = image.convert(mode)
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def pixels_of(image: Image.Image) -> Array:
    """An HWC view, read-only."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def image_from(pixels: Array) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def shrunk(image: Image.Image, longest_side: int) -> Image.Image:
    ratio = longest_side / max(image.size)
    size = max(round(image.width * ratio), 1), max(round(image.height * ratio), 1)
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3.0)


def encoded(image: Image.Image, file_format: str, **options: Any) -> bytes:
    """Pixels only: a profile or an orientation from the source would no longer be true."""
    image, file = image.copy(), io.BytesIO()
    image.info = {}
    image.save(file, file_format, **options)
    return file.getvalue()


def _unreadable(error: Exception) -> UsageError:
    return UsageError(f"the image is cut short or damaged ({describe_exception(error)}). Replace or remove it")
