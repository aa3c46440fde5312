"""Comparing a transform of torchvision's or timm's with its translation."""

import functools
import random

import numpy as np
import torch
from PIL import Image

from stoker import Loader
from stoker.transforms import from_torchvision
from support import load, picture
from support.augmenting import assert_same_distribution

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def plan_of(path, transform, **options):
    """The image's lines in `explain()`."""
    with Loader(path, 4, pipelines={"image": from_torchvision(transform, **options), "label": None}) as loader:
        return _plan_of(loader)


def _plan_of(loader):
    return [line.strip().removeprefix("image: ") for line in loader.explain().splitlines() if "image: " in line]


def python_steps(path, transform, **options):
    """The steps that are not compiled, but for the last, which only views the finished batch as a tensor."""
    return _python_steps(plan_of(path, transform, **options))


def _python_steps(plan):
    names = [line.partition(" (Python)")[0] for line in plan if "(Python)" in line]
    return [name for name in names if name != "ToTensor"]


def originals(transform, images):
    """What the transform itself gives for each PIL image or array, with every generator seeded."""
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    images = (Image.fromarray(image.squeeze()) if isinstance(image, np.ndarray) else image for image in images)
    with torch.inference_mode():
        return np.stack([np.asarray(transform(image)) for image in images])


def translated(path, transform, count=None, **options):
    """What the translation gives for each image, or `count` times for the first."""
    indices = {} if count is None else {"indices": [0] * count}
    return load(path, from_torchvision(transform, **options), batch_size=64, drop_last=False, **indices)


def compiled(path, transform, count=None, python=()):
    """As `translated`. It also checks that the steps that run as Python are those of `python`."""
    indices = {} if count is None else {"indices": [0] * count}
    with Loader(path, 64, seed=0, pipelines={"image": from_torchvision(transform), "label": None}, **indices) as loader:
        assert _python_steps(_plan_of(loader)) == list(python)
        return np.concatenate([np.asarray(images) for (images,) in loader])


def levels_apart(found, expected, std=STD):
    """For each normalised image, the mean difference in 8-bit levels."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return (np.abs(found - expected) * 255 * np.reshape(std, (-1, 1, 1))).mean(axis=(1, 2, 3))


@functools.cache
def subject(height=60, width=76):
    """An image whose colours show where a crop came from, and whose texture shows how it was filtered."""
    y, x = np.mgrid[:height, :width]
    ramps = np.stack([x / width, y / height, 0.5 + 0.5 * np.sin(x / 9) * np.cos(y / 7)], axis=-1)
    return (
        20 + 90 * ramps + 0.3 * picture(height, width) + 40 * (picture(height * 4, width * 4)[::4, ::4] / 255)
    ).astype(np.uint8)


def statistics(images, std=STD):
    """Numbers that describe the colour, geometry and sharpness of each CHW image, in levels."""
    scale = np.float32(255 * np.reshape(std, (-1, 1, 1)))
    # A few images at a time stay in the CPU's cache, which is several times as fast.
    parts = [_statistics(images[start : start + 32] * scale) for start in range(0, len(images), 32)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _statistics(levels):
    gray, (height, width) = levels.mean(axis=1), levels.shape[2:]
    means = levels.mean(axis=(2, 3))
    tints = levels - gray[:, None]
    tints -= (means - means.mean(axis=1, keepdims=True))[..., None, None]
    return {
        **{f"mean of channel {channel}": means[:, channel] for channel in range(levels.shape[1])},
        "contrast": gray.std(axis=(1, 2)),
        "colour": np.sqrt(np.einsum("ncyx,ncyx->nyx", tints, tints) / levels.shape[1]).mean(axis=(1, 2)),
        "left less right": (levels[:, 0, :, : width // 2] - levels[:, 0, :, -(width // 2) :]).mean(axis=(1, 2)),
        "top less bottom": (gray[:, : height // 2] - gray[:, -(height // 2) :]).mean(axis=(1, 2)),
        "detail across": 4 * np.abs(np.diff(gray, axis=2)).mean(axis=(1, 2)),
        "detail down": 4 * np.abs(np.diff(gray, axis=1)).mean(axis=(1, 2)),
        "corner": gray[:, -3:, -3:].mean(axis=(1, 2)),
        "centre": gray[:, height // 2 - 2 : height // 2 + 2, width // 2 - 2 : width // 2 + 2].mean(axis=(1, 2)),
    }


def differing_statistics(found, expected, std=STD):
    """The statistics whose distributions differ.

    Some take only a few values, so that a rounding difference would move a whole step of the distribution. Noise of one
    level is added to hide that.
    """
    assert (found.shape[1:], found.dtype) == (expected.shape[1:], expected.dtype)
    rng, theirs, names = np.random.default_rng(0), statistics(expected, std), []
    for name, ours in statistics(found, std).items():
        try:
            assert_same_distribution(*(values + rng.normal(size=len(values)) for values in (ours, theirs[name])))
        except AssertionError:
            names.append(name)
    return names
