"""What Stoker must know of image file formats where Pillow does not read them, or reads only a part of them."""

from __future__ import annotations

import contextlib
import io
import re
import struct
import zlib
from typing import Any

import numpy as np
from PIL import PngImagePlugin, TiffImagePlugin

from ...dataset_format.common.account import Remark, report
from ...dataset_format.common.errors import UsageError
from .record import DTYPES

PNG_START = b"\x89PNG\r\n\x1a\n"

#: `write_dataset` replaces this sentence with the flag that does the same.
ARRAY_ADVICE = "An NDArrayField keeps every value"
#: What `deep_advice` says, which `write_dataset` replaces likewise.
DEEP_ADVICE = re.compile(r"ImageField\(dtype='\w+', channels=\d+\) keeps every value")

#: A HEIF file whose list of brands names the HEVC codec. AVIF uses the same container, and Pillow reads that.
_HEIC_START = re.compile(rb"....ftyp(?!avi)(?:....){0,6}?he[iv][cxms]", re.DOTALL)
_PNG_CHUNK = struct.Struct(">I4s")
#: The chunks of compressed metadata, and what comes before the zlib stream in each.
_PNG_METADATA = {
    b"iCCP": re.compile(rb"[^\0]*\0\0"),
    b"zTXt": re.compile(rb"[^\0]*\0\0"),
    b"iTXt": re.compile(rb"[^\0]*\0\x01\0[^\0]*\0[^\0]*\0"),
}
_BITS_TAG, _BANDS_TAG, _SAMPLE_FORMAT_TAG = 258, 277, 339
_UNSIGNED, _PNG_GRAY_AND_ALPHA = 1, 4
#: What Pillow says of a TIFF that it has parsed, but has no mode for.
NO_TIFF_MODE = ("unknown pixel mode", "Invalid value for samples per pixel")
_LARGE_METADATA = Remark("ignored", "colour profiles or comments of over a megabyte in PNGs")


def deep_advice(dtype: str, channels: int) -> str:
    return f"ImageField(dtype={dtype!r}, channels={channels}) keeps every value"


def dtype_for(found: np.dtype[Any]) -> str:
    """The first of an image field's dtypes that holds all values of this type, or float32 if none does."""
    return next((name for name in DTYPES if np.can_cast(found, name)), "float32")


def tiff_dtype(tags: Any) -> str:
    """The dtype of the image field that suits a TIFF with these of Pillow's tags."""
    bits, is_unsigned = max(tags.get(_BITS_TAG, (1,))), max(tags.get(_SAMPLE_FORMAT_TAG, (_UNSIGNED,))) == _UNSIGNED
    return "float32" if bits > 16 or not is_unsigned else "uint16" if bits > 8 else "uint8"


def is_heic(data: Any) -> bool:
    return _HEIC_START.match(data) is not None


def is_tiff(data: Any) -> bool:
    return bytes(data[:4]) in TiffImagePlugin.PREFIXES


def without_large_metadata(data: bytes) -> bytes:
    """Cut from a PNG the profiles and comments that are so large that Pillow would refuse the whole file.

    Pillow's limit can only be raised for the whole process, and every program that loads the file would have to.
    """
    at, limit = len(PNG_START), PngImagePlugin.MAX_TEXT_CHUNK
    while data.startswith(PNG_START) and at + _PNG_CHUNK.size <= len(data):
        size, kind = _PNG_CHUNK.unpack_from(data, at)
        end = at + _PNG_CHUNK.size + size + 4
        if kind in _PNG_METADATA and (header := _PNG_METADATA[kind].match(data, at + _PNG_CHUNK.size, end)):
            with contextlib.suppress(zlib.error):
                if len(zlib.decompressobj().decompress(data[header.end() : end], limit + 1)) > limit:
                    report(_LARGE_METADATA)
                    data, end = data[:at] + data[end:], at
        at = end
    return data


def bands_and_bits(image: Any, data: bytes | None) -> tuple[int, int]:
    """The number of bands in the file and their depth, which Pillow's mode hides if it has no mode for them."""
    if image.format == "TIFF":
        return int(image.tag_v2.get(_BANDS_TAG, 1)), max(image.tag_v2.get(_BITS_TAG, (1,)))
    bits = image.info.get("bit_depth", 8)  # pillow-heif sets it.
    if data is not None and image.format == "PNG":
        bits = data[24]
        if data[25] == _PNG_GRAY_AND_ALPHA:  # With 16 bits, Pillow opens it as RGBA.
            return 2, bits
    elif data is not None and image.format == "PPM" and (match := re.match(rb"P[36](?:(?:\s|#.*\n)+(\d+)){3}", data)):
        bits = int(match[1]).bit_length()
    elif data is not None and image.format == "AVIF" and (at := data.find(b"pixi", 0, 4096)) > 0:
        bits = data[at + 9]
    elif data is not None and image.format == "JPEG2000" and (at := data.find(b"\xff\x4f\xff\x51")) >= 0:
        bits = (data[at + 42] & 0x7F) + 1
    return len(image.getbands()), bits


def deep_tiff_error(data: Any) -> UsageError:
    """The error for a sound TIFF whose bands and depth fit none of Pillow's modes."""
    file = io.BytesIO(data)
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if data[2] == 43 else 8))  # 43 marks a BigTIFF.
    file.seek(tags.next)
    tags.load(file)
    bands, bits = tags.get(_BANDS_TAG, 1), max(tags.get(_BITS_TAG, (1,)))
    layout = f"{bands} band{'s' * (bands != 1)} of {bits} bits"
    advice = deep_advice(tiff_dtype(tags), bands)
    return UsageError(f"it is a TIFF with {layout}, which is not a gray or a colour image of 8 bits. {advice}")
