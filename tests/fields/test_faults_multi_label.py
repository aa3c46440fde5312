"""Samples with any number of classes come out as multi-hot batches."""

import numpy as np
import pytest
import torch
from support import load, picture, write

from stoker import BadSampleError, Dataset, Loader, PipelineError, fields, merge_datasets
from stoker.fields import ImageField, NDArrayField, decoders
from stoker.transforms import MixUp

LABELS = [[0, 2], [], {3}, np.array([1, 1], np.uint8), torch.tensor([3, 0]), 2]
MULTI_HOT = np.array([[1, 0, 1, 0], [0] * 4, [0, 0, 0, 1], [0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 1, 0]], np.float32)


@pytest.fixture
def path(tmp_path):
    kinds = {"image": ImageField(), "label": fields.MultiLabelField(4)}
    return write(tmp_path / "a.stoker", kinds, [(picture(8, 8), labels) for labels in LABELS], classes=list("abcd"))


def test_a_batch_is_multi_hot_and_a_sample_holds_the_numbers(path, tmp_path):
    merge_datasets([path, path], tmp_path / "both.stoker")
    loader = Loader(tmp_path / "both.stoker", 4)
    for _ in range(2):
        np.testing.assert_array_equal(
            torch.cat([labels for _, labels in loader]), np.tile(MULTI_HOT, (2, 1)), strict=True
        )
    assert [labels.tolist() for _, labels in Dataset(path)] == [[0, 2], [], [3], [1, 1], [3, 0], [2]]


def test_mixup_blends_multi_hot_rows(path):
    _, labels = next(iter(Loader(path, 6, seed=0, pipelines={"image": [MixUp()]})))
    share = float(labels[0, 0])
    np.testing.assert_allclose(labels, share * MULTI_HOT + (1 - share) * np.roll(MULTI_HOT, 1, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("value", "message"),
    [([4], "label 4 is outside 0 to 3"), ([-1], "label -1"), (["a"], "class numbers"), ([0, 1, 1, 0], "flatnonzero")],
)
def test_the_writer_refuses_what_is_not_a_list_of_classes(tmp_path, value, message):
    with pytest.raises(BadSampleError, match=f"sample 0.*{message}"):
        write(tmp_path / "a.stoker", {"label": fields.MultiLabelField(4)}, [(value,)])


@pytest.mark.parametrize(("dtype", "wrong"), [(np.int8, -1), (np.uint16, 300), (np.int64, 2**40)])
def test_any_list_of_integers_can_be_decoded_as_multi_hot(tmp_path, dtype, wrong):
    file = write(tmp_path / "a.stoker", {"label": NDArrayField(dtype, (None,))}, [([0, 127],), ([wrong, 1],)])
    (row,) = load(file, [decoders.MultiHotDecoder(300)], "label", indices=[0])
    assert row.shape == (300,) and np.flatnonzero(row).tolist() == [0, 127]
    with pytest.raises(PipelineError, match=f"sample 1: the label {wrong} is outside 0 to 299"):
        load(file, [decoders.MultiHotDecoder(300)], "label")
    with pytest.raises(PipelineError, match="Give num_classes"):
        load(file, [decoders.MultiHotDecoder()], "label")
