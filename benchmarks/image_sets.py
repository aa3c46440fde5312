"""The forms in which the workloads store the user's photos."""

from __future__ import annotations

import itertools
import random
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

JPEG_SUFFIXES = (".jpg", ".jpeg")
PHOTO_SUFFIXES = (*JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm")


@dataclass(frozen=True)
class ImageSet:
    """`write(photos, number, target)` makes one image; at most `distinct` are made, and repeated up to `samples`."""

    name: str
    samples: int
    suffix: str
    write: Callable[[Sequence[Path], int, Path], None]
    distinct: int = 4000
    source_suffixes: tuple[str, ...] = PHOTO_SUFFIXES

    @property
    def is_raw(self) -> bool:
        return self.suffix == ".npy"


def _open(photo: Path, longest_side: int | None = None) -> Image.Image:
    with Image.open(photo) as source:
        image = source.convert("RGB")
    if longest_side is not None:
        image.thumbnail((longest_side, longest_side), Image.Resampling.BICUBIC)
    return image


def _save_jpeg(image: Image.Image, target: Path) -> None:
    image.save(target, "JPEG", quality=90, subsampling="4:2:0")


def _write_resized(photos: Sequence[Path], number: int, target: Path) -> None:
    _save_jpeg(_open(photos[number], 512), target)


def _write_original(photos: Sequence[Path], number: int, target: Path) -> None:
    shutil.copyfile(photos[number], target)


def _write_raw(photos: Sequence[Path], number: int, target: Path) -> None:
    np.save(target, np.asarray(_open(photos[number], 256)))


def _write_thumbnail(photos: Sequence[Path], number: int, target: Path) -> None:
    np.save(target, np.asarray(_open(photos[number]).resize((32, 32), Image.Resampling.BICUBIC)))


def _write_mosaic(photos: Sequence[Path], number: int, target: Path) -> None:
    """Tile photos at their own resolution. An enlarged photo would be smooth, and far too cheap to decode."""
    mosaic = Image.new("RGB", (4000, 3000))
    tiles = itertools.cycle(random.Random(number).sample(photos, len(photos)))
    top = 0
    while top < mosaic.height:
        left, row_height = 0, mosaic.height
        while left < mosaic.width:
            tile = _open(next(tiles))
            mosaic.paste(tile, (left, top))
            left, row_height = left + tile.width, min(row_height, tile.height)
        top += row_height
    _save_jpeg(mosaic, target)


RESIZED = ImageSet("resized", 4000, ".jpg", _write_resized)
ORIGINAL = ImageSet("original", 4000, ".jpg", _write_original, source_suffixes=JPEG_SUFFIXES)
RAW = ImageSet("raw", 4000, ".npy", _write_raw)
THUMBNAILS = ImageSet("thumbnails", 50_000, ".npy", _write_thumbnail)
MOSAICS = ImageSet("mosaics", 128, ".jpg", _write_mosaic, distinct=16)
