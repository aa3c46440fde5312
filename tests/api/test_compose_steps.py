"""How `from_torchvision` treats single steps, and those that it cannot compile."""

import itertools
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torchvision.transforms as v1
from PIL import Image, ImageOps
from support import encode, load, picture, write, write_images
from support.augmenting import one_torch_thread  # noqa: F401
from support.geometry import load_scenes, scene, write_scenes
from support.recipes import MEAN, STD, compiled, levels_apart, originals, plan_of, python_steps, translated
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from stoker import Loader, PipelineError, UsageError
from stoker import transforms as ops
from stoker.fields import ImageField, MaskField
from stoker.fields.decoders import (
    MaskDecoder,
    PaddedRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from stoker.pipeline import PipelineSpec
from stoker.transforms import NormalizeImage, RandomErasing, from_torchvision

SAME = [picture(48, 64, seed) for seed in range(3)]
MIXED = [picture(48 + 9 * seed, 80 - 7 * seed, seed) for seed in range(3)]
GRAY = [picture(48, 64, seed, 1) for seed in range(3)]
RESIZE, NORMALIZE, TENSOR = v1.Resize((40, 44)), v1.Normalize(MEAN, STD), v1.ToTensor()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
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


class NamedResize(v1.Resize):
    def __init__(self):
        super().__init__((40, 44))


class CornerCrop(v1.RandomResizedCrop):
    @staticmethod
    def get_params(image, scale, ratio):
        return 0, 0, 30, 30


class Inverting:
    def __call__(self, image):
        return ImageOps.invert(super().__call__(image))


class InvertingResize(Inverting, v1.Resize):
    pass


def hooked():
    step = v1.Resize((40, 44))
    step.register_forward_hook(lambda module, given, result: ImageOps.invert(result))
    return step


def full_size(names):
    return [f"PythonTransform({names}) on the full-size image"]


def test_a_subclass_is_compiled_only_if_it_changes_nothing(files):
    assert_same(files["mixed"], [NamedResize(), TENSOR])
    assert_same(files["mixed"], [CornerCrop(20), TENSOR, NORMALIZE], full_size("CornerCrop"), 0.001)
    assert_same(files["mixed"], [InvertingResize((20, 20)), TENSOR], full_size("InvertingResize"), 0.001)
    assert_same(files["mixed"], [hooked(), TENSOR], full_size("Resize"), 0.001)


@pytest.mark.parametrize(
    "steps, python",
    [
        ([v1.Resize((20, 20), InterpolationMode.LANCZOS), TENSOR], full_size("Resize")),
        ([v1.PILToTensor(), v2.Resize((20, 20), antialias=False)], full_size("PILToTensor, Resize")),
        ([v1.PILToTensor(), v2.Resize((20, 20), InterpolationMode.NEAREST)], full_size("PILToTensor, Resize")),
        ([RESIZE, v2.Pad(2, fill={Image.Image: 90}), TENSOR], ["PythonTransform(Pad)"]),
        ([RESIZE, TENSOR, NORMALIZE, v2.RandomInvert(1)], ["PythonTransform(RandomInvert)"]),
        ([RESIZE, v1.PILToTensor(), v2.ToDtype(torch.int16)], ["PythonTransform(ToDtype)"]),
        ([RESIZE, lambda x: x.convert("HSV"), TENSOR], ["PythonTransform(<lambda>, ToTensor)"]),
        ([RESIZE, np.array, TENSOR], ["PythonTransform(array, ToTensor)"]),
        ([RESIZE, TENSOR, v1.Lambda(lambda x: x.view(-1))], ["PythonTransform(<lambda>)"]),
        ([RESIZE, TENSOR, lambda x: x.permute(1, 2, 0)], ["PythonTransform(<lambda>)"]),
        ([RESIZE, TENSOR, lambda x: x * 2 - 1, v1.CenterCrop(9)], ["PythonTransform(<lambda>)"]),
        ([RESIZE, lambda x: TENSOR(x), v1.RandomHorizontalFlip(1)], ["PythonTransform(<lambda>)"]),
        ([RESIZE, TENSOR, torch.sqrt, NORMALIZE], ["PythonTransform(sqrt)", "PythonTransform(Normalize)"]),
    ],
)
def test_what_cannot_be_compiled_runs_as_python(files, steps, python):
    assert_same(files["mixed"], steps, python)


@pytest.mark.parametrize(
    "before, kind, dtype",
    [
        ([], Image.Image, None),
        ([v1.PILToTensor()], torch.Tensor, torch.uint8),
        ([TENSOR], torch.Tensor, torch.float32),
        ([v2.ToImage(), v2.ToDtype(torch.bfloat16, True)], tv_tensors.Image, torch.bfloat16),
    ],
)
def test_a_python_step_gets_the_type_that_it_would_have_got(files, before, kind, dtype):
    seen = set()

    def look(image):
        seen.add((type(image), getattr(image, "dtype", None), tuple(v2.functional.get_dimensions(image))))
        return image

    list(Loader(files["mixed"][0], 3, pipelines={"image": from_torchvision(v1.Compose([RESIZE, *before, look]))}))
    assert seen == {(kind, dtype, (3, 40, 44))}


def test_a_first_python_step_gets_the_full_size_image(files):
    steps = [ImageOps.mirror, v1.Resize(36), v1.CenterCrop(32), v1.RandomInvert(1), TENSOR, NORMALIZE]
    assert_same(files["mixed"], steps, full_size("mirror, Resize, CenterCrop"), 0.001)
    assert_same(files["same"], steps, ["PythonTransform(mirror)"])
    assert "RandomInvert (compiled)" in plan_of(files["mixed"][0], v1.Compose(steps))[2]


def test_steps_before_the_crop_that_need_one_size_are_compiled_if_the_images_have_it(files):
    steps = [v1.Pad(3), TENSOR, RESIZE, NORMALIZE]
    assert_same(files["same"], steps)
    assert_same(files["mixed"], steps, full_size("Pad, ToTensor, Resize, Normalize"), 0.001)


def test_a_resize_of_the_shorter_side_gives_one_size_after_a_step_that_makes_squares(files):
    def square(image):
        return ImageOps.pad(image, (max(image.size),) * 2)

    steps = [square, v1.Resize(32), v1.RandomInvert(1), TENSOR]
    assert_same(files["mixed"], steps, full_size("square, Resize"), 0.001)
    assert_same(files["same"], steps, ["PythonTransform(square)"])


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


def test_a_step_may_draw_from_rng_as_the_warning_about_global_generators_advises(files):
    def shade(image, rng):
        return Image.new("RGB", image.size, int(rng.integers(256)))

    pipeline = from_torchvision(v1.Compose([RESIZE, shade]))
    one, two = (load(files["mixed"][0], pipeline, batch_size=n)[:, 0, 0, 0].tolist() for n in (1, 3))
    assert one == two and len(set(one)) == 3


def test_a_random_size_stays_in_python_until_it_is_fixed(files):
    recipe = v1.Compose([RESIZE, v2.RandomZoomOut(), v2.Resize((20, 20)), TENSOR])
    assert python_steps(files["mixed"][0], recipe) == ["PythonTransform(RandomZoomOut, Resize)"]
    assert translated(files["mixed"][0], recipe, 20).shape == (20, 3, 20, 20)
    for seldom in v1.RandomApply([v1.CenterCrop(9)], 0.001), v2.RandomChoice([v1.CenterCrop(9), RESIZE], [1, 999]):
        recipe = v1.Compose([RESIZE, seldom, v1.Resize((20, 20))])
        assert python_steps(files["mixed"][0], recipe) == [f"PythonTransform({type(seldom).__name__}, Resize)"]


def test_python_steps_follow_the_seed_and_leave_the_programs_draws_alone(files):
    state = torch.get_rng_state()
    pipeline = from_torchvision(v2.Compose([v2.RandomPerspective(p=1), v2.RandomResizedCrop(16)]))
    one, two, other = (load(files["mixed"][0], pipeline, batch_size=n, seed=n // 3) for n in (1, 1, 3))
    assert np.array_equal(one, two) and not np.array_equal(one, other) and torch.equal(state, torch.get_rng_state())


def test_five_crops(files):
    stack = v1.Lambda(lambda crops: torch.stack([TENSOR(crop) for crop in crops]))
    assert_same(files["mixed"], [RESIZE, v1.FiveCrop(20), stack], ["PythonTransform(FiveCrop, <lambda>)"])
    assert_same(files["mixed"], [v1.Resize(30), v1.FiveCrop(20), stack], full_size("Resize, FiveCrop, <lambda>"))


def test_several_views_are_refused_with_a_cure(files):
    view = v1.Compose([v1.RandomResizedCrop(16), TENSOR])
    with pytest.raises(PipelineError, match=r"returns a list.*PipelineSpec\('image', transforms=from_torchvision"):
        translated(files["mixed"][0], lambda image: [view(image), view(image)])
    pipelines = {"image": from_torchvision(view), "view": PipelineSpec("image", transforms=from_torchvision(view))}
    first, _, second = next(iter(Loader(files["mixed"][0], 3, pipelines=pipelines)))
    assert first.shape == second.shape == (3, 3, 16, 16) and not torch.equal(first, second)


def test_a_transform_for_tensors_is_given_tensors(files):
    tensors = [torch.from_numpy(image).permute(2, 0, 1) for image in MIXED]
    recipe = torch.nn.Sequential(RESIZE, v1.ConvertImageDtype(torch.float32), NORMALIZE)
    assert levels_apart(translated(files["mixed"][0], recipe), originals(recipe, tensors)).max() < 1
    recipe = v1.Compose([lambda x: x[:, :20, :20] / 255, NORMALIZE])
    with pytest.raises(PipelineError, match="input='tensor'"):
        translated(files["mixed"][0], recipe)
    assert np.allclose(translated(files["mixed"][0], recipe, input="tensor"), originals(recipe, tensors))


def test_a_failing_step_names_its_sample(files):
    def picky(image):
        if image.height == MIXED[2].shape[0]:
            raise ValueError("too tall")
        return image.resize((8, 8))

    with pytest.raises(PipelineError, match=r"PythonTransform\(picky\) on the full-size image, sample 2.*too tall"):
        translated(files["mixed"][0], picky)


def test_masks_follow_all_steps_that_are_compiled_or_keep_pixels_in_place(tmp_path):
    samples = [(image, (image[..., 0] > 128).astype(np.uint8)) for image in MIXED]
    path = write(tmp_path / "masks.stoker", {"image": ImageField(), "mask": MaskField()}, samples)
    crop = v2.RandomResizedCrop(32, interpolation=InterpolationMode.NEAREST)

    def agreement(*steps):
        pipelines = {"image": from_torchvision(v2.Compose(steps)), "mask": [MaskDecoder(interpolation="nearest-exact")]}
        images, masks = next(iter(Loader(path, 3, seed=0, pipelines=pipelines)))
        return ((images[..., 0] > 128) == np.asarray(masks).reshape(3, 32, 32)).mean()

    def unknown(image):
        return image.copy()

    assert agreement(v2.RandomHorizontalFlip(), crop) > 0.99
    assert agreement(v2.Resize(70, InterpolationMode.NEAREST), crop) > 0.99
    assert agreement(v2.RandomPhotometricDistort(p=0), crop) > 0.99
    for steps in [unknown, crop], [crop, unknown]:
        with pytest.raises(PipelineError, match=r"'mask'.*past PythonTransform\(unknown.*attribute keeps_geometry"):
            agreement(*steps)
    unknown.keeps_geometry = True
    assert agreement(unknown, crop, unknown) > 0.99


@pytest.mark.parametrize(
    "given, message",
    [([RESIZE], "in a Compose"), (v1.ToTensor, "takes a transform"), (v1.Compose([v1.ToTensor]), "instance")],
)
def test_what_is_not_a_transform_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        from_torchvision(given)


def test_neither_library_is_needed(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("torchvision")] + ["timm"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert len(from_torchvision(ImageOps.mirror)) == 2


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
