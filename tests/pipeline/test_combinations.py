"""Features that meet in one loader: shared operations, subclasses, branches, forks, mixing and masks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import MEAN, STD, load, write, write_images
from support.forging import assemble, take_apart
from support.operations import Custom

from stoker import CorruptDatasetError, Dataset, Loader, PipelineError, PipelineSpec
from stoker.fields import BoxField, BytesField, ImageField, MaskField, NDArrayField, RGBImageField
from stoker.fields.decoders import IntDecoder, PackedDecoder, PaddedDecoder, ResizeRGBImageDecoder
from stoker.pipeline import Operation
from stoker.transforms import (
    CutMix,
    MixUp,
    ModuleWrapper,
    NormalizeImage,
    PythonTransform,
    RandomApply,
    RandomHorizontalFlip,
    ToDevice,
    ToTorchImage,
    compiled_transform,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (8, 6, 16, 3), np.uint8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("combinations") / "a.stoker", IMAGES)


class PaintHeight(Operation):
    """Reads from `self` as it runs: what it learnt while it was planned, and what its user set."""

    extra = calls = 0

    def declare_state_and_memory(self, previous_state):
        self.height = previous_state.shape[0]
        return replace(previous_state, jit_mode=False), None

    def generate_code(self):
        def paint(images, dst):
            self.calls += 1
            return np.full_like(images, self.height + self.extra)

        return paint


def test_an_operation_in_several_places_learns_each_and_follows_its_attributes(path):
    shared = PaintHeight()
    view = PipelineSpec("image", ResizeRGBImageDecoder(4), [shared])
    first = Loader(path, 8, pipelines={"image": [shared], "label": None, "view": view})
    second = Loader(path, 8, pipelines={"image": [ResizeRGBImageDecoder(2), shared], "label": None})
    for shared.extra in (0, 10):
        epochs = iter(first), iter(second)
        levels = [int(images.max()) for epoch in epochs for batch in epoch for images in batch]
        assert levels == [height + shared.extra for height in (6, 4, 2)]
    assert shared.calls == 2


def test_a_subclass_whose_code_needs_whole_batches_is_refused_in_a_branch(path):
    class Blank(RandomHorizontalFlip):
        def generate_code(self):
            return lambda images, dst: dst

    with pytest.raises(PipelineError, match="Blank is not a per-sample"):
        Loader(path, pipelines={"image": [RandomApply([Blank()])]})


def test_the_settings_of_a_subclass_are_not_lost_to_fusion(path):
    class Always(RandomHorizontalFlip):
        def settings(self):
            return {**super().settings(), "probability": 1.0}

    assert np.array_equal(load(path, [ResizeRGBImageDecoder((6, 16)), Always(0)]), IMAGES[:, :, ::-1])


@pytest.mark.parametrize("decoders", [[], [ResizeRGBImageDecoder((6, 16))]])
def test_floats_bypass_the_cache_only_on_their_way_into_the_batch(path, decoders):
    results = []
    for later in [], [Custom(lambda images, dst: images, per_sample=True, compiled=False)]:
        loader = Loader(path, 8, pipelines={"image": [*decoders, NormalizeImage(MEAN, STD), *later]})
        (step,) = (step for step in loader._plan().stages[0].runs[0].steps if "Normalize" in step.name)
        assert step.settings["streaming"] == (not later)
        results.append(next(iter(loader))[0])
    assert np.array_equal(*results) and np.allclose(results[0], (IMAGES - MEAN) / STD, atol=1e-5)


def test_a_module_that_puts_the_channels_last_again_is_noticed(path):
    back = ModuleWrapper(lambda images: images.permute(0, 2, 3, 1))
    assert np.array_equal(load(path, [ToTorchImage(), back, RandomHorizontalFlip(1)]), IMAGES[:, :, ::-1])


def test_mixings_for_different_labels_are_refused(path):
    steps = [MixUp(num_classes=8), CutMix(num_classes=8, labels="other")]
    with pytest.raises(PipelineError, match="also mixed for 'label'"):
        Loader(path, pipelines={"image": steps, "other": PipelineSpec("label")})


def test_an_output_may_start_from_mixed_images(path):
    mixup = MixUp(num_classes=8)
    pipelines = {"image": [mixup], "copy": PipelineSpec(mixup)}
    images, labels, copies = next(iter(Loader(path, 8, seed=0, pipelines=pipelines)))
    assert np.array_equal(images, copies)
    assert np.abs(np.tensordot(labels.numpy(), IMAGES, 1) - images).max() <= 1


@pytest.mark.parametrize(("mixed", "plain"), [("label", "copy"), ("copy", "label")])
def test_of_forked_labels_only_those_named_are_mixed(path, mixed, plain):
    moved = ToDevice("cpu")
    pipelines = {
        "image": [MixUp(num_classes=8, labels=mixed)],
        "label": [IntDecoder(), moved],
        "copy": PipelineSpec(moved),
    }
    batch = next(iter(Loader(path, 8, seed=0, pipelines=pipelines, as_dict=True)))
    assert torch.equal(batch[plain], torch.arange(8)[:, None])
    assert np.abs(np.tensordot(batch[mixed].numpy(), IMAGES, 1) - batch["image"]).max() <= 1


@pytest.mark.parametrize("wrap", [PythonTransform, compiled_transform])
@pytest.mark.parametrize("decoder", [PaddedDecoder, PackedDecoder])
def test_a_function_of_one_sample_is_refused_on_sequences_of_many_lengths(tmp_path, wrap, decoder):
    path = write(tmp_path / "a.stoker", {"points": NDArrayField(np.int64, (None, 2))}, [([[1, 2], [3, 4]],)])
    with pytest.raises(PipelineError, match="vary in length"):
        Loader(path, pipelines={"points": [decoder(), wrap(lambda points: points[::-1])]})


@pytest.mark.parametrize("kind", [ImageField, RGBImageField])
def test_a_mask_is_shrunk_to_the_size_of_its_image(tmp_path, kind):
    fields = {"image": kind(max_resolution=16), "mask": MaskField(max_resolution=16)}
    samples = [(np.zeros((side, 49, 3), np.uint8), np.zeros((side, 49), np.uint8)) for side in range(1, 60)]
    dataset = Dataset(write(tmp_path / "a.stoker", fields, samples))
    assert all(dataset[n][0].shape[:2] == dataset[n][1].shape for n in range(len(samples)))


@pytest.mark.parametrize(
    ("field", "value", "changes"),
    [
        (BytesField(), b"abc", {"ranges": {"size": [3, 2**40]}}),
        (BytesField(), b"abc", {"ranges": {"size": [-1, -1]}}),
        (BytesField(), b"abc", {"ranges": {"size": [3, 2**40]}, "size_range": [3, 2**40]}),
        (BoxField(), [[0, 0, 1, 1]], {"ranges": {"count": [1, 2**31]}, "size_range": [20, 2**40]}),
        (NDArrayField("uint8", 1), [1], {"parameters": {"dtype": "uint8", "shape": [2**39]}, "size_range": [1, 2**39]}),
    ],
)
def test_a_description_cannot_ask_for_more_memory_than_its_file_holds(tmp_path, field, value, changes):
    path = write(tmp_path / "a.stoker", {"value": field}, [(value,)])
    samples, rows, description = take_apart(path.read_bytes())
    description["fields"][0].update(changes)
    path.write_bytes(assemble(samples, rows, description))
    with pytest.raises(CorruptDatasetError, match=r"field 'value'.*its description gives a value"):
        Loader(path)
