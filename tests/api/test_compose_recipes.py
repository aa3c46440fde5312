"""Whole recipes go through `from_torchvision` with every step compiled, and keep their meaning."""

import functools

import numpy as np
import pytest
import torch
import torchvision.transforms as v1
from PIL import Image
from support import picture, write_images
from support.augmenting import one_torch_thread  # noqa: F401
from support.recipes import (
    MEAN,
    STD,
    compiled,
    differing_statistics,
    levels_apart,
    originals,
    plan_of,
    python_steps,
    subject,
    translated,
)
from torchvision import models
from torchvision.transforms import InterpolationMode, v2

from stoker.transforms import PythonTransform, from_torchvision

BICUBIC, BILINEAR = InterpolationMode.BICUBIC, InterpolationMode.BILINEAR
SMALL = subject(30, 38)
VERSIONS = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
BACK_ENDS = pytest.mark.parametrize("back_end", ["pil", "tensor"])


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A file of two images of different sizes, of which the first is `subject()`."""
    return write_images(tmp_path_factory.mktemp("scene") / "scene.stoker", [subject(), picture(70, 50)])


@pytest.fixture(scope="module")
def small_scene(tmp_path_factory):
    """A file of `SMALL` alone, for steps that are tested without a resize."""
    return write_images(tmp_path_factory.mktemp("scene") / "small.stoker", [SMALL])


@pytest.fixture(scope="module")
def photos(photo_paths, tmp_path_factory):
    paths = photo_paths[::21]
    file = write_images(tmp_path_factory.mktemp("photos") / "photos.stoker", [path.read_bytes() for path in paths])
    return file, [Image.open(path).convert("RGB") for path in paths]


class Preset:
    """The frame that torchvision's classification reference puts around its geometric and colour steps."""

    def __init__(self, T, back_end, steps, erasing=0.0):
        steps = [T.PILToTensor(), *steps] if back_end == "tensor" else [*steps, T.PILToTensor()]
        steps += [T.ToDtype(torch.float, scale=True) if T is v2 else T.ConvertImageDtype(torch.float)]
        steps += [T.Normalize(MEAN, STD), *([T.RandomErasing(p=erasing)] if erasing else [])]
        self.transforms = T.Compose([*steps, T.ToPureTensor()] if T is v2 else steps)

    def __call__(self, img):
        return self.transforms(img)


def reference_training(T, back_end, policy, size=32, erasing=0.1, magnitude=9):
    policies = {
        None: list,
        "ra": lambda: [T.RandAugment(interpolation=BILINEAR, magnitude=magnitude)],
        "ta_wide": lambda: [T.TrivialAugmentWide(interpolation=BILINEAR)],
        "augmix": lambda: [T.AugMix(interpolation=BILINEAR, severity=3)],
    }
    learned = lambda: [T.AutoAugment(T.AutoAugmentPolicy(policy), interpolation=BILINEAR)]  # noqa: E731
    steps = [T.RandomResizedCrop(size, interpolation=BILINEAR, antialias=True), T.RandomHorizontalFlip(0.5)]
    return Preset(T, back_end, [*steps, *policies.get(policy, learned)()], erasing)


def reference_validation(T, back_end, interpolation=BILINEAR, resize=256, crop=224):
    return Preset(T, back_end, [T.Resize(resize, interpolation, antialias=True), T.CenterCrop(crop)])


POLICIES = [None, "ra", "ta_wide", "augmix", "imagenet", "cifar10", "svhn"]


@VERSIONS
@BACK_ENDS
def test_every_step_of_torchvisions_reference_is_compiled(scene, T, back_end):
    for policy in POLICIES:
        operations = from_torchvision(reference_training(T, back_end, policy, 224))
        assert not any(isinstance(operation, PythonTransform) for operation in operations)
    for recipe in reference_validation(T, back_end), reference_training(T, back_end, None, 224, erasing=0):
        fused, view = plan_of(scene, recipe)
        assert "NormalizeImage + ToTorchImage (compiled)" in fused and view.startswith("ToTensor")


@pytest.mark.integration
@VERSIONS
@BACK_ENDS
@pytest.mark.parametrize("interpolation, resize", [(BILINEAR, 256), (BICUBIC, 232)])
def test_the_references_validation_is_within_a_level_on_photos(photos, T, back_end, interpolation, resize):
    recipe = reference_validation(T, back_end, interpolation, resize)
    assert levels_apart(translated(photos[0], recipe), originals(recipe, photos[1])).max() < 1


@VERSIONS
@BACK_ENDS
def test_the_references_validation_is_within_a_level_on_generated_images(scene, T, back_end):
    recipe = reference_validation(T, back_end, resize=37, crop=32)
    assert levels_apart(translated(scene, recipe), originals(recipe, [subject(), picture(70, 50)])).max() < 1


FORMS = [(T, back_end) for T in (v1, v2) for back_end in ("pil", "tensor")]


@functools.cache
def references_images(policy):
    """The policies take turns in the four forms, which all give the same operations."""
    recipe = reference_training(*FORMS[POLICIES.index(policy) % 4], policy)
    return recipe, originals(recipe, [subject()] * 400)


@pytest.mark.parametrize(
    "policy", [*POLICIES[:2], *(pytest.param(policy, marks=pytest.mark.integration) for policy in POLICIES[2:])]
)
def test_the_references_training_has_the_same_distributions(scene, policy):
    recipe, expected = references_images(policy)
    assert differing_statistics(compiled(scene, recipe, 1500), expected) == []


def test_the_comparison_notices_a_changed_recipe(scene):
    expected = references_images("ra")[1]
    for changed in {"policy": None}, {"policy": "ra", "magnitude": 20}, {"policy": "ra", "erasing": 0.6}:
        assert differing_statistics(translated(scene, reference_training(v2, "pil", **changed), 1500), expected)


@pytest.mark.integration
@pytest.mark.parametrize(
    "options", [{"severity": 10, "alpha": 0.3}, {"mixture_width": 1, "chain_depth": 1, "all_ops": False, "fill": 200}]
)
def test_augmix_alone_has_the_same_distributions(small_scene, options):
    def recipe(**options):
        return v2.Compose([v2.AugMix(**options), v2.ToImage(), v2.ToDtype(torch.float32, True)])

    expected = originals(recipe(**options), [SMALL] * 600)
    assert differing_statistics(compiled(small_scene, recipe(**options), 1500), expected, 1) == []
    assert differing_statistics(compiled(small_scene, recipe(), 1500), expected, 1)


@pytest.mark.parametrize("weights", [models.ResNet50_Weights.IMAGENET1K_V2, models.Swin_T_Weights.IMAGENET1K_V1])
def test_a_preset_of_pretrained_weights(photos, weights):
    recipe = weights.transforms()
    assert levels_apart(compiled(photos[0], recipe), originals(recipe, photos[1])).max() < 1


def _convert_image_to_rgb(image):
    """A docstring does not hide what a function does."""
    return image.convert("RGB")


def test_clips_validation(photos):
    recipe = v1.Compose(
        [v1.Resize(224, BICUBIC), v1.CenterCrop(224), _convert_image_to_rgb, v1.ToTensor(), v1.Normalize(MEAN, STD)]
    )
    assert len(plan_of(photos[0], recipe)) == 2  # One fused step, and the view as a tensor.
    assert levels_apart(translated(photos[0], recipe), originals(recipe, photos[1])).max() < 1


def view(T, *more):
    jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
    colours = T.Compose([T.RandomHorizontalFlip(), jitter, T.RandomGrayscale(0.2)])
    finish = v1.Compose([v1.ToTensor(), T.Normalize(MEAN, STD)])
    return T.Compose([T.RandomResizedCrop(32, (0.4, 1.0), interpolation=BICUBIC), colours, *more, finish])


@pytest.mark.parametrize(
    "recipe",
    [
        view(v1, v1.RandomApply(torch.nn.ModuleList([v1.GaussianBlur(5)]), 0.5)),
        view(v2, v2.RandomApply([v2.GaussianBlur(9)], 0.1), v2.RandomSolarize(128, 0.2)),
    ],
    ids=["SimCLR", "DINO"],
)
def test_self_supervised_views(scene, recipe):
    assert differing_statistics(compiled(scene, recipe, 1500), originals(recipe, [subject()] * 400)) == []


@pytest.mark.parametrize(
    "steps", [[v1.Resize(40), v1.RandomCrop(32)], [v2.RandomCrop((66, 32), pad_if_needed=True, fill=200)]]
)
def test_a_leading_random_crop_is_the_decoder(scene, steps):
    recipe = v1.Compose([*steps, v1.ToTensor()])
    assert len(plan_of(scene, recipe)) == 2
    assert differing_statistics(translated(scene, recipe, 1000), originals(recipe, [subject()] * 400), 1) == []


def test_large_scale_jitter(scene):
    steps = [v2.ScaleJitter((32, 32), (0.5, 2.0)), v2.RandomHorizontalFlip(), v2.RandomCrop(32, None, True, 90)]
    recipe = v2.Compose([*steps, v1.ToTensor()])
    assert differing_statistics(compiled(scene, recipe, 1000), originals(recipe, [subject()] * 400), 1) == []


@VERSIONS
def test_cifars_pad_crop_and_flip(tmp_path, T):
    path = write_images(tmp_path / "cifar.stoker", [subject(32, 32)])
    recipe = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), v1.ToTensor(), T.Normalize(MEAN, STD)])
    assert differing_statistics(compiled(path, recipe, 1500), originals(recipe, [subject(32, 32)] * 600)) == []


TIMM_MODELS = {
    "resnet50.a1_in1k": {"auto_augment": "rand-m7-mstd0.5-inc1", "interpolation": "random"},
    "vit_base_patch16_224.augreg2_in21k_ft_in1k": {"auto_augment": "rand-m15-mmax15-n2", "re_prob": 0.5, "re_count": 3},
    "convnext_tiny.fb_in1k": {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"},
    "efficientnet_b0.ra_in1k": {"auto_augment": "rand-m9-mstd0.5", "re_prob": 0.2, "interpolation": "random"},
    "deit3_base_patch16_224.fb_in1k": {"auto_augment": "3a", "color_jitter": 0.3},
    "swin_tiny_patch4_window7_224.ms_in1k": {"re_prob": 0.5, "re_mode": "rand", "grayscale_prob": 0.1, "vflip": 0.2},
    "tf_efficientnet_b0.aa_in1k": {"auto_augment": "v0-mstd0.5"},
    "resnet50.ram_in1k": {"auto_augment": "augmix-m5-w4-d2"},
    "convnext_base.fb_in22k_ft_in1k_384": {"auto_augment": "rand-m8-n3-p1-t3aw"},
}


def timm_config(name):
    timm = pytest.importorskip("timm")
    return timm.data, timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())


@pytest.mark.integration
@pytest.mark.parametrize("name", TIMM_MODELS)
def test_a_timm_models_validation_is_within_a_level_on_photos(photos, name):
    data, config = timm_config(name)
    recipe = data.create_transform(**config)
    assert levels_apart(compiled(photos[0], recipe), originals(recipe, photos[1]), config["std"]).max() < 1


@pytest.mark.integration
@pytest.mark.parametrize(
    "options",
    [
        {"crop_mode": "border", "crop_pct": 0.9},
        {"crop_mode": "squash"},
        {"input_size": (3, 160, 224)},
        {"is_training": True, "no_aug": True},
    ],
)
def test_timms_other_deterministic_recipes(photos, options):
    recipe = timm_config("resnet50.a1_in1k")[0].create_transform(**options)
    assert levels_apart(compiled(photos[0], recipe), originals(recipe, photos[1])).max() < 1


@pytest.mark.integration
@pytest.mark.parametrize("name", TIMM_MODELS)
def test_a_timm_models_training_has_the_same_distributions(scene, name):
    data, config = timm_config(name)
    config |= {"is_training": True, **TIMM_MODELS[name]}
    assert python_steps(scene, data.create_transform(**config)) == []
    recipe = data.create_transform(**config | {"input_size": (3, 32, 32)})
    found, expected = translated(scene, recipe, 1500), originals(recipe, [subject()] * 500)
    assert differing_statistics(found, expected, config["std"]) == []


def timm_move_recipe(name, magnitude, **hparams):
    from timm.data import auto_augment

    hparams = {"translate_const": 7, "img_mean": (124, 116, 104), **hparams}
    policy = auto_augment.AutoAugment([[auto_augment.AugmentOp(name, 1.0, magnitude, hparams)]])
    return v1.Compose([policy, v1.ToTensor()])


@pytest.mark.integration
def test_each_of_timms_moves_gives_timms_pixels(small_scene):
    for name in pytest.importorskip("timm").data.auto_augment.NAME_TO_OP.keys() - {"GaussianBlurRand"}:
        for magnitude in 0, 7, 14:
            recipe = timm_move_recipe(name, magnitude, magnitude_max=15)
            # There are two directions and two interpolations at most, and each side must give all of the other's.
            sides = compiled(small_scene, recipe, 48), originals(recipe, [SMALL] * 48)
            ours, theirs = (np.stack([*{image.tobytes(): image.ravel() for image in side}.values()]) for side in sides)
            apart = 255 * np.abs(ours[:, None] - theirs).mean(axis=2)
            assert max(apart.min(axis=0).max(), apart.min(axis=1).max()) < 0.05, name


@pytest.mark.integration
@pytest.mark.parametrize(
    "name, deviation",
    [("Brightness", 0.5), ("SolarizeIncreasing", 3), ("Rotate", float("inf")), ("GaussianBlurRand", 0)],
)
def test_timms_random_magnitudes(small_scene, name, deviation):
    pytest.importorskip("timm")
    recipe = timm_move_recipe(name, 8, magnitude_std=deviation)
    expected = originals(recipe, [SMALL] * 700)
    assert differing_statistics(compiled(small_scene, recipe, 700), expected, 1) == []
    changed = timm_move_recipe(name, 8 if deviation else 5)
    assert differing_statistics(compiled(small_scene, changed, 700), expected, 1)


@pytest.mark.integration
@pytest.mark.parametrize("mode, count", [("const", 1), ("pixel", 1), ("rand", 1), ("const", 4)])
def test_timms_erasing(small_scene, mode, count):
    erasing = pytest.importorskip("timm").data.random_erasing.RandomErasing(
        0.7, mode=mode, max_count=count, device="cpu"
    )
    steps = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    recipe = v1.Compose([*steps, erasing])
    found, expected = compiled(small_scene, recipe, 700), originals(recipe, [SMALL] * 700)
    assert differing_statistics(found, expected) == []
    plain = translated(small_scene, v1.Compose(steps), 1), originals(v1.Compose(steps), [SMALL])
    erased = [(images != before).astype(np.float32) for images, before in zip((found, expected), plain, strict=True)]
    assert differing_statistics(*erased, 1) == []
