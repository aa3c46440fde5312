"""The colour transforms and the blur against torchvision on PIL images."""

import itertools

import numba
import numpy as np
import pytest
import torch
from PIL import Image
from support import MEAN, STD, load, picture, write_images
from support.augmenting import (
    assert_close,
    assert_same_distribution,
    augment,
    one_torch_thread,  # noqa: F401
    reference,
)
from torchvision.transforms import v2

from stoker import Loader, PipelineError, UsageError, transforms
from stoker.fields.decoders import CenterCropRGBImageDecoder
from stoker.pipeline.simd.access import load as simd_load
from stoker.pipeline.simd.access import store
from stoker.pipeline.simd.span import span_of
from stoker.pipeline.simd.tables import look_up
from stoker.transforms import (
    ColorJitter,
    GaussianBlur,
    NormalizeImage,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
    ToTensor,
    ToTorchImage,
)

#: A name, its arguments, and whether every level must be Pillow's.
FIXED = [
    *[
        ("ColorJitter", {name: (x, x)}, False)
        for name in ("brightness", "contrast", "saturation")
        for x in (0, 0.6, 1.7)
    ],
    *[("ColorJitter", {"hue": (x, x)}, False) for x in (-0.5, -0.07, 0.001, 0.1, 0.5)],
    ("RandomGrayscale", {"p": 1}, True),
    *[("RandomSolarize", {"threshold": x, "p": 1}, True) for x in (0, 100.5, 128, 256)],
    *[("RandomPosterize", {"bits": x, "p": 1}, True) for x in (1, 5, 8)],
    ("RandomInvert", {"p": 1}, True),
    ("RandomAutocontrast", {"p": 1}, True),
    ("RandomEqualize", {"p": 1}, True),
    *[("RandomAdjustSharpness", {"sharpness_factor": x, "p": 1}, False) for x in (0, 0.5, 2)],
]
BLURS = [(1, 1.0), (3, 0.1), (3, 0.4), (9, 2.0), (23, 1.3), ((3, 11), 3.0), ((7, 1), 50.0)]


def awkward_images(height, width, channels):
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 256, (height, width, channels), np.uint8)
    return [picture(height, width, 1, channels), noise, noise // 128 * 255, np.full_like(noise, 255), noise // 9 + 90]


@pytest.fixture(scope="module", params=[(37, 53, 3), (64, 64, 3), (37, 53, 1), (3, 3, 3), (1, 2, 1)], ids=str)
def stored(request, tmp_path_factory):
    images = awkward_images(*request.param)
    path = tmp_path_factory.mktemp("colour") / "images.stoker"
    return write_images(path, images, mode="RGB" if request.param[2] == 3 else "L"), images


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One image, for drawing from many times."""
    image = np.random.default_rng(1).integers(60, 190, (9, 9, 3), np.uint8)
    image[0, 0] = 150, 100, 60
    return write_images(tmp_path_factory.mktemp("colour") / "small.stoker", [image]), image


def test_fixed_parameters_give_torchvisions_pixels(stored):
    path, images = stored
    for name, arguments, is_exact in FIXED:
        found = load(path, [getattr(transforms, name)(**arguments)])
        expected = reference(getattr(v2, name)(**arguments), images)
        assert_close(found, expected, mean=0 if is_exact else 0.2, most=0 if is_exact else 7, what=(name, arguments))


def test_every_way_to_look_up_bytes_agrees_with_numpy():
    @numba.njit
    def look_up_thrice(table, indices, found):
        for at in range(0, len(indices), 64):  # Each width takes other instructions.
            store(span_of(found[0]), at, look_up(span_of(table), simd_load(span_of(indices), at, 64)))
        for at in range(0, len(indices), 32):
            store(span_of(found[1]), at, look_up(span_of(table), simd_load(span_of(indices), at, 32)))
        for at in range(0, len(indices), 16):
            store(span_of(found[2]), at, look_up(span_of(table), simd_load(span_of(indices), at, 16)))

    table, indices = (np.random.default_rng(seed).permutation(256).astype(np.uint8) for seed in (0, 1))
    found = np.zeros((3, 256), np.uint8)
    look_up_thrice(table, indices, found)
    assert (found == table[indices]).all()


def test_blur_gives_torchvisions_pixels(stored):
    path, images = stored
    for size, sigma in BLURS:
        if np.max(size) // 2 < min(images[0].shape[:2]):
            expected = reference(v2.GaussianBlur(size, sigma), images)
            assert_close(load(path, [GaussianBlur(size, sigma)]), expected, mean=0.1, most=1, what=(size, sigma))


def test_blur_takes_four_channels(tmp_path):
    images = awkward_images(20, 27, 4)
    found = load(write_images(tmp_path / "rgba.stoker", images, mode="RGBA"), [GaussianBlur(7, 1.5)])
    assert_close(found, reference(v2.GaussianBlur(7, 1.5), images), mean=0.1, most=1)


def test_real_photos_match_torchvision(photo_paths, tmp_path):
    images = [np.asarray(Image.open(path).convert("RGB").resize((224, 224))) for path in photo_paths[::50]]
    path = write_images(tmp_path / "photos.stoker", images)
    for name, arguments, _ in [*FIXED, ("GaussianBlur", {"kernel_size": 9, "sigma": 1.5}, False)]:
        expected = reference(getattr(v2, name)(**arguments), images)
        assert_close(load(path, [getattr(transforms, name)(**arguments)]), expected, 0.2, what=(name, arguments))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ColorJitter", {"brightness": 0.4}),
        ("ColorJitter", {"brightness": 1.5}),
        ("ColorJitter", {"contrast": (0.2, 1.1)}),
        ("ColorJitter", {"saturation": 0.8}),
        ("ColorJitter", {"hue": 0.3}),
        ("ColorJitter", {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}),
        ("GaussianBlur", {"kernel_size": 7}),
        ("RandomGrayscale", {}),
        ("RandomInvert", {}),
        ("RandomSolarize", {"threshold": 100, "p": 0.2}),
        ("RandomPosterize", {"bits": 2}),
        ("RandomAutocontrast", {}),
        ("RandomAdjustSharpness", {"sharpness_factor": 2}),
    ],
)
def test_random_parameters_have_torchvisions_distribution(small, name, arguments):
    path, image = small
    torch.manual_seed(0)
    found = augment(path, [getattr(transforms, name)(**arguments)], 1000)
    expected = reference(getattr(v2, name)(**arguments), [image] * 1000)
    for y, x, channel in [(0, 0, 0), (0, 0, 2), (4, 4, 1)]:
        assert_same_distribution(found[:, y, x, channel], expected[:, y, x, channel])


def test_jitter_takes_its_changes_in_every_order_equally(small):
    path, image = small
    changes = {"brightness": 1.9, "contrast": 2.5, "saturation": 3.0, "hue": 0.2}
    steps = [v2.ColorJitter(**{name: (amount, amount)}) for name, amount in changes.items()]
    orders = np.concatenate([reference(v2.Compose(list(order)), [image]) for order in itertools.permutations(steps)])
    found = augment(path, [ColorJitter(**{name: (amount, amount) for name, amount in changes.items()})], 2400)
    errors = np.abs(found[:, None].astype(int) - orders).mean(axis=(2, 3, 4))
    assert errors.min(axis=1).max() < 0.5
    counts = np.bincount(errors.argmin(axis=1), minlength=24)
    assert 60 < counts.min() <= counts.max() < 140


def test_neighbours_become_one_step_and_keep_their_own_draws(small):
    path, _ = small
    steps = [RandomInvert(), ColorJitter(0.4, 0.4), RandomPosterize(3), RandomSolarize(99), RandomEqualize()]
    steps += [RandomGrayscale(0.5), RandomInvert()]
    apart = [operation for step in steps for operation in (step, GaussianBlur(1))]
    assert np.array_equal(augment(path, steps, 200), augment(path, apart, 200))
    assert "RandomInvert + ColorJitter + RandomPosterize" in Loader(path, pipelines={"image": steps}).explain()


def test_a_transform_after_the_change_of_layout_gives_the_same_pixels(small):
    path, _ = small
    late = augment(path, [ToTensor(), ToTorchImage(), ColorJitter(0.4, hue=0.2), GaussianBlur(3)], 8)
    assert np.array_equal(late.transpose(0, 2, 3, 1), augment(path, [ColorJitter(0.4, hue=0.2), GaussianBlur(3)], 8))


def test_arguments_may_change_between_epochs(small):
    path, image = small
    invert = RandomInvert(p=0)
    loader = Loader(path, pipelines={"image": [RandomGrayscale(0), invert]})
    assert np.array_equal(next(iter(loader))[0][0], image)
    invert.p = 1
    assert np.array_equal(next(iter(loader))[0][0], 255 - image)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ColorJitter", {"brightness": -0.1}, "brightness.*-0.1"),
        ("ColorJitter", {"contrast": (1.2, 0.8)}, r"contrast.*\(1.2, 0.8\)"),
        ("ColorJitter", {"saturation": (1, 2, 3)}, "saturation.*pair"),
        ("ColorJitter", {"hue": 0.6}, "hue.*0.6"),
        ("ColorJitter", {"hue": float("nan")}, "hue.*nan"),
        ("RandomGrayscale", {"p": 1.5}, "p must.*1.5"),
        ("RandomSolarize", {"threshold": 300}, "threshold.*300"),
        ("RandomSolarize", {"threshold": 0.5}, "Give 127.5"),
        ("RandomPosterize", {"bits": 9}, "bits.*9"),
        ("RandomAdjustSharpness", {"sharpness_factor": -1}, "sharpness_factor.*-1"),
        ("GaussianBlur", {"kernel_size": 4}, "odd, not 4"),
        ("GaussianBlur", {"kernel_size": 3, "sigma": 0}, "sigma.*0"),
        ("GaussianBlur", {"kernel_size": (3, 3, 3)}, "kernel_size.*pair"),
    ],
)
def test_a_bad_argument_is_named_with_its_transform(name, arguments, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        getattr(transforms, name)(**arguments)


def test_unsuitable_images_are_refused_at_construction(small, tmp_path):
    path, _ = small
    with pytest.raises(PipelineError, match=r"ColorJitter.*uint8.*before NormalizeImage"):
        Loader(path, pipelines={"image": [NormalizeImage(MEAN, STD), ColorJitter(0.4)]})
    with pytest.raises(PipelineError, match=r"GaussianBlur.*kernel_size=9.*4x4"):
        Loader(path, pipelines={"image": [CenterCropRGBImageDecoder(4), GaussianBlur(9)]})
    rgba = write_images(tmp_path / "rgba.stoker", [picture(8, 8, channels=4)], mode="RGBA")
    with pytest.raises(PipelineError, match=r"RandomInvert.*1 or 3 channels.*have 4"):
        Loader(rgba, pipelines={"image": [RandomInvert()]})
