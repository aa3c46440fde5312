"""The calls to Pillow: opening, converting, turning, resizing and encoding images, with clear errors."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from ...dataset_format.common.downloads import failed_download
from ...dataset_format.common.errors import LimitError, StokerError, UsageError, describe_exception
from ...dataset_format.common.lazy import import_extra
from ...dataset_format.common.limits import LONGEST_JPEG_SIDE, check_image_size
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import Buffer
from . import formats

#: Pillow decodes EPS by running Ghostscript on the file, which is not safe for untrusted data.
_REFUSED_FORMATS = ("EPS",)

#: Pillow's fast integer reduction stops at this multiple of the final size. Its documentation says that the result is
#: then indistinguishable from a full resampling.
_REDUCING_GAP = 3

#: Written into the images that Stoker encodes. An export then knows to correct their extension, and leaves the names of
#: unchanged source files alone.
SIGNATURE = "Stoker"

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
    """Parse an image's header and check its size, without decoding the pixels. The content decides the format."""
    if not len(data):
        raise UsageError("the image is empty (0 bytes). Replace or remove it")
    if problem := failed_download(bytes(data[:64])):
        raise UsageError(f"it is not an image but {problem}")
    with errors_explained():
        image = _open_heic(data) if formats.is_heic(data) else _identified(data)
    if image is None:
        raise UsageError(f"it is not an image that Pillow can read: it starts with {bytes(data[:12])!r}")
    check_image_size(image.height, image.width)
    return image


def loaded(image: Image.Image) -> Image.Image:
    """Decode the pixels of an opened image. Damage raises a `UsageError`."""
    with errors_explained():
        image.load()
    return image


def _open_heic(data: Buffer) -> Image.Image:
    """The plug-in is used without registering it, which would change Pillow for the whole process."""
    image: Image.Image = import_extra("pillow_heif", "heic", "reading HEIC").HeifImageFile(io.BytesIO(data))
    return image


def _identified(data: Buffer) -> Image.Image | None:
    """Do what `Image.open` does, but without Pillow's limit on pixels. Return None for an unknown format.

    That limit warns from 89 megapixels, and can only be changed for the whole process. Stoker has its own.
    """
    file, prefix, tried = io.BytesIO(data), bytes(data[:16]), set(_REFUSED_FORMATS)
    recognised: Exception | None = None
    for register_formats in (Image.preinit, Image.init):
        register_formats()
        names = [name for name in Image.ID if name not in tried]
        for name in names:
            factory, accepts = Image.OPEN[name]
            verdict: bool | str = False
            try:
                if (verdict := accepts is None or accepts(prefix)) and not isinstance(verdict, str):
                    file.seek(0)
                    return factory(file, "")
            # A plug-in raises these for a file that is not in its format.
            except (SyntaxError, IndexError, TypeError, struct.error) as error:
                recognised = recognised or (error if accepts and verdict else None)
        tried.update(names)
    if str(recognised) in formats.NO_TIFF_MODE and formats.is_tiff(data):
        raise formats.deep_tiff_error(data)
    if recognised:
        raise recognised
    return None


@contextlib.contextmanager
def errors_explained() -> Iterator[None]:
    """Turn whatever Pillow raises for a damaged file into a `UsageError`."""
    try:
        yield
    except (MemoryError, StokerError):
        raise
    # The TIFF, GIF and WebP plug-ins apply Pillow's limit on pixels themselves.
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise LimitError(
            f"Pillow has a limit of its own for this format: {error} If the image is as it should be, raise "
            "PIL.Image.MAX_IMAGE_PIXELS, or save it as PNG or JPEG"
        ) from None
    except Exception as error:
        cause = describe_exception(error)
        raise UsageError(f"the image is cut short or damaged ({cause}). Replace or remove it") from error


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8, that has still to be applied. Unless it is a JPEG, load the image first."""
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # Damaged EXIF says nothing about the pixels.
        return 1
    return int(orientation) if orientation in _TURNS else 1


def exif_of(orientation: int) -> bytes:
    """The content of a JPEG's EXIF segment that holds only an orientation. An upright image needs none."""
    exif = Image.Exif()
    exif[_ORIENTATION_TAG] = orientation
    return exif.tobytes() if orientation in _TURNS else b""


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return (height, width) after `orientation` is applied, given Pillow's (width, height) before."""
    return size if orientation >= 5 else (size[1], size[0])


def in_mode(image: Image.Image, mode: str, orientation: int = 1) -> Image.Image:
    """Convert the image to `mode`, and apply `orientation`."""
    if image.mode.startswith("I"):  # `convert` would clip 16-bit gray to white.
        image = _narrowed(image)
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    elif image.mode == "LAB":
        image = image.convert("RGB")
    if image.mode != mode:
        image = image.convert(mode)
    return upright(image, orientation)


def mode_of_values(image: Image.Image) -> str:
    """The mode whose bands hold the image's values. A palette's indices stand for colours."""
    return image.mode if image.mode not in ("P", "PA") else "RGBA" if image.has_transparency_data else "RGB"


def is_transparent(image: Image.Image) -> bool:
    """Whether any pixel of a loaded image is less than opaque."""
    if not image.has_transparency_data:
        return False
    alpha = (image if "A" in image.getbands() else in_mode(image, "RGBA")).getchannel("A")
    return alpha.getextrema() != (255, 255)


def on_background(image: Image.Image, colour: tuple[int, ...]) -> Image.Image:
    """Blend a loaded image over a colour. The result keeps the source's format and EXIF data."""
    front, result = in_mode(image, "RGBA"), Image.new("RGB", image.size, colour)
    result.paste(front, mask=front)
    result.format, result.info = (
        image.format,
        {key: value for key, value in image.info.items() if key != "transparency"},
    )
    return result


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _narrowed(image: Image.Image) -> Image.Image:
    """Scale 16-bit gray to 8 bits, keeping a PNG's transparent level as an alpha channel."""
    levels = np.clip(np.asarray(image).astype(np.int32), 0, 65535)
    gray = Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return gray


def pixels_of(image: Image.Image) -> Array:
    """The image's pixels as a read-only array of shape (H, W, C)."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def image_from(pixels: Array) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def shrunk(image: Image.Image, mode: str, size: tuple[int, int], may_draft: bool = False) -> Image.Image:
    """The image in `mode` at (width, height). `may_draft` lets a JPEG be decoded at a fraction of its size."""
    drafted = image.draft(None, (_REDUCING_GAP * size[0], _REDUCING_GAP * size[1])) if may_draft else None
    box = drafted[1] if drafted else None
    return in_mode(loaded(image), mode).resize(size, Image.Resampling.LANCZOS, box, _REDUCING_GAP)


def encoded(image: Image.Image, file_format: str, **options: Any) -> bytes:
    """Encode the pixels without the source's metadata, since its profile and orientation no longer apply to them."""
    if file_format == "JPEG" and max(image.size) > LONGEST_JPEG_SIDE:
        raise UsageError(
            f"it has a side of {max(image.size):,} pixels, and a JPEG has at most {LONGEST_JPEG_SIDE:,}. "
            "The codec 'tiled' has no such limit"
        )
    image, file = image.copy(), io.BytesIO()
    image.info = {}
    if file_format == "PNG":
        options["pnginfo"] = text = PngImagePlugin.PngInfo()
        text.add_text("Software", SIGNATURE)
    else:
        options["comment"] = SIGNATURE
    image.save(file, file_format, **options)
    return file.getvalue()


def is_own_encoding(image: Image.Image) -> bool:
    return bool(image.info.get("Software") == SIGNATURE or image.info.get("comment") == SIGNATURE.encode())
