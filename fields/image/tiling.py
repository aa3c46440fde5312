"""The codecs "tiled" and "tiled-jpeg": choosing the kind of tiles for an image, and getting the image back from them.

This module imports numba, so `ImageField` imports it only once it meets tiles.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ...dataset_format.common.account import Remark, report
from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.limits import LONGEST_JPEG_SIDE
from ...dataset_format.common.memory import Array
from ..jpeg.markers import parse_frame
from ..jpeg.reading import read_coefficients
from ..jpeg.writing import write_jpeg
from ..tiles.coefficient_packing import pack_coefficients, unpack_coefficients
from ..tiles.sample_decoder import unpack_samples
from ..tiles.sample_packer import pack_samples
from . import pillow
from .drawings import png_of_drawing
from .encoding import RAW_UP_TO_BYTES, ImageEncoder, Size, StoredImage, is_lossy
from .inputs import ImageSource
from .record import COEFFICIENT_TILES, ENCODED, SAMPLE_TILES

__all__ = ["TileEncoder", "jpeg_of", "pack_samples", "unpack_samples"]

_DRAWING = Remark(
    "slow",
    "flat drawings, which are stored as PNG because tiles would take over twice the bytes",
    "--codec raw loads them faster, from a much larger file",
    "codec='raw' loads them faster, from a much larger file",
)


@dataclass
class TileEncoder(ImageEncoder):
    """Stores a JPEG as tiles of its coefficients, and any other image as tiles of its pixels."""

    def _codec_for(self, source: ImageSource, size: Size) -> str:
        """For an image that cannot keep its own coefficients: "jpeg" to encode it as one first, or else "tiled"."""
        if self.codec == "tiled-jpeg":
            return "jpeg"
        if (
            not isinstance(source, bytes)
            or self.stored_size(size) == size
            or self.mode == "RGBA"
            or self._is_tiny(size)
        ):
            return "tiled"
        return "jpeg" if is_lossy(pillow.open_image(source), source) else "tiled"

    def _is_tiny(self, size: Size) -> bool:
        """A tiny JPEG's subsampled colour would resize badly, so "tiled" stores its pixels."""
        return self.codec == "tiled" and self._raw_bytes(size) <= RAW_UP_TO_BYTES

    def _kept_jpeg(self, data: bytes) -> StoredImage | None:
        # Pillow is slow to open a file, so a plain JPEG without EXIF data is measured by Stoker's own parser.
        frame = parse_frame(data)
        if frame is not None and not frame.has_metadata:
            size, orientation = frame.size, 1
        else:
            image = pillow.open_image(data)
            size, orientation = image.size, self._orientation(image)
        is_kept = self.stored_size(size) == size and not self._is_tiny(size)
        return _coefficient_tiles(data, size, orientation) if is_kept else None

    def _store_pixels(self, image: Image.Image, codec: str) -> StoredImage:
        if codec == "jpeg" and (stored := _coefficient_tiles(self._as_jpeg(image), image.size, 1)):
            return stored
        return self._store_array(pillow.pixels_of(image))

    def _store_array(self, pixels: Array) -> StoredImage:
        tiles, size = pack_samples(pixels), pixels.shape[:2]
        if png := png_of_drawing(pixels, len(tiles)):
            report(_DRAWING)
            return StoredImage(ENCODED, np.frombuffer(png, np.uint8), *size)
        return StoredImage(SAMPLE_TILES, tiles, *size)


def _coefficient_tiles(jpeg: bytes, size: Size, orientation: int) -> StoredImage | None:
    coefficients = read_coefficients(jpeg)
    if coefficients is None or (coefficients.width, coefficients.height) != size:
        return None
    tiles = pack_coefficients(coefficients, orientation)
    if tiles is None:
        return None
    return StoredImage(COEFFICIENT_TILES, tiles, *pillow.upright_size(size, orientation), orientation)


def jpeg_of(tiles: Array, orientation: int) -> bytes:
    """A JPEG file with the coefficients of these tiles, and with their orientation as its EXIF data."""
    coefficients = unpack_coefficients(tiles, orientation)
    fits = max(coefficients.height, coefficients.width) <= LONGEST_JPEG_SIDE
    jpeg = write_jpeg(coefficients, pillow.exif_of(orientation), pillow.SIGNATURE.encode()) if fits else None
    if jpeg is None:
        raise CorruptDatasetError("the tiles hold a size or a coefficient that no JPEG can have")
    return jpeg
