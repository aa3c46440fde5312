"""MixUp and CutMix: images and labels agree, and the draws are torchvision's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import MEAN, STD, write, write_images
from support.augmenting import assert_same_distribution
from torchvision.transforms import v2

from stoker import Loader, PipelineError, PipelineSpec, UsageError
from stoker.fields import ImageField, IntField, NDArrayField
from stoker.fields.decoders import CenterCropRGBImageDecoder, IntDecoder
from stoker.pipeline import Operation
from stoker.transforms import (
    Convert,
    CutMix,
    MixUp,
    NormalizeImage,
    RandomApply,
    RandomChoice,
    RandomInvert,
    Squeeze,
    ToDevice,
    ToTensor,
    ToTorchImage,
)

COUNT, HEIGHT, WIDTH = 10, 13, 22
#: No two images share a level, so a pixel tells which it came from.
IMAGES = [np.random.default_rng(n).integers(25 * n, 25 * n + 25, (HEIGHT, WIDTH, 3), np.uint8) for n in range(COUNT)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("mixing") / "images.stoker", IMAGES)


def batches(path, steps, batch_size=4, repeats=2, label=None, **options):
    pipelines = {"image": steps} | ({"label": label} if label else {})
    options = {"seed": 0, "indices": list(range(COUNT)) * repeats, **options}
    return list(Loader(path, batch_size, pipelines=pipelines, with_indices=True, **options))


def weight_of(labels, indices):
    return float(labels[0, indices[0]])


def box_of(image, plain):
    rows, columns = (np.flatnonzero((image != plain).any(axis=axes)) for axes in ((1, 2), (0, 2)))
    return (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if len(rows) else (0, 0, 0, 0)


@pytest.mark.parametrize("layout", [[], [ToTorchImage()], [ToTorchImage(channels_last=False)]], ids=len)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [MixUp, CutMix])
def test_images_and_labels_are_torchvisions_for_the_same_draw(path, kind, dtype, layout):
    steps = [*[Convert(dtype)] * (dtype != torch.uint8), ToTensor(), *layout, kind(num_classes=COUNT)]
    theirs = getattr(v2, kind.__name__)(num_classes=COUNT)
    for images, labels, indices in batches(path, steps):
        assert (images.dtype, labels.dtype) == (dtype, torch.float32)
        images = (images if layout else images.permute(0, 3, 1, 2)).float()
        plain = torch.from_numpy(np.stack([IMAGES[index] for index in indices])).permute(0, 3, 1, 2).float()
        x1, y1, x2, y2 = box = box_of(images[0].permute(1, 2, 0).numpy(), IMAGES[indices[0]])
        kept = 1 - (x2 - x1) * (y2 - y1) / (HEIGHT * WIDTH)
        draw = {"lam": weight_of(labels, indices), "box": box, "lam_adjusted": kept, "labels": indices, "batch_size": 4}
        tolerance = {torch.uint8: 0.501, torch.bfloat16: 0.501, torch.float16: 0.063}.get(dtype, 1e-4)
        torch.testing.assert_close(images, theirs.transform(plain, draw), atol=tolerance * (kind is MixUp), rtol=0)
        torch.testing.assert_close(labels, theirs.transform(indices, draw))


@pytest.mark.cuda
@pytest.mark.parametrize("scaling", [[], [NormalizeImage(MEAN, STD)]], ids=len)
@pytest.mark.parametrize("kind", [MixUp, CutMix])
def test_mixing_on_a_gpu_gives_what_it_gives_on_the_cpu(path, kind, scaling):
    on_cpu, on_gpu = (
        batches(path, [ToDevice(device), ToTorchImage(), *scaling, kind(num_classes=COUNT)], label=[ToDevice(device)])
        for device in ("cpu", "cuda")
    )
    for expected, (images, labels, _) in zip(on_cpu, on_gpu, strict=True):
        torch.testing.assert_close(images.cpu().float(), expected[0].float(), atol=1e-4 if scaling else 1, rtol=0)
        torch.testing.assert_close(labels.cpu(), expected[1].reshape(labels.shape))


class Mirror(Operation):
    """Gives a view that cannot be mixed in place."""

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=False), None

    def generate_code(self):
        return lambda images, dst: images[:, :, ::-1]


def test_a_strided_batch_is_mixed_too(path):
    plain, mirrored = (batches(path, [*steps, MixUp(num_classes=COUNT)])[0][0] for steps in ([], [Mirror()]))
    assert np.abs(plain[:, :, ::-1].astype(int) - mirrored).mean() < 0.01


def test_negative_halves_are_mixed(path):
    exact, halves = (
        batches(path, [NormalizeImage(MEAN, STD, dtype), MixUp(num_classes=COUNT)])[0][0]
        for dtype in (np.float32, np.float16)
    )
    assert exact.min() < -1
    np.testing.assert_allclose(halves, exact, atol=2e-3)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 4.0])
def test_draws_have_torchvisions_distribution(path, alpha):
    torch.manual_seed(0)
    image = [torch.zeros(1, 3, HEIGHT, WIDTH)]
    mixed = batches(path, [MixUp(alpha=alpha, num_classes=COUNT)], 2, 120)
    theirs = [v2.MixUp(alpha=alpha).make_params(image)["lam"] for _ in range(600)]
    assert_same_distribution(np.round([weight_of(*batch[1:]) for batch in mixed], 4), np.round(theirs, 4))
    cut = batches(path, [CutMix(alpha=alpha, num_classes=COUNT)], 2, 120)
    boxes = np.array([box_of(images[0], IMAGES[indices[0]]) for images, _, indices in cut])
    expected = np.array([v2.CutMix(alpha=alpha).make_params(image)["box"] for _ in range(600)])
    expected[(expected[:, :2] == expected[:, 2:]).any(axis=1)] = 0
    for corner in range(4):
        assert_same_distribution(boxes[:, corner], expected[:, corner])


def test_a_choice_is_made_for_each_batch_and_the_labels_follow_it(path):
    choice = RandomChoice([MixUp(alpha=50, num_classes=COUNT), CutMix(alpha=50, num_classes=COUNT)], p=[3, 1])
    kinds = []
    for images, labels, indices in batches(path, [Convert(np.float32), RandomApply([choice], p=0.8)], 5, 300):
        plain, weight = np.stack([IMAGES[index] for index in indices]), weight_of(labels, indices)
        kinds.append("plain" if weight == 1 else "blended" if (images % 1).any() else "cut")
        if kinds[-1] == "blended":
            np.testing.assert_allclose(images, weight * plain + (1 - weight) * np.roll(plain, 1, 0), atol=1e-3)
        else:
            np.testing.assert_allclose((images == plain).mean(axis=(1, 2, 3)), weight, atol=1e-6)
    shares = [kinds.count(kind) / len(kinds) for kind in ("plain", "blended", "cut")]
    np.testing.assert_allclose(shares, [0.2, 0.6, 0.2], atol=0.06)


def test_labels_follow_a_change_of_size_whatever_the_order_of_fields(tmp_path):
    flat = [(n, np.full((32, 32, 3), 25 * n, np.uint8)) for n in range(COUNT)]
    path = write(tmp_path / "data.stoker", {"class": IntField(), "image": ImageField()}, flat)
    decoder = CenterCropRGBImageDecoder(9)
    loader = Loader(path, 5, seed=1, pipelines={"image": [decoder, CutMix(num_classes=COUNT, labels="class")]})
    for decoder.output_size in (9, (16, 5)):
        for labels, images in loader:
            np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), 25 * labels.numpy() @ np.arange(COUNT), atol=1e-3)


def test_smoothed_labels_sum_to_one_also_within_one_class(path):
    for _, labels, _ in batches(path, [MixUp(num_classes=COUNT, label_smoothing=0.1)], 2, indices=[3, 3, 3]):
        np.testing.assert_allclose(labels, np.tile(np.eye(COUNT)[3] * 0.9 + 0.01, (len(labels), 1)), atol=1e-6)


def test_the_labels_own_pipeline_is_kept(path):
    steps = [MixUp(num_classes=COUNT)]
    expected = batches(path, steps)[0][1]
    assert torch.equal(
        batches(path, steps, label=[IntDecoder(), ToTensor(), ToDevice("cpu"), Squeeze()])[0][1], expected
    )
    array = batches(path, steps, label=[IntDecoder()])[0][1]
    assert isinstance(array, np.ndarray)
    assert np.array_equal(array, expected)


def test_probabilities_are_mixed_like_class_numbers(path, tmp_path):
    fields = {"image": ImageField(), "label": NDArrayField(np.dtype(np.float32), (COUNT,))}
    soft = write(tmp_path / "soft.stoker", fields, zip(IMAGES, np.eye(COUNT, dtype=np.float32), strict=True))
    found = batches(soft, [MixUp(label_smoothing=0.2)])[0][1]
    torch.testing.assert_close(found, batches(path, [MixUp(num_classes=COUNT, label_smoothing=0.2)])[0][1])


def test_the_number_of_classes_comes_from_the_file(tmp_path):
    fields = {"image": ImageField(), "label": IntField()}
    path = write(tmp_path / "named.stoker", fields, [(IMAGES[0], 0), (IMAGES[1], 1)], classes=["a", "b", "c"])
    assert batches(path, [MixUp()], indices=None)[0][1].shape == (2, 3)


def test_a_seed_gives_the_same_batches_for_any_thread_count(path):
    steps = [RandomChoice([MixUp(num_classes=COUNT), CutMix(num_classes=COUNT)])]
    for one, other in zip(batches(path, steps, num_workers=1), batches(path, steps, num_workers=3), strict=True):
        assert all(np.array_equal(*pair) for pair in zip(one, other, strict=True))


def test_a_label_outside_num_classes_is_named_with_its_sample(path):
    with pytest.raises(PipelineError, match=r"'label', CutMix, sample 7: the label 7 is outside 0 to 6"):
        batches(path, [CutMix(num_classes=7)])


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"image": [MixUp()]}, "Give num_classes"),
        ({"image": [MixUp(num_classes=9, labels="target")]}, "labels='target' must name.*'label'"),
        ({"image": [MixUp(num_classes=9)], "label": None}, "labels='label' must name"),
        ({"image": [MixUp(num_classes=9)], "label": [MixUp(num_classes=9)]}, "images' pipeline only"),
        ({"image": [RandomChoice([MixUp(num_classes=9), CutMix(num_classes=8)])]}, "must agree"),
        ({"image": [RandomChoice([MixUp(num_classes=9), RandomInvert()])]}, "one of them alone"),
        ({"image": [MixUp(num_classes=9)], "view": PipelineSpec("image", None, [MixUp()])}, "already mixed"),
        ({"image": [MixUp(num_classes=9)], "label": [Convert(np.float32)]}, "whole numbers"),
    ],
)
def test_a_pipeline_in_which_labels_could_not_agree_is_refused(path, pipelines, message):
    with pytest.raises(PipelineError, match=message):
        Loader(path, pipelines=pipelines)


@pytest.mark.parametrize("arguments", [{"alpha": 0}, {"num_classes": 0}, {"label_smoothing": 1.5}, {"labels": 1}])
def test_a_bad_argument_is_named(arguments):
    ((name, value),) = arguments.items()
    with pytest.raises(UsageError, match=f"MixUp.*{name}.*{value}"):
        MixUp(**arguments)
