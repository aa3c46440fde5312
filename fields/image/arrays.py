"""Reading an image file as an array with every bit, band and frame, for `write_dataset --column NAME=array`."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from PIL import ImageSequence

from ...dataset_format.common.account import Remark, report
from ...dataset_format.common.errors import StokerError, UsageError, describe_exception
from ...dataset_format.common.lazy import import_extra
from ...dataset_format.common.limits import IMAGE_PIXELS, check_image_size
from ...dataset_format.common.memory import Array
from . import formats, pillow

_OTHER_PAGES = Remark("warning", "images whose further pages have another size or type, and are left out")
#: For each EXIF orientation: whether to swap rows and columns, and then the steps along the two.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
#: Pillow keeps only the high bytes of a 16-bit colour PNG. Told the other byte order, it keeps the low ones.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}


def read_array(data: bytes, apply_orientation: bool) -> Array:
    """Return (height, width, bands) in the file's own dtype. Several frames or pages follow each other as bands."""
    values, orientation = _read_tiff(data) if formats.is_tiff(data) else _read_with_pillow(data)
    swaps, down, across = _TURNS.get(orientation if apply_orientation else 1, (0, 1, 1))
    return (values.swapaxes(0, 1) if swaps else values)[::down, ::across]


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
    orientation = pillow.orientation_of(pillow.loaded(image))
    frames: list[Array] = []
    mode = image.mode if image.mode not in ("P", "PA") else "RGBA" if image.has_transparency_data else "RGB"
    with pillow.errors_explained():
        for frame in [image] if image.format in ("MPO", "HEIF") else ImageSequence.Iterator(image):
            IMAGE_PIXELS.check(image.height * image.width * (len(frames) + 1), "the image's frames have")
            if frames and (frame.height, frame.width) != frames[0].shape[:2]:
                report(_OTHER_PAGES)
                break
            frames.append(pillow.pixels_of(frame if frame.mode == mode else frame.convert(mode)))
    values = np.concatenate(frames, axis=2)
    return values != 0 if mode == "1" else values, orientation


def _png_bytes(data: bytes, raw_mode: str) -> Array:
    image: Any = pillow.open_image(data)
    image.tile = [image.tile[0]._replace(args=raw_mode)]
    return pillow.pixels_of(pillow.loaded(image))


def _read_tiff(data: bytes) -> tuple[Array, int]:
    tifffile = import_extra("tifffile", "tiff", "reading a TIFF as an array")
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            series, page = file.series[0], file.pages.first
            check_image_size(page.imagelength, page.imagewidth)
            IMAGE_PIXELS.check(math.prod(series.shape) // 4, "the TIFF's bands are as large as")
            if page.photometric == tifffile.PHOTOMETRIC.PALETTE:  # tifffile would give the indices without the colours.
                return _read_with_pillow(data)
            if len(file.series) > 1:
                report(_OTHER_PAGES)
            if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.predictor not in tifffile.TIFF.UNPREDICTORS:
                return _read_compressed_tiff(data, page)
            values = np.moveaxis(series.asarray(), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
            return values.reshape(*values.shape[:2], -1), int(page.tags.valueof("Orientation", 1))
    except (StokerError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"the TIFF cannot be read ({describe_exception(error)}). Replace or remove it") from error


def _read_compressed_tiff(data: bytes, page: Any) -> tuple[Array, int]:
    """tifffile needs the imagecodecs package for LZW and some others. Pillow does not, but reads fewer layouts."""
    if page.samplesperpixel > (1 if page.bitspersample > 8 else 4):
        import_extra("imagecodecs", "tiff", f"reading a TIFF with {page.compression.name} compression")
    return _read_with_pillow(data)
