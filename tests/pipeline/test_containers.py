"""RandomApply and RandomChoice, and the keyed randomness of every per-sample colour augmentation."""

import numpy as np
import pytest
from support import MEAN, STD, load, picture, write_images
from support.augmenting import augment

from stoker import Loader, PipelineError, UsageError, transforms
from stoker.pipeline import Operation
from stoker.transforms import NormalizeImage, RandomApply, RandomChoice, RandomHorizontalFlip, RandomInvert

IMAGES = [picture(20, 27, seed) for seed in range(12)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("containers") / "images.stoker", IMAGES)


class Halve(Operation):
    per_sample = True

    def declare_state_and_memory(self, previous_state):
        return previous_state, None

    def generate_code(self):
        return lambda images, dst: images >> np.uint8(1)


class HalveBatches(Halve):
    per_sample = False


def shares(found, outcomes):
    matches = np.array([(found == outcome).all(axis=(1, 2, 3)) for outcome in outcomes])
    assert (matches.sum(axis=0) == 1).all()
    return matches.mean(axis=1)


def test_random_apply_runs_all_of_its_transforms_or_none(path):
    container = RandomApply([RandomInvert(1), RandomHorizontalFlip(1), Halve()])
    loader = Loader(path, 2000, seed=0, indices=[0] * 2000, pipelines={"image": [container]})
    outcomes = [(255 - IMAGES[0])[:, ::-1] // 2, IMAGES[0]]
    for p in (0, 0.3, 1):
        container.p = p
        np.testing.assert_allclose(shares(next(iter(loader))[0], outcomes), [p, 1 - p], atol=0.04 * (0 < p < 1))


@pytest.mark.parametrize(("p", "expected"), [(None, [1 / 3] * 3), ([6, 0, 2], [0.75, 0, 0.25])])
def test_random_choice_runs_one_transform_by_its_weight(path, p, expected):
    choice = RandomChoice([RandomInvert(1), RandomHorizontalFlip(1), transforms.RandomPosterize(2, 1)], p)
    outcomes = [255 - IMAGES[0], IMAGES[0][:, ::-1], IMAGES[0] & 192]
    np.testing.assert_allclose(shares(augment(path, [choice], 2000), outcomes), expected, atol=0.04)


def test_nested_containers_and_their_neighbours_draw_independently(path):
    inner = RandomChoice([RandomApply([RandomHorizontalFlip(1)]), RandomHorizontalFlip()])
    found = augment(path, [RandomApply([inner]), RandomInvert()], 4000)
    outcomes = [IMAGES[0], 255 - IMAGES[0], IMAGES[0][:, ::-1], 255 - IMAGES[0][:, ::-1]]
    np.testing.assert_allclose(shares(found, outcomes), [3 / 8, 3 / 8, 1 / 8, 1 / 8], atol=0.03)


@pytest.mark.parametrize(
    "operation",
    [
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.RandomGrayscale(0.5),
        transforms.RandomSolarize(128),
        transforms.RandomPosterize(3),
        transforms.RandomInvert(),
        transforms.RandomAutocontrast(),
        transforms.RandomEqualize(),
        transforms.RandomAdjustSharpness(2),
        transforms.GaussianBlur(9),
        transforms.RandAugment(),
        transforms.TrivialAugmentWide(),
        transforms.AutoAugment(),
        transforms.RandomErasing(),
        RandomApply([transforms.GaussianBlur(5), transforms.ColorJitter(hue=0.2)]),
        RandomChoice([transforms.RandAugment(), transforms.RandomErasing(1)]),
    ],
    ids=lambda operation: type(operation).__name__,
)
def test_pixels_depend_on_the_seed_and_not_on_threads_or_batch_size(path, operation):
    steps = [operation, NormalizeImage(MEAN, STD), transforms.RandomErasing(value="random")]
    expected = load(path, steps, batch_size=12, num_workers=1)
    assert np.array_equal(load(path, steps, batch_size=5, num_workers=3), expected)
    assert np.array_equal(load(path, steps, batch_size=1, num_workers=2), expected)
    assert not np.array_equal(load(path, [operation], seed=1), load(path, [operation]))


@pytest.mark.parametrize(
    ("container", "arguments", "message"),
    [
        (RandomApply, ([],), "at least one"),
        (RandomApply, (RandomInvert(),), "must be a list"),
        (RandomApply, ([RandomInvert],), "instances"),
        (RandomApply, ([RandomInvert()], 1.5), "p must.*1.5"),
        (RandomChoice, ([RandomInvert()], [1, 2]), r"each of the 1.*\[1, 2\]"),
        (RandomChoice, ([RandomInvert()], 0.5), "weight.*0.5"),
        (RandomChoice, ([RandomInvert()], [0]), "not all zero"),
        (RandomChoice, ([RandomInvert()], [-1]), "p must.*-1"),
    ],
)
def test_a_bad_argument_is_named_with_its_container(container, arguments, message):
    with pytest.raises(UsageError, match=f"{container.__name__}.*{message}"):
        container(*arguments)


@pytest.mark.parametrize(
    ("child", "message"), [(HalveBatches(), "HalveBatches"), (NormalizeImage(MEAN, STD), "float32")]
)
def test_a_child_that_only_some_samples_cannot_take_is_refused(path, child, message):
    with pytest.raises(PipelineError, match=f"RandomApply.*{message}"):
        Loader(path, pipelines={"image": [RandomApply([child])]})
