"""Deciding how an image is stored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...dataset_format.layout import Array
from . import pillow
from .record import CHANNELS, ENCODED, INDEXED_JPEG, RAW

#: Decoding so few pixels would cost more than storing them, and their subsampled colour resizes badly.
RAW_UP_TO_BYTES = 16 << 10

_LOSSY_FORMATS = {"JPEG", "MPO", "AVIF", "JPEG2000"}


class StoredImage(NamedTuple):
    codec: int
    data: Array  # Bytes, or pixels of any strides.
    height: int
    width: int
    orientation: int = 1
    seek_index: Array | None = None


@dataclass(frozen=True)
class ImageEncoder:
    codec: str
    mode: str
    max_resolution: int | None
    quality: int
    apply_orientation: bool

    def store(self, source: bytes | Image.Image | Array) -> StoredImage:
        if isinstance(source, bytes):
            return self._store_encoded(source)
        if isinstance(source, Image.Image):
            pillow.loaded(source)
            return self._store_decoded(source, self._orientation(source), "raw")
        if self.codec != "jpeg" and source.shape[2] == CHANNELS[self.mode] and self._fits(source.shape[:2]):
            return _raw(source)
        return self._store_decoded(pillow.image_from(source), 1, "raw")

    def _store_encoded(self, data: bytes) -> StoredImage:
        image = pillow.open_image(data)
        is_tiny = image.width * image.height * CHANNELS[self.mode] <= RAW_UP_TO_BYTES
        may_keep = self._fits(image.size) and (self.codec == "jpeg" or (self.codec == "auto" and not is_tiny))
        if may_keep and image.format in ("JPEG", "MPO") and (stored := _indexed(data, image, self._orientation(image))):
            return stored
        # Decoding it whole now keeps a damaged file from failing in the middle of a training run.
        orientation = self._orientation(pillow.loaded(image))
        if may_keep and self.codec == "auto":
            pillow.in_mode(image, self.mode)
            size = pillow.upright_size(image.size, orientation)
            return StoredImage(ENCODED, np.frombuffer(data, np.uint8), *size, orientation)
        return self._store_decoded(image, orientation, "jpeg" if _is_lossy(image, data) else "png")

    def _store_decoded(self, image: Image.Image, orientation: int, natural_codec: str) -> StoredImage:
        image = pillow.in_mode(image, self.mode, orientation)
        if self.max_resolution is not None and not self._fits(image.size):
            image = pillow.shrunk(image, self.max_resolution)
        codec = self.codec
        if codec == "auto":
            is_tiny = image.width * image.height * CHANNELS[self.mode] <= RAW_UP_TO_BYTES
            codec = "raw" if is_tiny else "png" if self.mode == "RGBA" and natural_codec == "jpeg" else natural_codec
        if codec == "raw":
            return _raw(pillow.pixels_of(image))
        if codec == "jpeg":
            data = pillow.encoded(image, "JPEG", quality=self.quality)
            if stored := _indexed(data, image, 1):
                return stored
        else:
            data = pillow.encoded(image, "PNG", compress_level=1)
        return StoredImage(ENCODED, np.frombuffer(data, np.uint8), image.height, image.width)

    def _fits(self, size: tuple[int, ...]) -> bool:
        return self.max_resolution is None or max(size) <= self.max_resolution

    def _orientation(self, image: Image.Image) -> int:
        return pillow.orientation_of(image) if self.apply_orientation else 1


def _raw(pixels: Array) -> StoredImage:
    return StoredImage(RAW, pixels, pixels.shape[0], pixels.shape[1])


def _indexed(data: bytes, image: Image.Image, orientation: int) -> StoredImage | None:
    from ..jpeg.indexer import build_index

    index = build_index(data)
    if index is None:
        return None
    size = pillow.upright_size(image.size, orientation)
    return StoredImage(INDEXED_JPEG, np.frombuffer(data, np.uint8), *size, orientation, index)


def _is_lossy(image: Image.Image, data: bytes) -> bool:
    if image.format == "WEBP":
        lossy, lossless = data.find(b"VP8 "), data.find(b"VP8L")
        return lossy >= 0 and not 0 <= lossless < lossy
    return image.format in _LOSSY_FORMATS or image.info.get("compression") in ("jpeg", "tiff_jpeg")
