"""Small files and common steps for the tests of how `from_torchvision` treats single steps."""

import numpy as np
import torchvision.transforms as v1

from . import encode, picture, write_images
from .recipes import MEAN, STD, compiled, originals

SAME = [picture(48, 64, seed) for seed in range(3)]
MIXED = [picture(48 + 9 * seed, 80 - 7 * seed, seed) for seed in range(3)]
GRAY = [picture(48, 64, seed, 1) for seed in range(3)]
RESIZE, NORMALIZE, TENSOR = v1.Resize((40, 44)), v1.Normalize(MEAN, STD), v1.ToTensor()


def write_files(folder):
    return {
        "same": (write_images(folder / "same.stoker", SAME), SAME),
        "mixed": (write_images(folder / "mixed.stoker", [MIXED[0], *(encode(p, "PNG") for p in MIXED[1:])]), MIXED),
        "gray": (write_images(folder / "gray.stoker", GRAY, mode="L"), GRAY),
    }


def assert_same(file, steps, python=(), most=1.0):
    (path, images), recipe = file, v1.Compose(steps)
    found, expected = compiled(path, recipe, python=python), originals(recipe, images)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    level = 1 if found.dtype == np.uint8 or expected.max() > 8 else 1 / 255 if expected.min() >= 0 else 1 / 58
    assert np.abs(found.astype(float) - expected).mean() <= most * level
