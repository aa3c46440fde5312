"""Python callables and plain compiled functions in a pipeline."""

import inspect
import multiprocessing
import pickle
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image
from support import load, picture, write_images

from stoker import Loader, PipelineError
from stoker.dataset_format.common.errors import UsageError
from stoker.pipeline import Compiler, Operation
from stoker.pipeline.transforms.compiled_transform import compiled_transform
from stoker.pipeline.transforms.python_transform import PythonTransform
from stoker.transforms import Convert, NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

IMAGES = np.stack([picture(16, 24, seed) for seed in range(12)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("python") / "images.stoker", IMAGES)


@pytest.fixture(params=["torchvision.transforms", "torchvision.transforms.v2"])
def vision(request):
    return pytest.importorskip(request.param)


def global_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def assert_keyed(path, operation):
    """Draws differ between samples and seeds, ignore threads and batching, and leave the global generators alone."""
    before, repeats = global_states(), {"indices": [0] * 12}
    expected = load(path, [operation], num_workers=1, batch_size=12, **repeats)
    np.testing.assert_array_equal(load(path, [operation], num_workers=4, batch_size=5, **repeats), expected)
    assert len(np.unique(expected, axis=0)) > 6
    assert not np.array_equal(load(path, [operation], seed=1, **repeats), expected)
    assert global_states() == before


def test_a_wrapped_torchvision_flip_draws_for_each_sample(path, vision):
    results = load(path, [PythonTransform(vision.RandomHorizontalFlip())], indices=[0] * 64, batch_size=64)
    flipped, kept = ((results == image).all(axis=(1, 2, 3)) for image in (IMAGES[0, :, ::-1], IMAGES[0]))
    assert (flipped | kept).all() and 16 < flipped.sum() < 48


def test_torchvision_draws_are_keyed(path, vision):
    steps = [vision.RandomResizedCrop(8), vision.ColorJitter(0.4, 0.4), vision.RandAugment(), vision.PILToTensor()]
    assert_keyed(path, PythonTransform(vision.Compose([*steps, vision.RandomErasing(1.0)])))


def test_draws_from_rng_are_keyed(path):
    assert_keyed(path, PythonTransform(lambda image, rng: image + rng.normal(size=image.shape)))


def test_torch_distributions_are_keyed(path):
    assert_keyed(
        path, PythonTransform(lambda image: image * torch.distributions.Beta(1.0, 1.0).sample(), input="tensor")
    )


def check_albumentations(path):
    import albumentations as album
    from albumentations.pytorch import ToTensorV2

    steps = [album.RandomCrop(8, 10), album.OneOf([album.GaussNoise(), album.RandomBrightnessContrast()], p=1)]
    assert_keyed(path, PythonTransform(album.Compose(steps, seed=3)))
    assert_keyed(path, PythonTransform(album.RandomCrop(8, 10)))
    assert load(path, [PythonTransform(album.Compose([*steps, ToTensorV2()]))]).shape == (12, 3, 8, 10)


@pytest.mark.integration
def test_albumentations_draws_are_keyed(path, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    pytest.importorskip("albumentations")
    # Other integration tests leave threads that draw from the global generators, as botocore does between attempts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_albumentations, path).result()


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (random.random, "random"),
        (np.random.rand, "np.random"),
        (lambda: torch.nn.functional.dropout(torch.ones(1)).item(), "torch"),
    ],
)
def test_a_draw_from_a_global_generator_is_reported_and_the_trial_undone(path, draw, name):
    before = global_states()
    with pytest.warns(UserWarning, match=f"global generator of {name}, so"):
        Loader(path, pipelines={"image": [PythonTransform(lambda image: image * draw())]})
    assert global_states() == before


def test_a_torchvision_recipe_gives_what_it_gives_on_pil_images(path, vision):
    steps = [vision.Resize(12), vision.PILToTensor(), vision.ConvertImageDtype(torch.float32)]
    recipe = vision.Compose([*steps, vision.Normalize([0.5] * 3, [0.2] * 3)])
    images, _ = next(iter(Loader(path, pipelines={"image": [PythonTransform(recipe), RandomHorizontalFlip(1)]})))
    assert torch.equal(images, torch.stack([recipe(Image.fromarray(image)) for image in IMAGES]).flip(3))


@pytest.mark.parametrize("before", [[], [ToTensor()], [Convert(np.float32)], [ToTorchImage()]])
def test_torchvision_keeps_the_pipelines_layout(path, vision, before):
    result = load(path, [*before, PythonTransform(vision.CenterCrop((4, 6))), NormalizeImage(0, 2)])
    if before and isinstance(before[0], ToTorchImage):
        result = result.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(result, IMAGES[:, 6:10, 9:15] / 2)


def test_a_gray_pil_image_has_one_channel(path):
    result = load(path, [PythonTransform(lambda image: image.convert("L"), input="pil")])
    np.testing.assert_array_equal(result[..., 0], [Image.fromarray(image).convert("L") for image in IMAGES])


def test_labels_can_be_looked_up_with_an_example(path):
    table = {1: 10, 2: 20}
    operation = PythonTransform(lambda label: table[label.item()], example=[1])
    _, labels = next(iter(Loader(path, indices=[2, 1], pipelines={"label": [operation]})))
    assert labels.tolist() == [20, 10]
    with pytest.raises(PipelineError, match=r"KeyError: 0.*`example`"):
        Loader(path, pipelines={"label": [PythonTransform(operation.function)]})


def test_a_failure_names_the_function_and_the_sample(path):
    def picky(label):
        return 1 // (7 - int(label[0]))

    with pytest.raises(PipelineError, match=r"PythonTransform\(picky\), sample 7: ZeroDivisionError") as caught:
        list(Loader(path, pipelines={"label": [PythonTransform(picky)]}))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_result_of_another_shape_is_an_error(path):
    with pytest.raises(PipelineError, match=r"sample 1: it returned float64 \(1, 2\)"):
        list(Loader(path, 1, pipelines={"label": [PythonTransform(lambda label: np.zeros(label[0] + 1))]}))
    with pytest.raises(PipelineError, match="must return one array"):
        Loader(path, pipelines={"label": [PythonTransform(lambda label: None)]})


@compiled_transform
def inverted_top(image, rows=4):
    return 255 - image[:rows]


@compiled_transform
def mark_a_pixel(image):
    image[np.random.randint(0, image.shape[0]), random.randrange(image.shape[1]), 0] = 0


def test_a_decorated_function_keeps_numpys_dtype_and_takes_arguments(path):
    result = load(path, [ToTensor(), inverted_top(rows=2)])
    assert result.dtype == np.uint8
    np.testing.assert_array_equal(result, 255 - IMAGES[:, :2])
    with pytest.raises(UsageError, match=r"inverted_top.*'columns'"):
        inverted_top(columns=2)


@pytest.mark.parametrize(("operation", "rows"), [(inverted_top, 4), (inverted_top(3), 3)])
def test_a_decorated_function_can_be_pickled(path, monkeypatch, operation, rows):
    monkeypatch.setattr(Compiler, "is_enabled", False)
    np.testing.assert_array_equal(load(path, [pickle.loads(pickle.dumps(operation))]), 255 - IMAGES[:, :rows])


def test_a_decorated_function_may_work_in_place_and_its_draws_are_keyed(path):
    assert_keyed(path, mark_a_pixel)


def test_a_decorated_function_may_return_a_number(path):
    result = load(path, [compiled_transform(lambda image: image.max())])
    np.testing.assert_array_equal(result, IMAGES.max(axis=(1, 2, 3)))


def test_a_decorated_function_may_not_change_its_shape(path):
    operation = compiled_transform(lambda label: np.zeros(1 if label[0] == 5 else 2))
    with pytest.raises(PipelineError, match="sample 5: it must return the same shape"):
        list(Loader(path, pipelines={"label": [operation]}))


def halve(batch, dst=None):
    half = float(Fraction(1, 2))
    return (batch * half).astype(np.uint8)


class Halve(Operation):
    def __init__(self, per_sample, jit_mode=True):
        self.per_sample, self.jit_mode = per_sample, jit_mode

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=self.jit_mode), None

    def generate_code(self):
        return halve


@pytest.mark.parametrize(
    ("operation", "name", "advice", "as_python"),
    [
        (Halve(per_sample=False), "Halve", "jit_mode=False", Halve(per_sample=False, jit_mode=False)),
        (Halve(per_sample=True), "Halve", "jit_mode=False", Halve(per_sample=True, jit_mode=False)),
        (compiled_transform(halve), "halve", "PythonTransform", PythonTransform(halve)),
    ],
)
def test_a_failed_compile_names_the_line_and_two_ways_out(path, monkeypatch, operation, name, advice, as_python):
    line = inspect.getsourcelines(halve)[1] + 1
    with pytest.raises(PipelineError, match=rf"'image', {name}: .*test_python_transforms.py, line {line}: ") as caught:
        Loader(path, pipelines={"image": [operation]})
    assert all(words in str(caught.value) for words in ("Fraction", advice, "Compiler.set_enabled(False)"))
    np.testing.assert_array_equal(load(path, [as_python]), IMAGES // 2)
    monkeypatch.setattr(Compiler, "is_enabled", False)
    np.testing.assert_array_equal(load(path, [operation]), IMAGES // 2)
