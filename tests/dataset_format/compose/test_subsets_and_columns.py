"""`Dataset.column`, subsets, and the check of many index rows at once, which makes a column quick."""

import numpy as np
import pytest
import torch
from support import write
from support.composing import damage, expected, indexed, loaded, reading, upload, write_columns  # noqa: F401
from support.storage import FaultyFileSystem, payload

from stoker import CorruptDatasetError, Dataset, DatasetWriter, Loader, UsageError
from stoker.dataset_format import shard
from stoker.dataset_format.layout import row_checksum
from stoker.dataset_format.row_checks import are_intact
from stoker.fields import BytesField, FloatField, JSONField, NDArrayField

# ruff: noqa: F811 - the fixtures are imported, and then named as arguments.

NAMES, COUNT = ["data", "number", "text"], 300


@pytest.fixture
def path(tmp_path):
    return write_columns(tmp_path / "a.stoker", NAMES, range(COUNT), keyed=True)


@pytest.mark.parametrize("first", [0, 65_500, 2**32 - 3])
@pytest.mark.parametrize("size", [24, 32, 72])
def test_rows_that_are_checked_together_fail_if_any_bit_or_place_is_wrong(first, size):
    rows = np.random.default_rng(size).integers(0, 256, (6, size), np.uint8)
    rows.view("<u4")[:, 0] = [row_checksum(row.data, first + n) for n, row in enumerate(rows)]
    assert are_intact(rows.data, first, size)
    assert not are_intact(rows.data, first + 1, size)
    assert not are_intact(rows[[0, 2, 1, 3, 4, 5]].data, first, size)
    for bit in range(8 * size):
        for places in ([0], [3], [5], [1, 2]):
            changed = rows.copy()
            changed[places, bit // 8] ^= 1 << bit % 8
            assert not are_intact(changed.data, first, size)


def test_a_column_of_numbers_is_a_new_array(path, reading):
    place, options = reading
    column = Dataset(place(path), **options).column("number")
    np.testing.assert_array_equal(column, np.arange(COUNT), strict=True)
    assert column.flags.writeable and column.flags.owndata


def test_a_column_of_numbers_reads_only_the_index(path, upload):
    dataset = Dataset(upload(path))
    FaultyFileSystem.requests.clear()
    dataset.column("number")
    assert sum(FaultyFileSystem.requests) == COUNT * dataset._storage.description.row_type.itemsize


def test_a_column_is_checked_but_not_the_other_fields(path, monkeypatch):
    monkeypatch.setattr(shard, "_CHECKED_BYTES", 5000)
    damage(path, payload(5))
    assert Dataset(path).column("text").tolist() == [f"text {n}" for n in range(COUNT)]
    damage(path, Dataset(path)._storage.sample(200).row.view(np.uint8).tobytes())
    with pytest.raises(CorruptDatasetError, match=r"a.stoker, sample 200: its index row fails"):
        Dataset(path).column("number")
    with pytest.raises(CorruptDatasetError, match=r"sample 50: its index row .*stored as sample 200"):
        Dataset(path)[150:].column("number")
    assert Dataset(path)[201:].column("number").tolist() == list(range(201, COUNT))


@pytest.mark.parametrize("os_cache", [True, False])
def test_keys_are_read_together_without_visiting_each_sample(tmp_path, monkeypatch, os_cache):
    path, keys = tmp_path / "a.stoker", ["", "é", *map(str, range(28))]
    writer = DatasetWriter(path, {"data": BytesField()}, num_workers=1, progress=False, shard_size=300_000)
    writer.from_iterable([bytes(70_000 * (n % 3 == 0) + n) for n in range(30)], keys=keys)
    dataset, chosen = Dataset(path, os_cache=os_cache), [29, 3, 4, 3, 0, 17, 16]
    monkeypatch.setattr(dataset._storage, "verified_sample", None)
    assert len(writer.paths) > 1
    assert (list(dataset.keys), list(dataset[chosen].keys)) == (keys, [keys[n] for n in chosen])


@pytest.mark.parametrize("os_cache", [True, False])
def test_no_flipped_bit_gives_a_wrong_key(tmp_path, os_cache):
    path = write_columns(tmp_path / "a.stoker", ["text"], range(3), keyed=True)  # Each sample has 64 bytes.
    content, refused = path.read_bytes(), 0
    for place in range(64, 64 + 3 * (64 + 40)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :])
        try:
            assert list(Dataset(path, os_cache=os_cache).keys) == ["key 0", "key 1", "key 2"]
        except CorruptDatasetError:
            refused += 1
    assert refused == 3 * (2 * 16 + len("key 0") + 40)  # Two headers, the key and the row.


def test_columns_of_other_fields(tmp_path):
    fields = {
        "score": FloatField(),
        "fixed": NDArrayField(np.int16, (2, 3)),
        "free": NDArrayField(np.uint8, (None,)),
        "json": JSONField(),
        "bytes": BytesField(),
    }
    samples = [(n / 2, np.full((2, 3), n, np.int16), [n, n], [n, "a"], b"ab") for n in range(3)]
    dataset = Dataset(write(tmp_path / "a.stoker", fields, samples))
    np.testing.assert_array_equal(dataset.column("score"), np.array([0, 0.5, 1]), strict=True)
    np.testing.assert_array_equal(dataset.column("fixed"), np.stack([each[1] for each in samples]), strict=True)
    assert [each.tolist() for each in dataset.column("free")] == [[0, 0], [1, 1], [2, 2]]
    assert (dataset.column("json").shape, dataset.column("json")[2]) == ((3,), [2, "a"])
    assert dataset[:0].column("fixed").shape == (0, 2, 3)
    with pytest.raises(UsageError, match="no field 'scores'; the fields are 'score'"):
        dataset.column("scores")


@pytest.mark.parametrize(
    "index",
    [
        slice(10, 20),
        slice(None, None, -70),
        slice(5, 2),
        [],
        [7, 7, -1, 0],
        range(3),
        np.array([4], np.uint8),
        np.array([-1], np.int8),
        torch.tensor([9, 2]),
        np.where(np.arange(COUNT) > 290),
        np.arange(COUNT) % 50 == 1,
        torch.arange(COUNT) > 290,
    ],
    ids=lambda index: " ".join(repr(index).split())[:24],
)
def test_a_subset_takes_what_numpy_would(path, index):
    numbers = np.arange(COUNT)[np.asarray(index) if torch.is_tensor(index) else index]
    subset = Dataset(path)[index]
    assert indexed(subset) == expected(NAMES, numbers)
    assert [subset[n][1] for n in range(len(subset))] == subset.column("number").tolist() == numbers.tolist()
    assert list(subset.keys) == [f"key {n}" for n in numbers]
    if len(numbers):
        assert loaded(subset) == expected(NAMES, numbers)


def test_single_integers_of_any_kind_still_give_samples(path):
    dataset = Dataset(path)
    assert [dataset[index][1] for index in (np.int8(3), np.array(3), torch.tensor(3), torch.tensor([3]))] == [3] * 4


def test_a_subset_keeps_its_own_indices(path):
    indices = np.array([1, 2])
    subset = Dataset(path)[indices]
    indices[0] = 9
    assert subset[0][1] == 1


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([0, COUNT], "holds 300, which is out of range"),
        ([-COUNT - 1], "holds -301, which is out of range"),
        ([0.5, 1], "flat list of integers"),
        (np.zeros((2, 2), int), "flat list of integers"),
        (np.ones(3, bool), r"300 samples, but the mask has the shape \(3,\)"),
    ],
)
def test_wrong_indices_are_refused(path, index, message):
    with pytest.raises(UsageError, match=message):
        Dataset(path)[index]


def test_a_fields_name_is_not_an_index(path):
    with pytest.raises(TypeError, match=r"use column\('number'\)"):
        Dataset(path)["number"]


def test_a_subset_shares_its_datasets_files_and_a_loader_does_not(path):
    with Dataset(path) as dataset:
        dataset[:3].close()
        subset = dataset[3:5]
        assert subset[0][1] == 3
    with pytest.raises(UsageError, match="was closed"):
        subset[0]
    assert loaded(subset) == expected(NAMES, [3, 4])


def test_a_subset_of_a_file_that_was_replaced_is_refused(path):
    subset = Dataset(path)[:3]
    write_columns(path, NAMES, range(1, COUNT + 1))
    with pytest.raises(UsageError, match=r"a.stoker was replaced after a Dataset was made of it"):
        Loader(subset)


def test_a_subclass_that_changes_samples_is_kept_by_subsets_and_refused_by_loaders(path):
    class Doubled(Dataset):
        def __getitem__(self, index):
            found = super().__getitem__(index)
            return 2 * found[1] if isinstance(found, tuple) else found

    assert Doubled(path)[5:][1] == 12
    with pytest.raises(UsageError, match="Doubled has its own __getitem__, which would not be called"):
        Loader(Doubled(path))
