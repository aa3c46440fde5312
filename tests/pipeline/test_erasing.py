"""RandomErasing against torchvision's."""

import numpy as np
import pytest
import torch
from support import write_images
from support.augmenting import assert_same_distribution, augment
from torchvision.transforms import v2

from stoker import Loader, PipelineError, UsageError
from stoker.transforms import Convert, RandomErasing, ToTensor, ToTorchImage, View

HEIGHT, WIDTH, LEVEL = 24, 41, 200


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    image = np.full((HEIGHT, WIDTH, 3), LEVEL, np.uint8)
    return write_images(tmp_path_factory.mktemp("erasing") / "image.stoker", [image])


def rectangles(images):
    """(top, left, height, width) of each image's change, which must be a whole rectangle."""
    changed = images != LEVEL
    rows, columns = changed.any(axis=(2, 3)), changed.any(axis=(1, 3))
    assert np.array_equal(changed.sum(axis=(1, 2, 3)), 3 * rows.sum(1) * columns.sum(1))
    return np.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)], axis=1)


@pytest.mark.parametrize("arguments", [{}, {"p": 1, "scale": (0.5, 1.0), "ratio": (0.5, 4.0)}])
def test_rectangles_have_torchvisions_distribution(path, arguments):
    torch.manual_seed(0)
    erase, image = v2.RandomErasing(**arguments), torch.full((3, HEIGHT, WIDTH), LEVEL, dtype=torch.uint8)
    expected = rectangles(torch.stack([erase(image) for _ in range(2000)]).permute(0, 2, 3, 1).numpy())
    found = rectangles(augment(path, [RandomErasing(**arguments)], 4000))
    for column in range(4):
        assert_same_distribution(found[:, column], expected[:, column])
    assert (found[:, :2] + found[:, 2:]).max(axis=0).tolist() == [HEIGHT, WIDTH]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_each_channel_takes_its_value(path, dtype):
    images = augment(path, [*[Convert(dtype)] * (dtype != np.uint8), RandomErasing(1, value=(1, 2, 3))], 20)
    assert images.dtype == dtype
    assert rectangles(images)[:, 2].all()
    assert np.unique(images.reshape(-1, 3), axis=0).tolist() == [[1, 2, 3], [LEVEL] * 3]


def test_images_with_their_channels_first_are_erased_alike(path):
    erase = RandomErasing(value=(1, 2, 3))
    planar = augment(path, [ToTorchImage(channels_last=False), View(np.uint8), erase], 20)
    assert np.array_equal(planar.transpose(0, 2, 3, 1), augment(path, [erase], 20))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_random_values_are_independent_standard_normal_noise(path, dtype):
    steps = [Convert(dtype), RandomErasing(1, value="random"), ToTensor(), ToTorchImage()]
    images, _ = next(iter(Loader(path, 64, seed=0, indices=[0] * 64, pipelines={"image": steps})))
    images = images.permute(0, 2, 3, 1).float().numpy()
    assert rectangles(images)[:, 2].all()
    noise = images[images != LEVEL]
    assert_same_distribution(noise, np.random.default_rng(0).standard_normal(len(noise)))
    assert max(abs(np.corrcoef(noise[:-lag], noise[lag:])[0, 1]) for lag in range(1, 100)) < 0.03


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"p": 2}, "p must.*2"),
        ({"scale": (0.1, 1.5)}, r"scale.*\(0.1, 1.5\)"),
        ({"scale": (0.3, 0.1)}, r"scale.*\(0.3, 0.1\)"),
        ({"ratio": (0, 1)}, r"ratio.*\(0, 1\)"),
        ({"value": "noise"}, "value.*noise"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(UsageError, match=f"RandomErasing.*{message}"):
        RandomErasing(**arguments)


@pytest.mark.parametrize(
    ("value", "message"), [((1, 2), "2 numbers.*3 channels"), ("random", "after NormalizeImage"), (-1, "-1.*uint8")]
)
def test_a_value_that_does_not_suit_the_images_is_refused(path, value, message):
    with pytest.raises(PipelineError, match=f"RandomErasing.*{message}"):
        Loader(path, pipelines={"image": [RandomErasing(value=value)]})
