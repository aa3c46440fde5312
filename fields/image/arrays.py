"""Reading an image as an array with every bit, band and frame, and writing such an array as a TIFF.

Deep images are read in this way, and so are those that `write_dataset --column NAME=array` stores as arrays.
"""

from __future__ import annotations

import contextlib
import io
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageSequence, TiffImagePlugin

from ...dataset_format.common.account import Remark, report
from ...dataset_format.common.errors import StokerError, UsageError, describe_exception
from ...dataset_format.common.lazy import import_extra
from ...dataset_format.common.limits import IMAGE_PIXELS, check_image_size
from ...dataset_format.common.memory import Array
from ...pipeline.interop.dtypes import BIT_TYPES, dtype_name, is_tensor, to_array
from . import formats, losses, pillow
from .inputs import is_array, read_input

_OTHER_PAGES = Remark("warning", "images whose further pages have another size or type, and are left out")
_BANDS_LAST = Remark(
    "warning",
    "TIFFs that were saved from an array with unnamed axes, whose last axis is taken for the bands",
    "If their pages are the bands, save them with tifffile's metadata={'axes': 'CYX'}",
    "If their pages are the bands, pass layout='chw'",
)
_ARRAY_SHAPE = re.compile(r'"shape": \[(\d+), (\d+), (\d+)\]')
#: For each EXIF orientation: whether to swap rows and columns, and then the steps along the two.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
#: Pillow keeps only the high bytes of a 16-bit colour PNG. Told the other byte order, it keeps the low ones.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}
#: The value of a TIFF's PhotometricInterpretation tag that says that its pixels are indices into a palette.
_PALETTE = 3


def read_values(value: Any, layout: str, apply_orientation: bool) -> Array:
    """Return (height, width, bands), in its own dtype, for any value that an image field takes."""
    if is_array(value) and not isinstance(value, Image.Image):
        return _from_array(value, layout)
    source: Any = read_input(value, layout)
    if isinstance(source, bytes):
        return read_array(source, apply_orientation, layout)
    return _upright(*_from_pil_image(source), apply_orientation)


def read_array(data: bytes, apply_orientation: bool, layout: str = "chw") -> Array:
    """Return (height, width, bands) in the file's own dtype. Several frames or pages follow each other as bands.

    With the `layout` "hwc", a TIFF's pages may instead be the rows of an array; see `_size_of_rows`.
    """
    if not formats.is_tiff(data):
        return _upright(*_read_with_pillow(data), apply_orientation)
    with _opened_tiff(data) as file:
        values, orientation = _read_tiff(file, data)
        page = file.pages.first
        if layout == "hwc" and _size_of_rows(page.description, _page_size(page), page.samplesperpixel):
            report(_BANDS_LAST)
            values = values.transpose(2, 0, 1)
    return _upright(values, orientation, apply_orientation)


def upright_size_of(data: bytes, apply_orientation: bool) -> tuple[int, int]:
    """The (height, width) of an image file, from its header. It may be a TIFF whose bands Pillow cannot read."""
    size, orientation = size_and_orientation(data)
    return pillow.upright_size(size, orientation if apply_orientation else 1)


def size_and_orientation(data: bytes) -> tuple[tuple[int, int], int]:
    """An image file's (width, height) as it is saved, and its EXIF orientation."""
    try:
        image = pillow.open_image(formats.without_large_metadata(data))
    except UsageError:
        if not formats.is_tiff(data):
            raise
        with _opened_tiff(data) as file:
            page = file.pages.first
            size = _page_size(page)
            return _size_of_rows(page.description, size, page.samplesperpixel) or size, _orientation_of(page)
    description = str(getattr(image, "tag_v2", {}).get(TiffImagePlugin.IMAGEDESCRIPTION))
    return _size_of_rows(description, image.size, len(image.getbands())) or image.size, pillow.orientation_of(image)


def tiff_of(values: Array) -> bytes:
    """A TIFF file with the bands of (height, width, bands) interleaved on one page."""
    tifffile, file = import_extra("tifffile", "tiff", "writing a deep image as a TIFF"), io.BytesIO()
    has_bands = values.shape[2] > 1
    options = {"photometric": "minisblack", "planarconfig": "contig" if has_bands else None, "metadata": None}
    tifffile.imwrite(file, values if has_bands else values[..., 0], software=pillow.SIGNATURE, **options)
    return file.getvalue()


def check_value_count(count: int, subject: str) -> None:
    """The limit on an image's pixels allows four bands for each."""
    IMAGE_PIXELS.check(count // 4, f"{subject} bands are as large as")


def _upright(values: Array, orientation: int, apply_orientation: bool) -> Array:
    orientation = orientation if apply_orientation and orientation in _TURNS else 1
    losses.note_orientation("image", orientation, (values.shape[1], values.shape[0]))
    swaps, down, across = _TURNS.get(orientation, (0, 1, 1))
    return (values.swapaxes(0, 1) if swaps else values)[::down, ::across]


def _from_array(value: Any, layout: str) -> Array:
    if is_tensor(value):  # NumPy would see the short floats that it lacks as integers.
        value = value.cpu().float() if dtype_name(value.dtype) in BIT_TYPES else value.cpu()
    if np.ma.is_masked(value):
        raise UsageError("an image has no place for an array's mask. Give its hidden pixels a value, with filled()")
    values = to_array(value)
    if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "biuf":
        axes = "(H, W, C)" if layout == "hwc" else "(C, H, W)"
        raise UsageError(f"an image has real numbers in the shape (H, W) or {axes}, not {values.dtype} {values.shape}")
    values = values.transpose(1, 2, 0) if values.ndim == 3 and layout == "chw" else np.atleast_3d(values)
    check_image_size(*values.shape[:2])
    check_value_count(values.size, "the image's")
    return values


def _from_pil_image(image: Any) -> tuple[Array, int]:
    is_cut = image.format == "PNG" and any(str(tile.args).endswith(";16B") for tile in image.tile)
    if (is_cut or formats.bands_and_bits(image, None)[1] > 8) and image.mode[0] not in "IF":
        raise UsageError("Pillow keeps only 8 bits of this image's colours. Give the field the file's path or bytes")
    orientation, mode = pillow.orientation_of(pillow.loaded(image)), pillow.mode_of_values(image)
    values = pillow.pixels_of(image.convert(mode))
    return values != 0 if mode == "1" else values, orientation


def _read_with_pillow(data: bytes) -> tuple[Array, int]:
    image: Any = pillow.open_image(data)
    raw_mode = image.tile[0].args if image.format == "PNG" and image.tile else None
    if raw_mode == "LA;16B":  # Gray and alpha take four bytes, which are read as they are.
        return _png_bytes(data, "RGBA").view(">u2").astype(np.uint16), pillow.orientation_of(image)
    if raw_mode in _LOW_BYTES:
        values = _png_bytes(data, raw_mode).astype(np.uint16) << 8 | _png_bytes(data, _LOW_BYTES[raw_mode])
        return values, pillow.orientation_of(image)
    if formats.bands_and_bits(image, data)[1] > 8 and image.mode[0] not in "IF":
        raise UsageError(f"Stoker cannot read more than 8 bits of {image.format} colour. Save it as PNG or TIFF")
    largest = _declared_maximum(image)
    orientation = pillow.orientation_of(pillow.loaded(image))
    frames: list[Array] = []
    mode = pillow.mode_of_values(image)
    with pillow.errors_explained():
        for frame in [image] if image.format in ("MPO", "HEIF") else ImageSequence.Iterator(image):
            IMAGE_PIXELS.check(image.height * image.width * (len(frames) + 1), "the image's frames have")
            if frames and (frame.height, frame.width) != frames[0].shape[:2]:
                report(_OTHER_PAGES)
                break
            frames.append(pillow.pixels_of(frame if frame.mode == mode else frame.convert(mode)))
    values = np.concatenate(frames, axis=2)
    if largest is not None:
        values = np.rint(values * (largest / (65535 if mode == "I" else 255))).astype(values.dtype)
    return values != 0 if mode == "1" else values, orientation


def _declared_maximum(image: Any) -> int | None:
    """The largest value that a PGM or a PPM declares, such as 4095, if Pillow will stretch that to white."""
    is_stretched = image.format == "PPM" and image.mode != "1" and image.tile[0].codec_name != "raw"
    return int(image.tile[0].args[-1]) if is_stretched else None


def _png_bytes(data: bytes, raw_mode: str) -> Array:
    image: Any = pillow.open_image(data)
    image.tile = [image.tile[0]._replace(args=raw_mode)]
    return pillow.pixels_of(pillow.loaded(image))


@contextlib.contextmanager
def _opened_tiff(data: bytes) -> Iterator[Any]:
    """Open a file with tifffile, and turn whatever it raises in the `with` block into a `UsageError`."""
    tifffile = import_extra("tifffile", "tiff", "reading every value of a TIFF")
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            yield file
    except (StokerError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"the TIFF cannot be read ({describe_exception(error)}). Replace or remove it") from error


def _read_tiff(file: Any, data: bytes) -> tuple[Array, int]:
    page, known = file.pages.first, sys.modules["tifffile"].TIFF
    check_image_size(page.imagelength, page.imagewidth)
    # Pages that were written one by one are a series each. A GeoTIFF's overviews are levels of the first series.
    alike = [series for series in file.series if _size_and_type(series.keyframe) == _size_and_type(page)]
    check_value_count(sum(math.prod(series.shape) for series in alike), "the TIFF's")
    if page.photometric == _PALETTE:  # tifffile would give the indices without the colours.
        return _read_with_pillow(data)
    if len(alike) < len(file.series):
        report(_OTHER_PAGES)
    if page.compression not in known.DECOMPRESSORS or page.predictor not in known.UNPREDICTORS:
        return _read_compressed_tiff(data, page)
    parts = list(map(_bands_of, alike))
    return np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0], _orientation_of(page)


def _size_of_rows(description: str, page_size: tuple[int, int], page_bands: int) -> tuple[int, int] | None:
    """The (width, height) of an image whose TIFF has each row as a page. It is None for any other TIFF.

    tifffile and scikit-image save (H, W, C) that way unless C is 3 or 4, and note only the array's shape. It is told
    from (C, H, W) by a last axis that is the shortest, or by two equal sides before it.
    """
    if page_bands > 1 or '"axes"' in description or not (found := _ARRAY_SHAPE.search(description)):
        return None
    height, width, bands = map(int, found.groups())
    has_bands_last = bands < min(height, width) or height == width != bands
    return (width, height) if has_bands_last and page_size == (bands, width) else None


def _page_size(page: Any) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _size_and_type(page: Any) -> tuple[Any, ...]:
    return page.imagelength, page.imagewidth, page.dtype


def _orientation_of(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _bands_of(series: Any) -> Array:
    values: Array = np.moveaxis(series.asarray(), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def _read_compressed_tiff(data: bytes, page: Any) -> tuple[Array, int]:
    """tifffile needs the imagecodecs package for LZW and some others. Pillow does not, but reads fewer layouts."""
    if page.samplesperpixel > (1 if page.bitspersample > 8 else 4):
        import_extra("imagecodecs", "tiff", f"reading a TIFF with {page.compression.name} compression")
    return _read_with_pillow(data)
