"""Comparing augmentations with torchvision's."""

import numpy as np
import pytest
import torch
from PIL import Image

from support import load


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On a busy machine, torch's threads spin for each other far longer than tiny inputs take."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def augment(path, operations, count, **options):
    """`count` draws from the file's first image."""
    return load(path, operations, indices=[0] * count, batch_size=256, **options)


def as_pil(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def reference(transform, images):
    return np.stack([np.asarray(transform(as_pil(pixels))).reshape(pixels.shape) for pixels in images])


def unfused_blend(first, second, factor):
    """`PIL.Image.blend`, with the product rounded before the sum."""
    base, other = np.asarray(first, np.float32), np.asarray(second, np.float32)
    levels = np.clip(base + np.float32(factor) * (other - base), 0, 255).astype(np.uint8)
    return Image.frombytes(first.mode, first.size, levels.tobytes())


def assert_close(found, expected, mean, most=255, what=""):
    """Each image is within `mean` levels on average, and `most` anywhere."""
    assert found.shape == expected.shape, what
    errors = np.abs(found.astype(int) - expected).reshape(len(found), -1)
    assert errors.mean(axis=1).max() <= mean, what
    assert errors.max() <= most, what


def assert_same_distribution(found, expected):
    """The two-sample Kolmogorov-Smirnov test, at a level of 0.0001."""
    found, expected = np.sort(np.ravel(found)), np.sort(np.ravel(expected))
    points = np.concatenate([found, expected])
    gaps = np.searchsorted(found, points, "right") / len(found) - np.searchsorted(expected, points, "right") / len(
        expected
    )
    assert np.abs(gaps).max() < 2.23 * np.sqrt(1 / len(found) + 1 / len(expected))
