"""The forms in which the workloads store the user's photos."""

from __future__ import annotations

import functools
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
#: A multispectral image has this many bands. The first three are a photo's colours, times `BAND_SCALE`.
BANDS, BAND_SCALE = 13, 16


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

    @property
    def is_png(self) -> bool:
        return self.suffix == ".png"

    @property
    def is_multispectral(self) -> bool:
        return self.suffix == ".tif"


def _open(photo: Path, longest_side: int | None = None) -> Image.Image:
    with Image.open(photo) as source:
        image = source.convert("RGB")
    if longest_side is not None:
        image.thumbnail((longest_side, longest_side), Image.Resampling.BICUBIC)
    return image


def _save(image: Image.Image, target: Path, progressive: bool = False) -> None:
    if target.suffix == ".png":
        image.save(target)
    else:
        image.save(target, quality=90, subsampling="4:2:0", progressive=progressive)


def _write_resized(photos: Sequence[Path], number: int, target: Path, progressive: bool = False) -> None:
    _save(_open(photos[number], 512), target, progressive)


def _write_coco_sized(photos: Sequence[Path], number: int, target: Path) -> None:
    _save(_open(photos[number], 640), target)


def _write_original(photos: Sequence[Path], number: int, target: Path) -> None:
    shutil.copyfile(photos[number], target)


def _write_raw(photos: Sequence[Path], number: int, target: Path) -> None:
    np.save(target, np.asarray(_open(photos[number], 256)))


def _write_thumbnail(photos: Sequence[Path], number: int, target: Path) -> None:
    np.save(target, np.asarray(_open(photos[number]).resize((32, 32), Image.Resampling.BICUBIC)))


def _write_mosaic(photos: Sequence[Path], number: int, target: Path, size: tuple[int, int] = (4000, 3000)) -> None:
    """Lay photos side by side, unscaled. An enlarged photo would be smooth, and far too cheap to decode."""
    mosaic = Image.new("RGB", size)
    tiles = itertools.cycle(random.Random(number).sample(photos, len(photos)))
    top = 0
    while top < mosaic.height:
        left, row_height = 0, mosaic.height
        while left < mosaic.width:
            tile = _open(next(tiles))
            mosaic.paste(tile, (left, top))
            left, row_height = left + tile.width, min(row_height, tile.height)
        top += row_height
    _save(mosaic, target)


def _write_bands(photos: Sequence[Path], number: int, target: Path) -> None:
    """Further bands mix the colours. All get noise in their four low bits, which no packing can remove."""
    import tifffile

    _write_mosaic(photos, number, colours := target.with_suffix(".png"), size=(512, 512))
    generator, levels = np.random.default_rng(number), np.asarray(_open(colours))
    colours.unlink()
    mixture = np.vstack([np.eye(3), np.random.default_rng(0).dirichlet(np.ones(3), BANDS - 3)])
    values = (levels @ mixture.T + generator.random((*levels.shape[:2], BANDS))) * BAND_SCALE
    tifffile.imwrite(target, values.astype(np.uint16), photometric="minisblack", planarconfig="contig")


RESIZED = ImageSet("resized", 4000, ".jpg", _write_resized)
COCO_SIZED = ImageSet("coco-sized", 512, ".jpg", _write_coco_sized, distinct=512)
ORIGINAL = ImageSet("original", 4000, ".jpg", _write_original, source_suffixes=JPEG_SUFFIXES)
RAW = ImageSet("raw", 4000, ".npy", _write_raw)
THUMBNAILS = ImageSet("thumbnails", 50_000, ".npy", _write_thumbnail)
PROGRESSIVE = ImageSet("progressive", 4000, ".jpg", functools.partial(_write_resized, progressive=True))
PNGS = ImageSet("pngs", 4000, ".png", _write_resized)
LARGE_PNGS = ImageSet("large-pngs", 256, ".png", functools.partial(_write_mosaic, size=(2048, 1024)), distinct=16)
MULTISPECTRAL = ImageSet("multispectral", 256, ".tif", _write_bands, distinct=32)
MOSAICS = ImageSet("mosaics", 128, ".jpg", _write_mosaic, distinct=16)
