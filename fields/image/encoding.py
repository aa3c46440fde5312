"""Deciding how each image is stored: as pixels, as a JPEG with a seek index, or as a file that Pillow decodes.

`ImageEncoder` follows `ImageField`'s options, and `FfcvEncoder` follows FFCV's write modes. The encoder for tiles is in
`tiling.py`.
"""

from __future__ import annotations

import functools
import hashlib
import zlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from ...dataset_format.common.account import report
from ...dataset_format.common.limits import check_image_size
from ...dataset_format.common.memory import Array
from . import losses, pillow
from .inputs import ImageSource
from .record import CHANNELS, ENCODED, INDEXED_JPEG, RAW

if TYPE_CHECKING:
    from ..jpeg.markers import Frame

#: With codec "auto", images up to this size are stored as pixels. Copying them is cheaper than decoding them, and a
#: tiny JPEG's subsampled colour would resize badly.
RAW_UP_TO_BYTES = 16 << 10

_JPEG_START = b"\xff\xd8"
_JPEG_FORMATS = ("JPEG", "MPO")
_LOSSY_FORMATS = (*_JPEG_FORMATS, "AVIF", "HEIF", "JPEG2000")

Size = tuple[int, int]  # Width and height, as Pillow orders them.

WRITE_MODES = ("raw", "jpg", "smart", "proportion")


class StoredImage(NamedTuple):
    """What the field writes for one image. `codec` is one of the storage kinds in `record.py`."""

    codec: int
    data: Array  # An encoded file's bytes, or an array of pixels that need not be contiguous.
    height: int
    width: int
    orientation: int = 1
    seek_index: Array | None = None


@dataclass
class ImageEncoder:
    """Turns an image into a `StoredImage`. The options are those of `ImageField`."""

    codec: str
    mode: str
    max_resolution: int | None
    quality: int
    apply_orientation: bool
    background: tuple[int, ...] | None = field(default=None, kw_only=True)

    def store(self, source: ImageSource) -> StoredImage:
        if isinstance(source, bytes):
            return self._store_encoded(source)
        if isinstance(source, Image.Image):
            codec = self._codec_for(pillow.loaded(source), source.size)
            return self._store_pixels(self._prepared(self._accounted(source), self._turns_pil_images()), codec)
        size = source.shape[1], source.shape[0]
        codec = self._codec_for(source, size)
        if codec != "jpeg" and source.shape[2] == CHANNELS[self.mode] and self.stored_size(size) == size:
            return self._store_array(source)
        return self._store_pixels(self._prepared(self._accounted(pillow.image_from(source)), False), codec)

    def _accounted(self, image: Image.Image, data: bytes | None = None) -> Image.Image:
        """Report what the field does not keep of an opened image. Every image that Pillow reads must pass here.

        The result is the image itself, or a new one if it was put on the background. `data` is the image's file.
        """
        if image.format in _JPEG_FORMATS:  # It has nothing to lose, and stays undecoded so that it can be drafted.
            return image
        losses.report_depth(pillow.loaded(image), data)
        if self.mode == "RGBA" or not pillow.is_transparent(image):
            return image
        if self.background is not None:
            return pillow.on_background(image, self.background)
        losses.report_transparency(self.codec)
        return image

    def _codec_for(self, source: ImageSource, size: Size) -> str:
        """Which of "raw", "jpeg" and "auto" applies to this image."""
        return "raw" if self.codec == "auto" and self._raw_bytes(size) <= RAW_UP_TO_BYTES else self.codec

    def _scaled(self, side: int, ratio: float) -> int:
        return round(side * ratio)

    def _turns_pil_images(self) -> bool:
        return self.apply_orientation

    def _store_encoded(self, data: bytes) -> StoredImage:
        if self.codec != "raw" and data.startswith(_JPEG_START) and (stored := self._kept_jpeg(data)):
            return stored
        opened = pillow.open_image(data)
        image = self._accounted(opened, data)
        codec = self._codec_for(data, image.size)
        if codec == "auto" and self.stored_size(image.size) == image.size:
            if image is not opened or image.format == "HEIF":  # The file's own bytes would not load as this image.
                if image.format == "HEIF" and self.mode != "RGBA":
                    report(losses.HEIC_AS_PNG)
                return self._store_pixels(self._prepared(image, self.apply_orientation), "png")
            # Decoding it whole now keeps a damaged file from failing in the middle of a training run.
            orientation = self._orientation(pillow.loaded(image))
            pillow.in_mode(image.crop((0, 0, 1, 1)), self.mode)
            size = pillow.upright_size(image.size, orientation)
            return StoredImage(ENCODED, np.frombuffer(data, np.uint8), *size, orientation)
        if codec == "auto":
            codec = "jpeg" if is_lossy(image, data) and self.mode != "RGBA" else "png"
        return self._store_pixels(self._prepared(image, self.apply_orientation, may_draft=True), codec)

    def _kept_jpeg(self, data: bytes) -> StoredImage | None:
        """Index the JPEG and keep its bytes. Return None if it must be changed, or if Stoker cannot decode it."""
        frame = jpeg_kernels().parse_frame(data)
        if frame is None or self.stored_size(frame.size) != frame.size or self._codec_for(data, frame.size) == "raw":
            return None
        # Opening it with Pillow takes half as long as indexing it, so that is done only if it may have EXIF.
        if frame.has_metadata:
            return _indexed(data, frame, self._orientation(pillow.open_image(data)))
        check_image_size(frame.size[1], frame.size[0])
        return _indexed(data, frame, 1)

    def _prepared(self, image: Image.Image, turn: bool, may_draft: bool = False) -> Image.Image:
        """Return the image at its stored size and in the field's mode. If `turn`, its EXIF orientation is applied."""
        if image.format not in _JPEG_FORMATS:
            pillow.loaded(image)  # Pillow applies a TIFF's orientation when it loads it, which can change its size.
        size = self.stored_size(image.size)
        if size == image.size:
            result = pillow.in_mode(pillow.loaded(image), self.mode)
        else:
            result = pillow.shrunk(image, self.mode, size, may_draft)
        return pillow.upright(result, self._orientation(image)) if turn else result

    def _store_pixels(self, image: Image.Image, codec: str) -> StoredImage:
        if codec == "jpeg":
            data = self._as_jpeg(image)
            if (frame := jpeg_kernels().parse_frame(data)) and (stored := _indexed(data, frame, 1)):
                return stored
        elif codec == "png":
            data = pillow.encoded(image, "PNG", compress_level=1)
        else:
            return self._store_array(pillow.pixels_of(image))
        return StoredImage(ENCODED, np.frombuffer(data, np.uint8), image.height, image.width)

    def _store_array(self, pixels: Array) -> StoredImage:
        return StoredImage(RAW, pixels, pixels.shape[0], pixels.shape[1])

    def _as_jpeg(self, image: Image.Image) -> bytes:
        # Stoker's decoders do not take subsampled JPEGs of only a few columns, and subsampling those saves nothing.
        return pillow.encoded(image, "JPEG", quality=self.quality, subsampling=2 if image.width >= 8 else 0)

    def stored_size(self, size: Size) -> Size:
        """The size that an image is stored at, once it is shrunk to `max_resolution`."""
        if self.max_resolution is None or max(size) <= self.max_resolution:
            return size
        ratio = self.max_resolution / max(size)
        return max(self._scaled(size[0], ratio), 1), max(self._scaled(size[1], ratio), 1)

    def _raw_bytes(self, size: Size) -> int:
        width, height = self.stored_size(size)
        return width * height * CHANNELS[self.mode]

    def _orientation(self, image: Image.Image) -> int:
        orientation = pillow.orientation_of(image) if self.apply_orientation else 1
        losses.note_orientation("image", orientation, image.size)
        return orientation


@functools.cache
def jpeg_kernels() -> ModuleType:
    """Import the JPEG indexer on first use, because it imports numba, which `stoker.fields` must not."""
    from ..jpeg import indexer

    return indexer


def _indexed(data: bytes, frame: Frame, orientation: int) -> StoredImage | None:
    index = jpeg_kernels().build_index(data, frame)
    if index is None:
        return None
    height, width = pillow.upright_size(frame.size, orientation)
    return StoredImage(INDEXED_JPEG, np.frombuffer(data, np.uint8), height, width, orientation, index)


def is_lossy(image: Image.Image, data: bytes) -> bool:
    if image.format == "WEBP":
        lossy, lossless = data.find(b"VP8 "), data.find(b"VP8L")
        return lossy >= 0 and not 0 <= lossless < lossy
    return image.format in _LOSSY_FORMATS or image.info.get("compression") in ("jpeg", "tiff_jpeg")


@dataclass
class FfcvEncoder(ImageEncoder):
    """Chooses between pixels and JPEG as FFCV's write modes do. The options are those of `RGBImageField`."""

    write_mode: str
    smart_threshold: float | None
    proportion: float

    def _codec_for(self, source: ImageSource, size: Size) -> str:
        if self.write_mode == "smart":
            is_jpeg = self.smart_threshold is not None and self._raw_bytes(size) > self.smart_threshold
        elif self.write_mode == "proportion":
            is_jpeg = _content_fraction(source) < self.proportion
        else:
            is_jpeg = self.write_mode == "jpg"
        return "jpeg" if is_jpeg else "raw"

    def _scaled(self, side: int, ratio: float) -> int:
        return int(side * ratio)  # FFCV rounds down, and scripts rely on the sizes that result.

    def _turns_pil_images(self) -> bool:
        return False


def _content_fraction(source: ImageSource) -> float:
    """Hash the image to a number that is uniform in [0, 1).

    A random generator is not used, because its draws would depend on which worker encodes the image.
    """
    checksum = zlib.crc32(source if isinstance(source, bytes) else source.tobytes())
    mixed = hashlib.blake2b(checksum.to_bytes(4, "little"), digest_size=4).digest()
    return int.from_bytes(mixed, "little") / 2**32
