"""An image set on disk: the files from which every contender builds its own format."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .image_sets import BAND_SCALE, PHOTO_SUFFIXES, ImageSet

_MANIFEST = "manifest.json"


class CorpusError(Exception):
    """The photos cannot make an image set."""


class Corpus:
    """Sample `i` is `files[labels[i]]`. A label names a picture, so the checks can tell if the two match."""

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / _MANIFEST).read_text())
        self.folder = folder
        self.files: list[Path] = [folder / name for name in manifest["files"]]
        self.labels: NDArray[np.int64] = np.arange(manifest["samples"], dtype=np.int64) % len(self.files)
        self.mean_colours: NDArray[np.float64] = np.array(manifest["mean_colours"])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[bytes | NDArray[np.uint8], int]:
        """A file's bytes or an array of pixels, and the label."""
        path = self.path(index)
        return np.load(path) if path.suffix == ".npy" else path.read_bytes(), int(self.labels[index])

    def path(self, index: int) -> Path:
        return self.files[index % len(self.files)]

    def size(self, index: int) -> tuple[int, int]:
        """An image's width and height."""
        path = self.path(index)
        if path.suffix == ".npy":
            return np.load(path, mmap_mode="r").shape[1::-1]
        with Image.open(path) as image:
            return image.size

    def total_bytes(self) -> int:
        return int(np.array([path.stat().st_size for path in self.files])[self.labels].sum())


def find_photos(folder: Path) -> list[Path]:
    """The images under `folder`, shuffled repeatably so that the first few thousand represent all classes."""
    photos = sorted(path for path in folder.rglob("*") if path.suffix.lower() in PHOTO_SUFFIXES)
    random.Random(0).shuffle(photos)
    return photos


def prepare(images: ImageSet, photos: Sequence[Path], samples: int, work: Path) -> Corpus:
    """Make the image set under `work`, unless these photos have made it there before."""
    photos = [photo for photo in photos if photo.suffix.lower() in images.source_suffixes][:4000]
    if not photos:
        raise CorpusError(
            f"the {images.name} images are made from {', '.join(images.source_suffixes)} files; found none"
        )
    sources = repr([(photo.name, photo.stat().st_size) for photo in photos])
    folder = work / f"{images.name}-{samples}-{hashlib.sha256(sources.encode()).hexdigest()[:8]}"
    if not (folder / _MANIFEST).exists():
        folder.mkdir(parents=True, exist_ok=True)
        names = [f"{number:05}{images.suffix}" for number in range(min(len(photos), images.distinct, samples))]
        colours = []
        for number, name in enumerate(names):
            try:
                images.write(photos, number, folder / name)
                colours.append(_mean_colour(folder / name))
            except OSError as error:
                raise CorpusError(
                    f"cannot make {images.name} image {number} from {photos[number].name}: {error}"
                ) from error
        (folder / _MANIFEST).write_text(json.dumps({"files": names, "samples": samples, "mean_colours": colours}))
    return Corpus(folder)


def _mean_colour(path: Path) -> list[float]:
    """The mean without a tenth at each edge, which crops seldom reach."""
    if path.suffix == ".npy":
        pixels = np.load(path)
    elif path.suffix == ".tif":
        import tifffile

        pixels = tifffile.imread(path)[..., :3] / BAND_SCALE
    else:
        with Image.open(path) as image:
            image.draft("RGB", (64, 64))
            pixels = np.asarray(image.convert("RGB"))
    height, width = pixels.shape[:2]
    middle = pixels[height // 10 : height - height // 10, width // 10 : width - width // 10]
    return [round(float(level), 1) for level in middle.mean(axis=(0, 1))]
