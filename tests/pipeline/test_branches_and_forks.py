"""Operations that only some samples take, and outputs that start from another's operation."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import load, write_images

from stoker import Loader, PipelineError, PipelineSpec
from stoker.pipeline import Operation
from stoker.pipeline.branching import Branch, Branching
from stoker.transforms import Convert, RandomHorizontalFlip, ToTensor, ToTorchImage


class Add(Operation):
    """In place and in Python, so that it compiles nothing and takes the interpreter's path."""

    per_sample = True

    def __init__(self, amount=None):
        self.amount, self.random = amount, random.Random(0)

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=False), None

    def generate_code(self):
        def add(images, dst):
            images += self.random.randrange(100) if self.amount is None else self.amount
            return images

        return add


class OneOf(Branching):
    def __init__(self, *branches):
        self.branches = [Branch(*branch) for branch in branches]

    def _branches(self):
        return self.branches


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    image = np.array([[[0] * 3, [100] * 3]], np.uint8)
    return write_images(tmp_path_factory.mktemp("branches") / "a.stoker", [image] * 600)


def test_each_sample_takes_at_most_one_branch(path):
    inner = OneOf((0.5, [Add(1)]))
    choice = OneOf((0.2, [Add(10), inner]), (0.5, [Add(20)]), (0.1, [RandomHorizontalFlip(1)]))
    values, counts = np.unique(load(path, [choice])[:, 0, 0, 0], return_counts=True)
    assert values.tolist() == [0, 10, 11, 20, 100]
    assert np.allclose(counts / 600, [0.2, 0.1, 0.1, 0.5, 0.1], atol=0.05)


def test_a_branch_is_not_fused_with_what_follows(path):
    images = load(path, [OneOf((0.5, [RandomHorizontalFlip(1)])), Convert(np.float32)])
    assert images.dtype == np.float32
    assert 240 < (images[:, 0, 0, 0] == 100).sum() < 360


@pytest.mark.parametrize(("child", "message"), [(Convert(np.float32), "would not fit"), (ToTensor(), "per-sample")])
def test_a_branch_must_keep_the_batch_whole(path, child, message):
    with pytest.raises(PipelineError, match=f"OneOf.*{message}"):
        Loader(path, pipelines={"image": [OneOf((0.5, [child]))]})


def test_an_output_starts_from_the_very_result_of_another_pipelines_operation(path):
    noise, more = Add(), Add(2)
    pipelines = {
        "c": PipelineSpec(more, transforms=[Add(4)]),
        "image": [noise, Add(1)],
        "b": PipelineSpec(noise, transforms=[more, ToTensor()]),
        "d": PipelineSpec(noise),
    }
    batch = next(iter(Loader(path, pipelines=pipelines, as_dict=True)))
    assert len(np.unique(batch["d"])) > 10
    for name, added in {"image": 1, "b": 2, "c": 6}.items():
        assert np.array_equal(batch[name], batch["d"] + added)


def test_a_source_must_be_in_another_pipeline(path):
    with pytest.raises(PipelineError, match="exactly one other pipeline"):
        Loader(path, pipelines={"b": PipelineSpec(Add(1))})


def test_a_bare_module_is_wrapped(path):
    images = load(path, [ToTensor(), ToTorchImage(), Convert(torch.float32), torch.nn.Hardtanh(0, 7)])
    assert np.unique(images).tolist() == [0, 7]
