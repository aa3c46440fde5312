"""The loader's answers to habits from torch's DataLoader. Each test also follows the advice that it gets."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write, write_images
from torchvision.transforms import v2

from stoker import Loader, UsageError
from stoker.fields import IntField, JSONField, NDArrayField
from stoker.transforms import Convert, NormalizeImage, PythonTransform, ToDevice, ToTorchImage

DOUBLED = {"pipelines": {"n": [PythonTransform(lambda n: 2 * n)]}}


@pytest.mark.parametrize(
    ("habit", "advice", "cure", "holds"),
    [
        ({"shuffle": True}, 'order="random"', {"order": "random"}, lambda n: n != sorted(n)),
        ({"generator": torch.Generator()}, "seed=0", {"seed": 0}, lambda n: n == list(range(100))),
        ({"transform": abs}, "PythonTransform", DOUBLED, lambda n: n[:3] == [0, 2, 4]),
        ({"target_transform": abs}, "PythonTransform", DOUBLED, lambda n: n[:3] == [0, 2, 4]),
        ({"collate_fn": list}, "call the function on each batch", {}, lambda n: len(n) == 100),
        ({"pin_memory": True}, "ToDevice", {"pipelines": {"n": [ToDevice("cpu")]}}, lambda n: len(n) == 100),
        ({"prefetch_factor": 2}, "batches_ahead=", {"batches_ahead": 2}, lambda n: len(n) == 100),
        ({"persistent_workers": True}, "Leave it out", {}, lambda n: len(n) == 100),
    ],
)
def test_a_data_loaders_argument_gets_stokers_way(numbers, habit, advice, cure, holds):
    with pytest.raises(TypeError, match=f"no {next(iter(habit))}=.*{advice}") as caught:
        Loader(numbers, 100, **habit)
    assert isinstance(caught.value, UsageError)
    ((batch,),) = Loader(numbers, 100, **cure)
    assert holds(np.ravel(batch).tolist())


def test_all_of_a_data_loaders_arguments_are_answered_at_once(numbers):
    with pytest.raises(TypeError, match=r"no shuffle=.*no pin_memory="):
        Loader(numbers, shuffle=True, pin_memory=True)


@pytest.mark.parametrize(
    ("name", "advice"), [("dataset", r"len\(loader\.indices\)"), ("sampler", r"loader\.set_epoch")]
)
def test_a_data_loaders_attribute_gets_stokers_way(numbers, name, advice):
    loader = Loader(numbers)
    with pytest.raises(AttributeError, match=advice):
        getattr(loader, name)
    loader.set_epoch(3)
    assert (len(loader.indices), loader.next_epoch) == (100, 3)
    setattr(loader, name, "a user's own")
    assert getattr(pickle.loads(pickle.dumps(loader)), name) == "a user's own"


def test_a_filter_on_json_says_how_to_unpack_it(tmp_path):
    fields = {"info": JSONField(), "n": IntField()}
    loader = Loader(write(tmp_path / "a.stoker", fields, [({"score": n}, n) for n in range(9)]))
    with pytest.raises(UsageError, match=r"a\.stoker, field 'info', sample 0: .*JSONField\.unpack\(row\)"):
        loader.filter("info", lambda info: info["score"] > 5)
    assert loader.filter("info", lambda row: JSONField.unpack(row)["score"] > 5).indices.tolist() == [6, 7, 8]


def test_a_filter_whose_condition_gives_an_array_says_what_it_was_given(tmp_path):
    samples = [(np.full(3, n, np.int32),) for n in range(4)]
    loader = Loader(write(tmp_path / "a.stoker", {"row": NDArrayField(np.int32, (3,))}, samples))
    with pytest.raises(UsageError, match=r"sample 0: .*int32 of shape \(3,\), and must return True or False"):
        loader.filter("row", lambda row: row > 1)


def test_a_loader_inside_a_data_loader_is_told_to_take_its_place(numbers):
    with pytest.raises(TypeError, match="in place of a DataLoader"):
        next(iter(torch.utils.data.DataLoader(Loader(numbers))))


def test_a_url_that_was_made_a_path_is_named():
    with pytest.raises(FileNotFoundError, match="give it as a str"):
        Loader(Path("memory://bucket/a.stoker"))


@pytest.mark.parametrize(
    ("steps", "advice"),
    [
        ([Convert(np.float32), ToTorchImage(), v2.Normalize([0.5], [0.25])], r"Use NormalizeImage\(mean, std, scale"),
        ([ToTorchImage(), v2.ToDtype(torch.float32, scale=True), NormalizeImage(127.5, 63.75)], "Leave out the step"),
    ],
)
def test_statistics_for_the_wrong_scale_of_pixels_get_a_warning(tmp_path, recwarn, steps, advice):
    path = write_images(tmp_path / "a.stoker", [np.full((8, 8, 3), 255, np.uint8)])
    with pytest.warns(UserWarning, match=advice):
        Loader(path, pipelines={"image": steps})
    right = [ToTorchImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])]
    for cure in (right, [NormalizeImage(0.5, 0.25, scale=255)], [NormalizeImage(127.5, 63.75)]):
        assert np.allclose(next(iter(Loader(path, pipelines={"image": cure})))[0], 2, atol=1e-5)
    assert not [warning for warning in recwarn if "expects pixels" in str(warning.message)]
