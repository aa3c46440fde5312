"""`ImageField`, and `RGBImageField`, which is the same field with FFCV's arguments."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageColor

from ...dataset_format.common.arguments import one_of, probability, real_number, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, StokerError, UsageError
from ...dataset_format.common.limits import check_image_size
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import DEEP_IMAGES, TILES
from ...dataset_format.write.encoder import Arena, Malloc, require_features
from ...pipeline.interop.dtypes import dtype_name
from ..base import BuiltinField, Read
from . import losses, pillow
from .arrays import check_value_count, tiff_of
from .deep_encoding import store_values
from .encoding import WRITE_MODES, FfcvEncoder, ImageEncoder, StoredImage, jpeg_kernels
from .inputs import is_array, read_input
from .record import (
    CHANNELS,
    COEFFICIENT_TILES,
    DTYPES,
    ENCODED,
    IMAGE_RECORD,
    MOST_CHANNELS,
    MOST_RECORDED_CHANNELS,
    RAW,
    SAMPLE_TILES,
    STORAGE_KINDS,
)

if TYPE_CHECKING:
    from ...pipeline.operation import Operation

_TILED_CODECS = ("tiled", "tiled-jpeg")
CODECS = ("auto", *_TILED_CODECS, "jpeg", "raw")


class ImageField(BuiltinField):
    """An image of any size: encoded bytes, a path, a PIL image, an array or a tensor.

    By default it is 8-bit colour. With `dtype` or `channels`, every value is kept as it is, in tiles.

    Args:
        codec: "tiled" loads fastest and adds no loss: it stores a JPEG's coefficients, and any other
            image's pixels, in tiles. "tiled-jpeg" first encodes those other images as JPEGs. "auto" keeps
            encoded files as they are, and stores arrays, PIL images and tiny images as pixels. "jpeg" keeps
            the JPEGs that Stoker's decoder can read, and encodes all else as such. "raw" stores pixels.
        mode: "RGB", "L" or "RGBA": the channels that decoders deliver.
        max_resolution: The longest side. Larger images are shrunk, and with "auto" or "tiled" encoded
            as JPEG if they were lossy, and stored without loss if not.
        quality: The quality of the JPEGs that are encoded.
        layout: The order of an array's axes, "hwc" or "chw".
        apply_orientation: Whether images are turned upright as their EXIF data says.
        background: The colour to put behind transparent pixels, such as "white", "#808080" or (255, 255, 255).
            Without one, the modes "RGB" and "L" drop the transparency, with a warning.
        dtype: "uint8", "uint16" or "float32". Values are never scaled, and one that does not fit exactly is refused.
        channels: The number of bands that each image has, in place of a `mode`. A TIFF's pages count as bands.
    """

    type_name = "image"
    last_codec = len(STORAGE_KINDS) - 1

    dtype: np.dtype[Any] = np.dtype(np.uint8)
    #: The number of bands if every value is kept, and None if images are converted to the mode.
    _bands: int | None = None

    def __init__(
        self,
        codec: str = "auto",
        mode: str = "RGB",
        max_resolution: int | None = None,
        quality: int = 90,
        *,
        layout: str = "hwc",
        apply_orientation: bool = True,
        background: str | tuple[int, int, int] | None = None,
        dtype: Any = "uint8",
        channels: int | None = None,
    ) -> None:
        self.codec = one_of("codec", codec, CODECS)
        self.mode = one_of("mode", mode, tuple(CHANNELS))
        self.dtype = np.dtype(one_of("dtype", dtype if isinstance(dtype, str) else dtype_name(dtype), DTYPES))
        self.max_resolution = None if max_resolution is None else whole_number("max_resolution", max_resolution, 1)
        self.quality = whole_number("quality", quality, 1, 100)
        self.layout = one_of("layout", layout, ("hwc", "chw"))
        self.apply_orientation = apply_orientation
        self.background = None if background is None else colour_of(background)
        if background is not None and mode == "RGBA":
            raise UsageError("a background replaces the transparency, and the mode RGBA keeps it. Choose one of them")
        if codec in ("jpeg", "tiled-jpeg") and mode == "RGBA":
            raise UsageError("JPEG has no alpha channel. Use codec='auto', 'tiled' or 'raw' with mode='RGBA'")
        if channels is not None or self.dtype != np.uint8:
            self._keep_values(CHANNELS[mode] if channels is None else channels)

    def _keep_values(self, channels: int) -> None:
        self._bands = whole_number("channels", channels, 1, MOST_CHANNELS)
        if self.mode != "RGB" and CHANNELS[self.mode] != channels:
            raise UsageError(f"mode={self.mode!r} does not have channels={channels}. Leave the mode out")
        self.mode = next((mode for mode, count in CHANNELS.items() if count == channels), self.mode)
        for name, allowed in (("codec", ("auto", "tiled")), ("max_resolution", (None,)), ("background", (None,))):
            if getattr(self, name) not in allowed:
                raise UsageError(
                    f"with dtype or channels, every value is kept as it is, in tiles, so {name}="
                    f"{getattr(self, name)!r} does not apply. Leave it out"
                )

    @property
    def channels(self) -> int:
        return self._bands or CHANNELS[self.mode]

    @property
    def is_deep(self) -> bool:
        # Whether the images are anything but 8-bit gray, RGB or RGBA. They then have kernels of their own.
        return self.dtype != np.uint8 or self.channels not in CHANNELS.values()

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return IMAGE_RECORD

    @property
    def possible_features(self) -> int:
        return TILES * (self.codec in _TILED_CODECS or bool(self._bands)) | DEEP_IMAGES * self.is_deep

    def parameters(self) -> dict[str, Any]:
        return {"dtype": self.dtype.name, "channels": self.channels} if self.is_deep else {"mode": self.mode}

    def prepare_to_write(self) -> None:
        # Load the compiled code once, so that forked workers inherit it.
        if self._bands:
            jpeg_kernels().crc32_of(self._store(np.zeros((1, 1), np.uint8), 1).data, 0)
        elif self.codec in _TILED_CODECS:
            for codec in _TILED_CODECS:
                stored = ImageField(codec)._encoder().store(pillow.encoded(Image.new("RGB", (8, 8)), "JPEG"))
            jpeg_kernels().crc32_of(stored.data, 0)
        elif self.codec != "raw":
            stored = ImageEncoder("jpeg", "L", None, self.quality, False).store(Image.new("L", (8, 8)))
            jpeg_kernels().crc32_of(stored.data, 0)

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        source = value if self._bands and is_array(value) else read_input(value, self.layout)
        try:
            stored = self._store(source, self.channels)
        except StokerError as error:
            if isinstance(value, str | os.PathLike):
                raise type(error)(f"{os.fspath(value)}: {error}") from error.__cause__
            raise
        if stored.codec == ENCODED and self.codec not in _TILED_CODECS:
            losses.report_slow(stored.data.data)
        if self.is_deep:
            require_features(malloc, DEEP_IMAGES)
        size = stored.height, stored.width
        destination[0] = *_pointers(stored, malloc), *size, stored.codec, *self._recorded_depth(), stored.orientation

    def _store(self, source: Any, channels: int) -> StoredImage:
        if self._bands:
            return store_values(source, self.dtype, channels, self.layout, self.apply_orientation)
        return self._encoder().store(source)

    def _recorded_depth(self) -> tuple[int, int]:
        """A record's `channels` and `bit_depth`."""
        return min(self.channels, MOST_RECORDED_CHANNELS), 8 * self.dtype.itemsize

    def decode(self, record: Any, read: Read) -> Any:
        """Return the image as an array of shape (H, W, C). An encoded image is decoded by Pillow."""
        return np.array(self.pixels(record, read))

    def pixels(self, record: Any, read: Read) -> Array:
        # This is `decode` for the loader's decoders. The result is read-only, and raw pixels are not copied.
        data, shape = read(record["data_ptr"]), (int(record["height"]), int(record["width"]), self.channels)
        self._check_record(record)
        if record["codec"] == SAMPLE_TILES:
            from .tiling import unpack_samples

            check_image_size(*shape[:2])
            check_value_count(math.prod(shape), "the image's")
            return unpack_samples(data, shape, self.dtype)
        if record["codec"] == RAW:
            check_image_size(*shape[:2])
            if len(data) != shape[0] * shape[1] * shape[2] or not len(data):
                raise CorruptDatasetError("the pixels do not fit the image's size")
            return data.reshape(shape)
        try:
            image = pillow.open_image(data.data if record["codec"] <= ENCODED else self.as_file(record, read))
            if sorted(image.size) == sorted(shape[:2]):
                image = pillow.in_mode(pillow.loaded(image), self.mode, int(record["orientation"]))
        except UsageError as error:
            raise CorruptDatasetError(f"Pillow cannot decode it here: {error}") from error
        if (image.height, image.width) != shape[:2]:
            raise CorruptDatasetError(f"the image's size is {image.height}x{image.width}, not that in its record")
        return pillow.pixels_of(image)

    def as_file(self, record: Any, read: Read) -> bytes:
        # The image as a file: its stored bytes, a JPEG with the coefficients of its tiles, or a PNG of its pixels.
        # A deep image becomes a TIFF.
        self._check_record(record)
        if self.is_deep:
            return tiff_of(self.pixels(record, read))
        if record["codec"] == COEFFICIENT_TILES:
            from .tiling import jpeg_of

            return jpeg_of(read(record["data_ptr"]), int(record["orientation"]))
        if record["codec"] in (RAW, SAMPLE_TILES):
            return pillow.encoded(pillow.image_from(self.pixels(record, read)), "PNG")
        return read(record["data_ptr"]).tobytes()

    def _check_record(self, record: Any) -> None:
        is_known = record["codec"] <= self.last_codec and 1 <= record["orientation"] <= 8
        if self.is_deep:
            is_known = record["codec"] == SAMPLE_TILES and record["orientation"] == 1
        if not is_known or (record["channels"], record["bit_depth"]) != self._recorded_depth():
            raise CorruptDatasetError("the image's record does not fit the file's description")

    def get_decoder_class(self) -> type[Operation]:
        from .decoders import SimpleRGBImageDecoder

        return SimpleRGBImageDecoder

    def _encoder(self) -> ImageEncoder:
        options = self.codec, self.mode, self.max_resolution, self.quality, self.apply_orientation
        if self.codec in _TILED_CODECS:
            from .tiling import TileEncoder

            return TileEncoder(*options, background=self.background)
        return ImageEncoder(*options, background=self.background)


class RGBImageField(ImageField):
    """`ImageField` with FFCV's arguments. As in FFCV, a PIL image's pixels are stored without turning them.

    Args:
        write_mode: "raw" stores pixels and "jpg" JPEGs. "smart" stores large images as JPEGs, and
            "proportion" a share of all images.
        max_resolution: The longest side. Larger images are shrunk.
        smart_threshold: With "smart", the most bytes of pixels that are stored raw. None stores all raw.
        jpeg_quality: The quality of the JPEGs that are encoded.
        compress_probability: With "proportion", the share of JPEGs. Each image's content decides whether it is
            one, so the same images always give the same file.
        mode: "RGB", "L" or "RGBA".
        background: The colour to put behind transparent pixels, as in `ImageField`.
    """

    type_name = "image"

    def __init__(
        self,
        write_mode: str = "raw",
        max_resolution: int | None = None,
        smart_threshold: int | None = None,
        jpeg_quality: int = 90,
        compress_probability: float = 0.5,
        *,
        mode: str = "RGB",
        background: str | tuple[int, int, int] | None = None,
    ) -> None:
        self.write_mode = one_of("write_mode", write_mode, WRITE_MODES)
        self.smart_threshold = None if smart_threshold is None else real_number("smart_threshold", smart_threshold, 0)
        self.jpeg_quality = int(real_number("jpeg_quality", jpeg_quality, 1, 100))
        self.compress_probability = self.proportion = probability("compress_probability", compress_probability)
        if mode == "RGBA" and write_mode != "raw":
            raise UsageError("JPEG has no alpha channel. Use write_mode='raw' with mode='RGBA'")
        codec = "raw" if write_mode == "raw" else "jpeg"
        super().__init__(codec, mode, max_resolution, self.jpeg_quality, background=background)

    def _encoder(self) -> ImageEncoder:
        shared = self.codec, self.mode, self.max_resolution, self.jpeg_quality, self.apply_orientation
        return FfcvEncoder(*shared, self.write_mode, self.smart_threshold, self.proportion, background=self.background)


def colour_of(colour: Any) -> tuple[int, ...]:
    """Red, green and blue from a CSS colour, from text such as "0,0,0", or from three numbers."""
    try:
        text = colour if isinstance(colour, str) else ",".join(map(str, colour))
        levels = ImageColor.getrgb(f"rgb({text})" if text[:1].isdigit() else text)
    except (TypeError, ValueError):
        levels = (256, 256, 256)
    if len(levels) != 3 or max(levels) > 255:
        raise UsageError(f"the background must be an opaque colour, such as white, #808080 or 0,0,0; got {colour!r}")
    return levels


def _pointers(stored: StoredImage, malloc: Malloc) -> tuple[int, int]:
    """Store an image's data and its seek index, if it has one, and return the pointers to them."""
    if stored.codec in (COEFFICIENT_TILES, SAMPLE_TILES):
        require_features(malloc, TILES)
        if isinstance(malloc, Arena):
            return malloc.adopt(stored.data, jpeg_kernels().crc32_of, in_parts=True), 0
    if stored.seek_index is None:
        return _place(stored.data, malloc), 0
    # The writer's own `malloc` can take arrays without a copy. A field that wraps this one may pass another.
    if isinstance(malloc, Arena):
        return malloc.adopt(stored.data, jpeg_kernels().crc32_of), malloc.adopt(stored.seek_index)
    return _place(stored.data, malloc), _place(stored.seek_index, malloc)


def _place(data: Array, malloc: Malloc) -> int:
    pointer, buffer = malloc(data.size)
    buffer.reshape(data.shape)[...] = data
    return pointer
