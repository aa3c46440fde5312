"""Which steps `from_torchvision` leaves to Python, and how those run."""

import sys

import numpy as np
import pytest
import torch
import torchvision.transforms as v1
from PIL import Image, ImageOps
from support import load, write
from support.augmenting import one_torch_thread  # noqa: F401
from support.compose_steps import MIXED, NORMALIZE, RESIZE, TENSOR, assert_same, write_files
from support.recipes import levels_apart, originals, plan_of, python_steps, translated
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from stoker import Loader, PipelineError
from stoker.fields import ImageField, MaskField
from stoker.fields.decoders import MaskDecoder
from stoker.pipeline import PipelineSpec
from stoker.transforms import from_torchvision


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("compose"))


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


def test_neither_library_is_needed(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("torchvision")] + ["timm"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert len(from_torchvision(ImageOps.mirror)) == 2
