import pickle
import warnings

import numpy as np
import pytest
import torch
from support import picture, write
from support.pair_field import PairField
from torch.utils.data import DataLoader

from stoker import CorruptDatasetError, Dataset, StokerError, UsageError
from stoker.dataset_format.write.encoder import Keyed
from stoker.fields import BytesField, ImageField, IntField, NDArrayField, TextField, TorchTensorField

FIELDS = {
    "image": ImageField(),
    "label": IntField(),
    "array": NDArrayField(np.float32, (2, 3)),
    "half": TorchTensorField(torch.bfloat16, (2,)),
    "bytes": BytesField(),
    "text": TextField(),
}


def array_of(i):
    return np.arange(6, dtype=np.float32).reshape(2, 3) + i


def write_samples(path, count=6):
    rows = [(picture(8, 9, i), i, array_of(i), [i, 0.5], bytes([i, 7]), f"é{i}") for i in range(count)]
    samples = [Keyed(f"key{i}", row) for i, row in enumerate(rows)]
    return write(path, FIELDS, samples, classes=list("abcdef"), metadata={"split": "train"})


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return Dataset(write_samples(tmp_path_factory.mktemp("dataset") / "a.stoker"))


def test_a_sample_is_a_tuple_of_plain_values(dataset):
    image, label, array, half, data, text = dataset[np.int64(-2)]
    assert np.array_equal(image, picture(8, 9, 4))
    assert np.array_equal(array, array_of(4))
    assert (label, half.tolist(), bytes(data), text) == (4, [4, 0.5], b"\4\7", "é4")


def test_it_has_the_files_classes_keys_and_metadata(dataset):
    assert (len(dataset), dataset.classes, dataset.metadata) == (6, list("abcdef"), {"split": "train"})
    assert (dataset.keys[-1], dataset.keys[1:3]) == ("key5", ["key1", "key2"])


@pytest.mark.parametrize("index", [6, -7])
def test_an_index_out_of_range_gives_the_length(dataset, index):
    with pytest.raises(IndexError, match=f"has 6 samples, so there is no sample {index}"):
        dataset[index]


def test_values_are_the_callers_to_change(dataset):
    for value in dataset[1]:
        if hasattr(value, "shape"):
            value *= 0
    assert np.array_equal(dataset[1][2], array_of(1))


def fail_on_warnings(worker):
    warnings.simplefilter("error")
    torch.set_warn_always(True)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_it_works_under_torchs_loader_without_warnings(dataset, start_method):
    loader = DataLoader(
        dataset, 3, num_workers=1, multiprocessing_context=start_method, worker_init_fn=fail_on_warnings
    )
    _, (images, labels, arrays, halves, _, texts) = loader
    assert np.array_equal(images[0], picture(8, 9, 3))
    assert np.array_equal(arrays[2], array_of(5))
    assert (labels.tolist(), halves.dtype, list(texts)) == ([3, 4, 5], torch.bfloat16, ["é3", "é4", "é5"])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("is_url", [False, True])
def test_cached_storage_is_still_read_after_a_fork_and_a_pickle(tmp_path, is_url):
    path = write_samples(tmp_path / "a.stoker")
    if is_url:
        pytest.importorskip("fsspec").filesystem("memory").pipe(f"{tmp_path.name}/a.stoker", path.read_bytes())
        dataset = Dataset(f"memory://{tmp_path.name}/a.stoker", cache_dir=tmp_path / "cache", storage_options={})
    else:
        dataset = Dataset([path], os_cache=False, cache_size="64MB")
    assert np.array_equal(dataset.view("array", 1), array_of(1))
    (batch,) = DataLoader(dataset, 6, num_workers=1, multiprocessing_context="fork", timeout=120)
    assert batch[1].tolist() == list(range(6))
    assert pickle.loads(pickle.dumps(dataset))[5][1] == 5


class Scaled(Dataset):
    def __init__(self, path, factor):
        super().__init__(path)
        self.factor = factor

    def __getitem__(self, index):
        return super().__getitem__(index)[1] * self.factor


def test_a_pickle_keeps_a_subclasss_attributes_and_finds_its_file_from_elsewhere(tmp_path, monkeypatch):
    write_samples(tmp_path / "a.stoker")
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(Scaled("a.stoker", 10))
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(pickled)[3] == 30


def test_a_pickle_refuses_a_file_that_was_replaced(tmp_path):
    pickled = pickle.dumps(Dataset(write_samples(tmp_path / "a.stoker")))
    write_samples(tmp_path / "a.stoker", 5)
    with pytest.raises(StokerError, match="was replaced"):
        pickle.loads(pickled)


def test_a_view_is_the_mapped_file_itself(dataset):
    view, segment = dataset.view("array", 2), dataset._storage.acquire(np.array([2])).segments[0]
    assert segment["data"] <= view.ctypes.data < segment["data"] + segment["stop"] - segment["start"]
    assert view.ctypes.data % 16 == 0
    assert not view.flags.writeable
    assert np.array_equal(view, array_of(2))
    with pytest.raises(UsageError, match="not stored as an array"):
        dataset.view("label", 0)


def test_a_view_outlives_its_dataset(tmp_path):
    view = Dataset(write_samples(tmp_path / "a.stoker")).view("array", 5)
    assert np.array_equal(view, array_of(5))


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.empty((2, 3), np.float32),
        lambda: np.empty((2, 3), ">f4"),
        lambda: np.empty((2, 6), np.float32)[:, ::2],
        lambda: torch.empty(3, 2).T,
        lambda: torch.empty(2, 3, requires_grad=True),
    ],
)
def test_read_into_fills_the_memory_that_it_is_given(dataset, make):
    out = make()
    alias = out[...]
    assert dataset.read_into("array", 3, out) is out
    assert alias.tolist() == array_of(3).tolist()


def test_read_into_takes_any_field_of_numbers(dataset):
    assert dataset.read_into("half", 2, torch.empty(2, dtype=torch.bfloat16)).tolist() == [2, 0.5]
    assert dataset.read_into("label", 2, np.empty((), np.int64)) == 2
    assert np.array_equal(dataset.read_into("image", 2, np.empty((8, 9, 3), np.uint8)), picture(8, 9, 2))


@pytest.mark.parametrize(
    ("field", "out", "message"),
    [
        ("arary", np.empty((2, 3)), "no field 'arary'; the fields are 'image', 'label', 'array'"),
        ("array", np.empty((4, 2, 3), np.float32), r"'array': .* shape \(2, 3\), but out has shape \(4, 2, 3\)"),
        ("array", torch.empty(2, 3, dtype=torch.float64), "dtype float32, but out has float64"),
        ("half", np.empty(2, np.uint16), "dtype bfloat16, but out has uint16"),
        ("array", np.broadcast_to(np.float32(0), (2, 3)), "read-only"),
        ("array", torch.empty(3).expand(2, 3), "share memory"),
        ("array", [], "an array or a tensor, not list"),
    ],
)
def test_read_into_says_what_does_not_fit(dataset, field, out, message):
    with pytest.raises(UsageError, match=message):
        dataset.read_into(field, 0, out)


def test_damage_is_reported_by_every_kind_of_read_and_spares_other_fields(tmp_path):
    path = write_samples(tmp_path / "a.stoker")
    path.write_bytes(path.read_bytes().replace(array_of(4).tobytes(), bytes(24)))
    dataset, out = Dataset(path), np.empty((2, 3), np.float32)
    for read in (lambda: dataset[4], lambda: dataset.view("array", 4), lambda: dataset.read_into("array", 4, out)):
        with pytest.raises(CorruptDatasetError, match="sample 4, field 'array'"):
            read()
    assert bytes(dataset.view("bytes", 4)) == b"\4\7"


def test_a_custom_field_is_read_through_its_decoder(tmp_path):
    path = write(tmp_path / "a.stoker", {"pair": PairField()}, [([1, 2],), ([3, 4],)])
    assert Dataset(path, custom_fields={"pair": PairField})[1][0].tolist() == [3, 4]
