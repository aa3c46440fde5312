"""FFCV's transforms, against plain NumPy."""

import numpy as np
import pytest
import torch
from support import load, write, write_images

from stoker import Loader, PipelineError, UsageError
from stoker.fields import IntField, NDArrayField
from stoker.fields.decoders import IntDecoder
from stoker.pipeline.transforms.colour import RandomBrightness, RandomContrast, RandomSaturation
from stoker.pipeline.transforms.erasing import Cutout
from stoker.pipeline.transforms.ffcv_mixup import ImageMixup, LabelMixup, MixupToOneHot
from stoker.pipeline.transforms.module_wrapper import ModuleWrapper
from stoker.pipeline.transforms.poison import Poison, ReplaceLabel
from stoker.pipeline.transforms.tensors import View
from stoker.transforms import Convert, NormalizeImage, Squeeze, ToTensor, ToTorchImage

IMAGES = np.random.default_rng(0).integers(10, 250, (24, 14, 20, 3), np.uint8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("ffcv") / "images.stoker", IMAGES)


def labels_of(path, operations, **options):
    loader = Loader(path, pipelines={"image": None, "label": operations}, seed=0, **options)
    return np.concatenate([np.asarray(labels) for (labels,) in loader])


@pytest.mark.parametrize("side", [0, 1, 2, 3, 5, 6, 10, 11, 14])
def test_cutout_paints_one_whole_square(path, side):
    for result, original in zip(load(path, [Cutout(side, (1, 2, 3))]), IMAGES, strict=True):
        changed = np.argwhere((result != original).any(axis=2))
        top, left = changed[0] if side else (0, 0)
        expected = original.copy()
        expected[top : top + side, left : left + side] = (1, 2, 3)
        assert len(changed) == side * side
        np.testing.assert_array_equal(result, expected)


def test_cutout_takes_every_place_equally_often(path):
    results = load(path, [Cutout(12)], indices=[0] * 2700, batch_size=512)
    corners = (results == 0).all(axis=3).reshape(len(results), -1).argmax(axis=1)
    places, counts = np.unique(corners, return_counts=True)
    assert places.tolist() == [top * 20 + left for top in range(3) for left in range(9)]
    assert counts.min() > 65 and counts.max() < 140


def test_cutout_gives_the_same_pixels_for_any_batching_type_or_layout(path):
    expected = load(path, [Cutout(5, (7, 8, 9))], batch_size=24, num_workers=1)
    np.testing.assert_array_equal(load(path, [ToTensor(), Cutout(5, (7, 8, 9))], batch_size=5, num_workers=3), expected)
    planar = [Convert(np.float16), ToTorchImage(channels_last=False), View(np.float16), Cutout(5, (7, 8, 9))]
    np.testing.assert_array_equal(load(path, planar).transpose(0, 2, 3, 1), expected)


def test_cutout_has_a_default_fill_for_gray_images(tmp_path):
    gray = write_images(tmp_path / "gray.stoker", IMAGES[..., :1], mode="L")
    assert ((load(gray, [Cutout(1)]) == 0).sum(axis=(1, 2, 3)) == 1).all()


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (Cutout(15), "Cutout: crop_size=15 does not fit in images of 14x20"),
        (Cutout(2, (1, 2)), "fill has 2 values, for images of 3 channels"),
        (Cutout(2, 300), "does not fit in uint8"),
        (Poison(np.zeros((4, 4, 3)), np.zeros((4, 4)), [0]), r"Poison: .*\(14, 20, 3\).*not \(4, 4, 3\)"),
        (View(np.float32), "View: the last axis .* is not a whole number of float32"),
        (LabelMixup(1, True), "LabelMixup: it needs one label"),
        (MixupToOneHot(3), "MixupToOneHot: it follows LabelMixup"),
    ],
)
def test_what_cannot_work_is_refused_when_the_loader_is_built(path, operation, message):
    with pytest.raises(PipelineError, match=message):
        Loader(path, pipelines={"image": [operation]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Cutout(-1), "crop_size must be at least 0, not -1"),
        (lambda: ImageMixup(-0.5, True), "alpha must be at least 0, not -0.5"),
        (lambda: ReplaceLabel([0.5], 1), "indices must be"),
        (lambda: Poison(IMAGES[0], 1, [0], clamp=(9, 1)), "clamp must be"),
        (lambda: ModuleWrapper(torch.nn.Identity), "an instance"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


@pytest.mark.parametrize("kind", [RandomBrightness, RandomContrast, RandomSaturation])
def test_colour_transforms_blend_with_a_uniform_factor_with_probability_p(tmp_path, kind):
    image = np.random.default_rng(2).integers(70, 170, (12, 12, 3), np.uint8)
    gray = (image @ [0.299, 0.587, 0.114])[..., None]
    base = {RandomBrightness: 0.0, RandomContrast: gray.mean(), RandomSaturation: gray}[kind]
    path = write_images(tmp_path / "one.stoker", [image])
    results = load(path, [ToTensor(), kind(0.4, p=0.75)], indices=[0] * 2000, batch_size=500)
    changed = results[(results != image).any(axis=(1, 2, 3))] + 0.5 - base
    factors = (changed * (image - base)).sum(axis=(1, 2, 3)) / ((image - base) ** 2).sum()
    assert np.abs(changed - factors.reshape(-1, 1, 1, 1) * (image - base)).max() < 1
    assert abs(len(changed) / 2000 - 0.75) < 0.04
    np.testing.assert_allclose(np.quantile(factors, [0, 0.25, 0.5, 0.75, 1]), [0.6, 0.8, 1, 1.2, 1.4], atol=0.03)


def test_poison_blends_only_the_chosen_samples(path):
    rng = np.random.default_rng(1)
    mask, alpha = rng.integers(0, 256, (14, 20, 3)), rng.integers(0, 5, (14, 20)) / 4
    expected = IMAGES.copy()
    expected[[3, 23]] = np.clip(IMAGES[[3, 23]] * (1 - alpha[..., None]) + mask * alpha[..., None], 20, 200)
    order = list(range(23, -1, -1))
    result = load(path, [ToTensor(), Poison(mask, alpha, [23, 3], clamp=(20, 200))], indices=order)
    np.testing.assert_array_equal(result, expected[order])


@pytest.mark.parametrize("before", [[], [ToTensor(), Squeeze()]])
@pytest.mark.parametrize("chosen", [[], [23, 0, 7]])
def test_replace_label_changes_only_the_chosen_samples(path, before, chosen):
    result = labels_of(path, [IntDecoder(), *before, ReplaceLabel(chosen, -100)])
    assert result.ravel().tolist() == [-100 if index in chosen else index for index in range(24)]


@pytest.mark.parametrize("same_lambda", [True, False])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_mixed_images_and_labels_agree(path, same_lambda, dtype):
    pipelines = {
        "image": [Convert(dtype), ToTensor(), ImageMixup(2.0, same_lambda)],
        "label": [IntDecoder(), LabelMixup(2.0, same_lambda)],
    }
    for images, rows in Loader(path, 10, order="random", seed=1, pipelines=pipelines):
        own, other, share = rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 2].reshape(-1, 1, 1, 1)
        assert other.tolist() == np.roll(own, 1).tolist()
        assert len(np.unique(share)) == (1 if same_lambda else len(rows))
        error = share * IMAGES[own] + (1 - share) * IMAGES[other] - images.numpy()
        assert error.min() > -1e-3 and error.max() < (1.001 if dtype == np.uint8 else 1e-3)


def test_mixup_shares_follow_the_beta_distribution_and_change_with_the_epoch(path):
    pipelines = {"image": None, "label": [LabelMixup(0.4, False)]}
    loader = Loader(path, 4000, indices=[0] * 4000, seed=0, pipelines=pipelines)
    first, second = (next(iter(loader))[0][:, 2] for _ in range(2))
    assert abs(first.mean() - 0.5) < 0.02 and abs(first.var() - 1 / (4 * 1.8)) < 0.006
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


@pytest.mark.parametrize("between", [[], [ToTensor()]])
def test_soft_targets_sum_to_one_even_for_two_samples_of_one_class(path, between):
    options = {"indices": [2, 2, 5, 1], "batch_size": 4}
    shares = labels_of(path, [LabelMixup(2, False)], **options)[:, 2:]
    targets = labels_of(path, [LabelMixup(2, False), *between, MixupToOneHot(6)], **options)
    np.testing.assert_allclose(
        targets, shares * np.eye(6)[[2, 2, 5, 1]] + (1 - shares) * np.eye(6)[[1, 2, 2, 5]], atol=1e-6
    )


def test_a_label_outside_num_classes_is_named_with_its_sample(path):
    with pytest.raises(PipelineError, match="MixupToOneHot, sample 9: the label 9 is outside num_classes=6"):
        labels_of(path, [LabelMixup(1, True), MixupToOneHot(6)], indices=[1, 2, 9])


@pytest.mark.parametrize(
    ("operations", "dtype"),
    [([View(np.float32)], np.float32), ([View(np.uint8)], np.uint8), ([ToTensor(), View(torch.int64)], np.int64)],
)
def test_view_keeps_the_bytes(tmp_path, operations, dtype):
    values = np.arange(24, dtype=np.int32).reshape(6, 4)
    fields = {"values": NDArrayField(np.int32, (4,)), "label": IntField()}
    result = load(write(tmp_path / "a.stoker", fields, [(row, 0) for row in values]), operations, "values")
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, values.view(dtype))


def test_operations_after_a_module_see_its_shape_and_type(path):
    pool = ModuleWrapper(torch.nn.MaxPool2d(2))
    result = load(path, [Convert(np.float32), ToTorchImage(), pool, Cutout(7), NormalizeImage(0, 2)])
    pooled = IMAGES.reshape(24, 7, 2, 10, 2, 3).max(axis=(2, 4)).transpose(0, 3, 1, 2)
    assert ((result == 0).sum(axis=(1, 2, 3)) == 3 * 49).all()
    np.testing.assert_array_equal(result[result > 0], pooled[result > 0] / 2)


def test_trying_a_module_leaves_its_statistics_alone(path):
    norm = torch.nn.BatchNorm2d(3)
    Loader(path, pipelines={"image": [Convert(np.float32), ToTorchImage(), ModuleWrapper(norm)]})
    assert norm.num_batches_tracked == 0


def test_a_module_may_return_anything(path):
    pipelines = {"image": [ModuleWrapper(lambda batch: (batch, batch[:, ::2]))]}
    (whole, half), _ = next(iter(Loader(path, 4, pipelines=pipelines)))
    assert whole.shape == (4, 14, 20, 3) and half.shape == (4, 7, 20, 3)


def test_a_modules_draws_follow_the_seed_and_leave_torchs_generator_alone(path):
    def noisy(seed):
        operations = [Convert(np.float32), ModuleWrapper(lambda batch: batch + torch.randn_like(batch))]
        return load(path, operations, seed=seed, batch_size=4)

    state = torch.get_rng_state()
    np.testing.assert_array_equal(noisy(0), noisy(0))
    assert not np.array_equal(noisy(0), noisy(1))
    assert abs((noisy(0) - IMAGES).std() - 1) < 0.03
    assert torch.equal(torch.get_rng_state(), state)
