"""Reporting what an 8-bit image field does not keep of an image, and why an image will be slow to load.

Everything here goes to the account of the write that is in progress; see `dataset_format/common/account.py`.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from PIL import Image

from ...dataset_format.common.account import Remark, report, sample_facts
from . import formats, pillow

DEEP_FLAG_CURE = (
    "--column <field>=deep keeps every value, in an image field; --column <field>=array does too, in an array field"
)
_SCALED = "images of more than 8 bits, which load with 0..65535 scaled to 0..255"
_CUT = "images of floats, which load cut to whole numbers from 0 to 255"
_BANDS = "images with further bands, which do not load"
_FRAMES = "images with several frames or pages, of which only the first loads"
_ANIMATED = Remark("warning", _FRAMES, "For a folder of GIFs, --videos keeps all", "A VideoField keeps all")
_NO_DEEP_READER = Remark(
    "warning",
    "images of more than 8 bits, which load with 8",
    "Stoker cannot read this format's further bits. Save the images as PNG or TIFF",
    "To keep every value, save the images as PNG or TIFF, and give the ImageField a dtype",
)
_HIDDEN_COLOURS = "images with transparent pixels, whose hidden colours show once the transparency is dropped"
_BACKGROUND_CURES = ("--background white puts a colour behind them", "background='white' puts a colour behind them")
_TRANSPARENT_AS_JPEG = Remark("warning", _HIDDEN_COLOURS, *_BACKGROUND_CURES)
_TRANSPARENT = Remark(
    "warning",
    _HIDDEN_COLOURS,
    f"{_BACKGROUND_CURES[0]}; --mode RGBA keeps the transparency",
    f"{_BACKGROUND_CURES[1]}; mode='RGBA' keeps the transparency",
)
HEIC_AS_PNG = Remark(
    "warning",
    "HEIC images, which are stored without loss as much larger PNGs, so that loading needs no HEIC decoder",
    "--codec jpeg stores them in less room",
    "codec='jpeg' stores them in less room",
)
_JPEG_MASK_CURE = "If the labels were exact before, save the masks as PNG, from their originals or after rounding"
JPEG_MASK = Remark(
    "warning", "masks saved as JPEG, whose compression makes up labels along edges", _JPEG_MASK_CURE, _JPEG_MASK_CURE
)
_TURNED_WITHOUT_MASK = Remark(
    "warning",
    "images that their EXIF data turns or mirrors, with masks that are not turned",
    "If the masks were drawn without regard to EXIF, pass --no-orientation",
    "If the masks were drawn without regard to EXIF, pass apply_orientation=False to the image's field",
)
_TURNED_WITHOUT_CANVAS = Remark(
    "warning",
    "images that their EXIF data turns, with boxes or keypoints whose canvas_size is not turned",
    "These annotations were made without regard to EXIF, so pass --no-orientation",
    "These annotations were made without regard to EXIF, so pass apply_orientation=False to the image's field",
)


def report_depth(image: Image.Image, data: bytes | None) -> None:
    """Report the bits, bands and frames of a loaded image that will not reach a batch. `data` is its file, if any."""
    (bands, bits), frames = formats.bands_and_bits(image, data), 1
    # The further images in a JPEG (MPO) or a HEIC are previews and depth maps that cameras add.
    if data is not None and image.format not in ("MPO", "HEIF"):
        with contextlib.suppress(Exception):  # Damage after the first frame does not concern the stored image.
            frames = getattr(image, "n_frames", 1)

    def warn(what: str, span: tuple[float, float] | None = None) -> None:
        own = len(pillow.mode_of_values(image)) if image.mode in ("P", "PA") else bands
        report(Remark("warning", what, DEEP_FLAG_CURE, formats.deep_advice(_dtype_of(image, bits), own * frames)), span)

    if image.mode == "F":
        values = np.asarray(image)
        if not np.array_equal(values, np.clip(np.floor(values), 0, 255)):
            warn(_CUT, _span(values))
    elif image.mode.startswith("I"):
        values = np.asarray(image)
        if not np.array_equal(values, np.clip(values, 0, 65535) // 257 * 257):  # Such levels are 8 bits, stretched.
            warn(_SCALED, _span(values))
    elif bits > 8 and image.format in ("PNG", "TIFF"):
        # Pillow has kept only each value's high byte, so the range is known to within 256.
        low, high = _span(np.asarray(image)[..., :3]) or (0, 0)
        warn(_SCALED, (low * 256, high * 256 + 255))
    elif bits > 8:
        report(_NO_DEEP_READER)
    if bands > len(image.mode.removesuffix("X") if image.mode.startswith("RGB") else image.getbands()):
        warn(_BANDS)
    if frames > 1 and image.format == "GIF":
        report(_ANIMATED)
    elif frames > 1:
        warn(_FRAMES)


def _dtype_of(image: Any, bits: int) -> str:
    """The dtype of the image field that would keep this image's values."""
    if image.format == "TIFF":
        return formats.tiff_dtype(image.tag_v2)
    return "uint16" if bits == 16 else formats.dtype_for(np.asarray(image).dtype)


def report_transparency(codec: str) -> None:
    """JPEG has no alpha channel, so with that codec the cure cannot be to keep it."""
    report(_TRANSPARENT_AS_JPEG if codec.endswith("jpeg") else _TRANSPARENT)


def report_slow(data: Any) -> None:
    """Report why Pillow, and not Stoker's own decoder, will have to decode this stored file."""
    cure = "codec='tiled' would load faster, and adds no loss"  # The command's summary gives its own advice.
    report(Remark("slow", f"{_kind_of(pillow.open_image(data))}, which Pillow decodes", python_cure=cure))


def note_orientation(role: str, orientation: int, size: tuple[int, int]) -> None:
    """Compare the orientations of a sample's "image" and "mask". `size` is (width, height) before turning.

    A mask without EXIF data may have been drawn on the photo as a viewer shows it, or on its pixels as they are
    stored. Only a quarter turn of a photo that is not square leaves a sign of which it was.
    """
    facts = sample_facts()
    if role in facts:  # Only the first image and the first mask are compared.
        return
    facts[role] = orientation, np.sign(size[0] - size[1]) if orientation > 4 or role == "mask" else 0
    if "image" in facts and "mask" in facts:
        (image_turn, image_aspect), (mask_turn, mask_aspect) = facts["image"], facts["mask"]
        if image_turn != 1 and mask_turn == 1 and image_aspect * mask_aspect >= 0:
            report(_TURNED_WITHOUT_MASK)
    if role == "image":
        _compare_canvas(facts)


def note_canvas(size: tuple[int, int]) -> None:
    """Note the (width, height) that a sample's coordinates refer to, which shows if they missed a quarter turn."""
    facts = sample_facts()
    if "canvas" not in facts:
        facts["canvas"] = np.sign(size[0] - size[1])
        _compare_canvas(facts)


def _compare_canvas(facts: dict[str, Any]) -> None:
    if "image" in facts and facts["image"][1] * facts.get("canvas", 0) > 0:
        report(_TURNED_WITHOUT_CANVAS)


def _span(values: Any) -> tuple[float, float] | None:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else None


def _kind_of(image: Any) -> str:
    if image.format not in ("JPEG", "MPO"):
        return f"{image.format} files"
    if image.mode == "CMYK":
        return "CMYK JPEGs"
    if image.info.get("progressive"):
        return "progressive JPEGs"
    luma, *chroma = [(across, down) for _, across, down, _ in image.layer]
    if max(luma) > 2 or any(sampling != (1, 1) for sampling in chroma):
        return "JPEGs with unusual chroma sampling"
    return "JPEGs with RGB colours, several scans or a flaw in their data"
