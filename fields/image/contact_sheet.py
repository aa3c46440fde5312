"""Drawing samples side by side, with their captions, masks, boxes and keypoints."""

from __future__ import annotations

import colorsys
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...dataset_format.common.errors import StokerError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.files.atomic import atomic_write
from . import pillow

_PAPER, _INK, _CHECKS = (255, 255, 255), (32, 32, 32), (204, 240)
_GAP, _FONT_SIZE, _LINE_HEIGHT, _CHECK_SIDE = 8, 12, 15, 8
_MASK_OPACITY = 0.5
#: A keypoint's radius, and the colours of the first and the second of a pair: usually the left and the right.
_DOT, _SIDES = 3, ((0, 220, 255), (255, 140, 0))
_MOST_COLUMNS, _MOST_LINES = 8, 3


class Tile(NamedTuple):
    """One picture of a sheet."""

    pixels: Array  # uint8, (H, W) or (H, W, C) with 1, 3 or 4 channels.
    caption: str = ""  # Up to three lines. Each is cut to the tile's width.
    mask: Array | None = None  # Integer labels, (H, W). Label 0 is left clear.
    boxes: Array | None = None  # (N, 4): left, top, right and bottom, in the image's pixels.
    box_labels: Sequence[str] | None = None
    instances: Array | None = None  # bool, (N, H, W). Each is tinted and outlined, so overlapping ones stay visible.
    keypoints: Array | None = None  # (N, K, 3): x, y and visibility, in the image's pixels.
    skeleton: Sequence[Sequence[int]] = ()
    flip_pairs: Sequence[Sequence[int]] = ()  # The two keypoints of a pair differ in colour.

    def fitted(self, side: int) -> Tile:
        """Scale the tile so that its longer side is `side`. Doing so early keeps large photos from filling memory."""
        image = pillow.image_from(np.atleast_3d(self.pixels))
        scale = side / max(image.size)
        size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        # Small images are enlarged without smoothing, so that the preview shows their actual pixels.
        resized = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
        mask, boxes = self.mask, self.boxes
        if mask is not None:
            labels = Image.fromarray(np.asarray(mask, np.int32).reshape(mask.shape[:2]))
            mask = np.asarray(labels.resize(size, Image.Resampling.NEAREST))
        if boxes is not None:
            boxes = np.asarray(boxes, np.float64).reshape(-1, 4) * scale
        instances, keypoints = self.instances, self.keypoints
        if instances is not None and instances.size:
            rows, columns = (
                (2 * np.arange(new) + 1) * old // (2 * new)
                for new, old in zip(size[::-1], instances.shape[1:], strict=True)
            )
            instances = instances[:, rows[:, None], columns]
        if keypoints is not None:
            keypoints = keypoints * (scale, scale, 1)
        pixels = pillow.pixels_of(resized)
        return self._replace(pixels=pixels, mask=mask, boxes=boxes, instances=instances, keypoints=keypoints)


def draw_sheet(tiles: Sequence[Tile], columns: int | None = None, side: int = 160) -> Image.Image:
    """The tiles in rows, each scaled to a longer side of `side`. A notebook shows the result inline."""
    if not tiles:
        raise UsageError("there are no samples to draw")
    columns = min(columns or min(math.ceil(math.sqrt(len(tiles) * 2)), _MOST_COLUMNS), len(tiles))
    captions = [tile.caption.splitlines()[:_MOST_LINES] for tile in tiles]
    across, down = side + _GAP, side + _GAP + 2 + _LINE_HEIGHT * max(map(len, captions))
    sheet = Image.new("RGB", (_GAP + columns * across, _GAP + math.ceil(len(tiles) / columns) * down), _PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for number, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        picture = _picture(tile.fitted(side), font)
        sheet.paste(picture, (left + (side - picture.width) // 2, top + side - picture.height))
        for row, line in enumerate(lines):
            text = _shortened(line, font, side)
            pen.text((left + (side - font.getlength(text)) // 2, top + side + 2 + row * _LINE_HEIGHT), text, _INK, font)
    return sheet


def save_sheet(sheet: Image.Image, path: str | os.PathLike[str]) -> None:
    """Save in the format that the extension names."""
    file_format = Image.registered_extensions().get(os.path.splitext(path)[1].lower())
    if file_format not in ("PNG", "JPEG", "WEBP"):
        raise UsageError(f"cannot write {os.fspath(path)}: a preview's name ends in .png, .jpg or .webp")
    try:
        with atomic_write(path) as file:
            sheet.save(file, file_format)
    except OSError as error:
        raise StokerError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error


def _picture(tile: Tile, font: Any) -> Image.Image:
    pixels = tile.pixels.astype(np.float32)
    if pixels.shape[2] == 4:
        rows, columns = np.indices(pixels.shape[:2]) // _CHECK_SIDE
        alpha = pixels[..., 3:] / 255
        pixels = pixels[..., :3] * alpha + np.take(_CHECKS, (rows + columns) % 2)[..., None] * (1 - alpha)
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    if tile.mask is not None:
        labels, places = np.unique(tile.mask, return_inverse=True)
        colours = np.array([_colour(int(label)) for label in labels])[places.reshape(tile.mask.shape)]
        pixels = pixels + (colours - pixels) * (_MASK_OPACITY * (tile.mask != 0))[..., None]
    if tile.instances is not None and tile.instances.size:
        pixels = _with_instances(pixels, tile.instances)
    picture = Image.fromarray(np.rint(pixels).astype(np.uint8))
    if tile.boxes is not None:
        _draw_boxes(picture, tile.boxes, tile.box_labels, font)
    if tile.keypoints is not None:
        _draw_keypoints(picture, tile)
    return picture


def _with_instances(pixels: Array, instances: Array) -> Array:
    pixels, shown = pixels.astype(np.float32), np.flatnonzero(instances.any(axis=(1, 2))).tolist()
    for number in shown:
        pixels[instances[number]] += (_colour(number + 1) - pixels[instances[number]]) * _MASK_OPACITY
    for number in shown:
        around = np.pad(instances[number], 1, mode="edge")
        inside = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
        pixels[instances[number] & ~inside] = _colour(number + 1)
    return pixels


def _draw_keypoints(picture: Image.Image, tile: Tile) -> None:
    """Visible keypoints are dots, and those that COCO marks as hidden are rings."""
    pen, sides = ImageDraw.Draw(picture), {n: _SIDES[side] for pair in tile.flip_pairs for side, n in enumerate(pair)}
    objects = np.clip(np.nan_to_num(np.asarray(tile.keypoints)), -max(picture.size), 2 * max(picture.size))
    for number, points in enumerate(objects.tolist()):
        for first, second in tile.skeleton:
            if points[first][2] > 0 and points[second][2] > 0:
                pen.line([*points[first][:2], *points[second][:2]], _colour(number + 1), 2)
        for keypoint, (x, y, visibility) in enumerate(points):
            if visibility > 0:
                colour = sides.get(keypoint, _PAPER)
                inks = (None, colour) if visibility == 1 else (colour, _INK)
                pen.ellipse((x - _DOT, y - _DOT, x + _DOT, y + _DOT), *inks)


def shown_levels(values: Array) -> Array:
    """Values such as depth or spectral bands as an image: their first three channels, or else their first."""
    values = np.atleast_3d(values)
    return np.dstack([_stretched(values[..., band]) for band in range(3 if values.shape[2] >= 3 else 1)])


def _stretched(band: Array) -> Array:
    """The outer fiftieths are clipped, so that a few extreme values do not leave all others one shade. NaN is black."""
    finite = band[np.isfinite(band)].astype(np.float64)
    least, low, high, most = np.percentile(finite, (0, 2, 98, 100)) if finite.size else np.zeros(4)
    low, high = (low, high) if low < high else (least, most)
    levels: Array = np.nan_to_num((band - low) * 255 / (high - low or 1)).clip(0, 255)
    return np.rint(levels).astype(np.uint8)


def _draw_boxes(picture: Image.Image, boxes: Array, labels: Sequence[str] | None, font: Any) -> None:
    pen = ImageDraw.Draw(picture)
    inside = np.clip(np.nan_to_num(boxes), 0, [picture.width - 1, picture.height - 1] * 2)
    for number, box in enumerate(inside.tolist()):
        (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
        label = _shortened(labels[number], font, picture.width) if labels else ""
        colour = _colour(sum(label.encode()) if label else number)
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        if label:
            pen.rectangle((left, top, left + font.getlength(label) + 3, top + _LINE_HEIGHT - 1), colour)
            pen.text((left + 2, top), label, _INK, font)


def _colour(label: int) -> tuple[int, ...]:
    """A colour for a label. Hues step by the golden ratio, which keeps those of consecutive labels far apart."""
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.6, 1))


def _shortened(text: str, font: Any, width: int) -> str:
    """Fit text into `width` pixels by cutting its middle, since paths and class names differ most at their ends."""
    # Without FreeType, Pillow's own font knows only Latin-1.
    known = 0x10FFFF if isinstance(font, ImageFont.FreeTypeFont) else 0xFF
    text = text if len(text) <= width else text[: width // 2] + text[-width // 2 :]
    text = "".join(mark if mark.isprintable() and ord(mark) <= known else "?" for mark in text)
    short, keep = text, len(text) // 2
    while font.getlength(short) > width and keep > 0:
        short, keep = f"{text[:keep]}...{text[-keep:]}", keep - 1
    return short
