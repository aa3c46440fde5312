"""The single steps that `from_torchvision` compiles, and those that it refuses."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import torchvision.transforms as v1
from PIL import ImageOps
from support import load
from support.augmenting import one_torch_thread  # noqa: F401
from support.compose_steps import MIXED, NORMALIZE, RESIZE, SAME, TENSOR, assert_same, write_files
from support.geometry import load_scenes, scene, write_scenes
from support.recipes import compiled, levels_apart, originals, translated
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from stoker import Loader, PipelineError, UsageError
from stoker import transforms as ops
from stoker.fields.decoders import (
    PaddedRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from stoker.transforms import NormalizeImage, RandomErasing, from_torchvision


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("compose"))


def to_rgb(photo):
    if photo.mode != "RGB":
        photo = photo.convert("RGB")
    return photo


COMPILED = {
    "a dtype for each type": [RESIZE, v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.half, "others": None}, True)],
    "no dtype for this type": [RESIZE, v1.PILToTensor(), v2.ToDtype({tv_tensors.Image: torch.half, "others": None})],
    "a crop of floats that pads": [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.CenterCrop(60), NORMALIZE],
    "a function of statements": [to_rgb, RESIZE, TENSOR],
    "no scaling": [RESIZE, v1.PILToTensor()],
    "floats without scaling": [RESIZE, v2.ToImage(), v2.ToDtype(torch.float32)],
    "half floats": [RESIZE, TENSOR, NORMALIZE, v2.ToDtype(torch.float16)],
    "two normalisations": [RESIZE, TENSOR, NORMALIZE, v2.Normalize([0.1], [0.9])],
    "tensor first": [TENSOR, v1.Resize(40), v1.CenterCrop(36), NORMALIZE],
    "normalised first": [TENSOR, NORMALIZE, v2.Resize((30, 30)), v2.CenterCrop(20)],
    "there and back": [RESIZE, TENSOR, v1.ToPILImage(), v1.RandomInvert(1), TENSOR],
    "flips first": [v1.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), RESIZE, TENSOR],
    "gray first": [v1.Grayscale(), RESIZE, TENSOR, v1.Normalize(0.5, 0.5)],
    "gray in three channels": [RESIZE, v2.Grayscale(3), TENSOR, NORMALIZE],
    "a central crop alone": [v1.CenterCrop((51, 69)), TENSOR, NORMALIZE],
    "squash and crop": [RESIZE, v1.CenterCrop((31, 33)), TENSOR],
    "a crop that pads": [v1.Resize(30), v1.CenterCrop((30, 60)), TENSOR, NORMALIZE],
    "black border": [RESIZE, TENSOR, v1.Pad(3), NORMALIZE],
    "white border": [RESIZE, TENSOR, v2.Pad([1, 2, 3, 4], fill=1.0), NORMALIZE],
    "border after normalising": [RESIZE, TENSOR, NORMALIZE, v1.Pad(5), v1.CenterCrop(60)],
    "v1's sides": [RESIZE, v1.RandomCrop((46, 48), [1, 2, 3, 4], fill=(9, 99, 199)), TENSOR],
    "v2's sides": [RESIZE, v2.RandomCrop((46, 48), [1, 2, 3, 4], padding_mode="reflect"), TENSOR],
    "colours of floats": [RESIZE, TENSOR, v2.RandomSolarize(0.75, 1), v2.ColorJitter((1.3, 1.3))],
    "rotation of floats": [RESIZE, TENSOR, v2.RandomRotation((90, 90), fill=0.5)],
    "affine": [RESIZE, v1.RandomAffine((10, 10), None, (0.9, 0.9), (5, 5), InterpolationMode.BILINEAR, 77), TENSOR],
    "tones": [RESIZE, v2.RandomPosterize(3, 1), v2.RandomAdjustSharpness(2, 1), v1.RandomAutocontrast(1), TENSOR],
    "nested": [torch.nn.Sequential(v2.Resize((20, 30)), torch.nn.Identity()), v2.Compose([v1.Compose([TENSOR])])],
    "choice": [RESIZE, v2.RandomChoice([v2.Identity(), v2.Compose([v2.RandomInvert(1)] * 3)], [0, 1]), TENSOR],
    "colours first": [v1.RandomEqualize(1), v2.RandomApply([v2.RandomInvert(1)], 1), TENSOR, RESIZE, NORMALIZE],
    "two resizes": [v1.Resize(50), v1.RandomResizedCrop((20, 30), (9.0, 9.0), (0.1, 10)), TENSOR],
    "a resize that is too small": [v1.Resize(30), v1.CenterCrop(37), TENSOR, NORMALIZE],
    "known functions": [v1.Lambda(lambda x: x.convert("RGB")), RESIZE, lambda x: x, lambda x: x.convert("L"), TENSOR],
}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_steps_keep_their_meaning(files, name):
    assert_same(files["mixed"], COMPILED[name])


def test_gray_files(files):
    assert_same(files["gray"], [TENSOR, v1.Normalize((0.1307,), (0.3081,))], most=0.001)
    assert_same(files["gray"], [lambda image: image.convert("RGB"), RESIZE, TENSOR, NORMALIZE])
    assert_same(files["gray"], [TENSOR, lambda x: x.repeat(3, 1, 1)], ["PythonTransform(<lambda>)"])


def test_batches_are_contiguous_tensors_unless_asked(files):
    for channels_last in False, True:
        pipeline = from_torchvision(v1.Compose([RESIZE, TENSOR]), channels_last=channels_last)
        images, _ = next(iter(Loader(files["mixed"][0], 3, pipelines={"image": pipeline})))
        assert images.shape == (3, 3, 40, 44) and images.is_contiguous() != channels_last


def test_a_single_step_gives_arrays_that_other_operations_can_follow(files):
    assert np.abs(translated(files["mixed"][0], RESIZE) - originals(RESIZE, MIXED).astype(int)).mean() < 1


def test_another_decoder_may_take_the_place_of_one_that_gives_whole_images(files):
    recipe = v1.Compose([v1.RandomHorizontalFlip(1), v1.RandomAutocontrast(1), TENSOR, NORMALIZE])
    batch = load(files["mixed"][0], [PaddedRGBImageDecoder(), *from_torchvision(recipe)[1:]], batch_size=3)
    for found, image in zip(batch, MIXED, strict=True):
        assert levels_apart(found[None, :, : image.shape[0], : image.shape[1]], originals(recipe, [image])) < 0.01


def test_a_choice_keeps_its_chances(files):
    choice = v1.RandomChoice([v1.Lambda(ImageOps.invert), v2.Identity(), v1.RandomPosterize(0, 1)], [1, 2, 5])
    found = translated(files["same"][0], choice, 1000)
    shares = [(found == kind).all(axis=(1, 2, 3)).mean() for kind in (255 - SAME[0], SAME[0], 0)]
    assert np.allclose(shares, [1 / 8, 2 / 8, 5 / 8], atol=0.05) and sum(shares) == pytest.approx(1)


def test_a_coloured_border_stays_coloured_after_grayscale(files):
    crop = v1.RandomCrop((48, 70), pad_if_needed=True, fill=(255, 0, 0))
    images = compiled(files["same"][0], v1.Compose([v1.Grayscale(3), crop]))
    assert (images == (255, 0, 0)).all(axis=3).sum(axis=(1, 2)).tolist() == [48 * 6] * 3


def test_a_random_order_is_each_order_equally_often(files):
    steps = [v1.RandomInvert(1), v1.RandomSolarize(100, 1), v1.RandomEqualize(1)]
    found = compiled(files["same"][0], v1.RandomOrder(steps), 600)
    orders = Counter(originals(v1.Compose(order), SAME[:1]).tobytes() for order in itertools.permutations(steps))
    counts = Counter(image.tobytes() for image in found)
    assert counts.keys() == orders.keys() and all(abs(counts[key] - 100 * orders[key]) < 40 for key in orders)


def test_a_detection_recipe_is_done_by_the_decoder_and_its_targets_follow(tmp_path):
    path = write_scenes(tmp_path / "scenes.stoker", [scene(40 + 5 * n, 70 - 3 * n, n) for n in range(6)])

    def geometry(T):
        crop = T.RandomApply([T.RandomIoUCrop(0.4, 0.9, 0.6, 1.8, [0.1, 0.3], 20)], 0.8)
        return [T.RandomZoomOut(77, (1.0, 2.0), 0.7), crop, T.RandomHorizontalFlip(), T.Resize((24, 32))]

    found = load_scenes(path, from_torchvision(v2.Compose(geometry(v2))))
    expected = load_scenes(path, [PaddedRGBImageDecoder(), *geometry(ops)])
    assert found["valid"].any() and all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    "steps, message",
    [
        ([v2.ColorJitter(0.1), v2.RandomIoUCrop(), RESIZE], "RandomIoUCrop needs the boxes.*Move colour steps"),
        ([RESIZE, v2.SanitizeBoundingBoxes()], "SanitizeBoundingBoxes works on boxes. Leave it out"),
        ([RESIZE, v2.ConvertBoundingBoxFormat("CXCYWH")], "box_convert"),
        ([RESIZE, TENSOR, v2.RandomChoice([v2.CutMix(), v2.MixUp()])], "CutMix mixes.*stoker.transforms.CutMix"),
    ],
)
def test_steps_that_need_more_than_the_image_are_refused_with_a_cure(steps, message):
    with pytest.raises(UsageError, match=message):
        from_torchvision(v2.Compose(steps))


def test_a_transform_that_keeps_sizes_apart_works_where_torchs_loader_would(files):
    (path, images), recipe = files["mixed"], v1.Compose([v1.Resize(30), TENSOR])
    batches = Loader(path, 1, pipelines={"image": from_torchvision(recipe)})
    for (found, _), image in zip(batches, images, strict=True):
        assert levels_apart(found.numpy(), originals(recipe, [image]), 1) < 1
    with pytest.raises(PipelineError, match=r"sample 1: its size, \(30, 38\), differs.*Add a crop.*batch_size=1"):
        translated(path, recipe)


@pytest.mark.parametrize("step", [v1.Resize(30, max_size=36), v2.RandomShortestSize([20, 30]), v1.Pad(2)])
def test_other_steps_that_keep_sizes_apart_are_refused_with_a_cure(files, step):
    message = f"differ in size, also after {type(step).__name__}.*ShortestSideRGBImageDecoder"
    with pytest.raises(PipelineError, match=message):
        Loader(files["mixed"][0], 1, pipelines={"image": from_torchvision(v1.Compose([step, TENSOR]))})


@pytest.mark.parametrize(
    "given, message",
    [([RESIZE], "in a Compose"), (v1.ToTensor, "takes a transform"), (v1.Compose([v1.ToTensor]), "instance")],
)
def test_what_is_not_a_transform_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        from_torchvision(given)


def test_a_random_interpolation_is_one_of_two_on_the_same_crop(files):
    either, *both = (
        load(
            files["mixed"][0],
            [RandomResizedCropRGBImageDecoder(24, interpolation=name)],
            indices=[0] * 400,
            batch_size=100,
        )
        for name in ("random", "bilinear", "bicubic")
    )
    bilinear, bicubic = ((either == images).all(axis=(1, 2, 3)) for images in both)
    assert (bilinear ^ bicubic).all() and 0.4 < bilinear.mean() < 0.6


def test_erasing_with_a_random_colour(files):
    steps = [SimpleRGBImageDecoder(), NormalizeImage(-1000, 1), RandomErasing(1, (0.05, 0.1), value="random-color")]
    colours = [
        np.unique(image[image[..., 0] < 100], axis=0)
        for image in load(files["same"][0], steps, indices=[0] * 300, batch_size=100)
    ]
    assert {colour.shape for colour in colours} == {(1, 3)}
    assert np.allclose(np.cov(np.concatenate(colours).T), np.eye(3), atol=0.25)
