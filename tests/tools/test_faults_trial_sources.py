"""Sources as users have them: what a conversion would lose is reported, and refusals name the real cause."""

import base64

import numpy as np
import pytest
from support import encode
from support import sources as source_support
from support.sources import make_tar, pixels, png, put

from stoker import Dataset, DatasetWriter, StokerError
from stoker.fields import IntField

PETS = {"cat/1.png": png(0), "dog/1.png": png(1)}

convert = source_support.convert


def parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("pyarrow.parquet").write_table(pytest.importorskip("pyarrow").table(columns), path)
    return path


def test_columns_in_the_names_of_folders_are_reported_and_can_be_stored(convert, tmp_path):
    for number, label in enumerate(["cat", "big%20dog"]):
        parquet(tmp_path / f"in/label={label}/year={2020 + number}/0.parquet", image=[png(number)] * 2)
    plain = convert(tmp_path / "in")
    assert "--column label=text" in plain.err and "--column year=int" in plain.err and len(plain.dataset[0]) == 1
    kept = convert(tmp_path / "in", "--column", "label=text", "--column", "year=int")
    assert kept.dataset.classes == ["big dog", "cat"] and "warning" not in kept.err
    assert kept.column(1) == [0, 0, 1, 1] and kept.column(2) == [2021, 2021, 2020, 2020]
    assert convert(tmp_path / "in", "--label-column", "label").column(1) == [0, 0, 1, 1]


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_images_in_base64_are_reported_and_can_be_decoded(convert, tmp_path, prefix):
    table = parquet(tmp_path / "t.parquet", image=[prefix + base64.b64encode(png(3)).decode()])
    assert "--column image=image" in convert(table).err
    decoded = convert(table, "--column", "image=image")
    assert np.array_equal(decoded.column(0)[0], pixels(3)) and decoded.keys == ["t/0"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_masks_saved_as_jpeg_get_a_warning(convert, tmp_path, kind):
    put(tmp_path, {"images/1.png": png(0), f"masks/1.{kind}": encode(pixels(0)[..., :1] // 128 * 255, kind)})
    outcome = convert(tmp_path / "images", "--masks", tmp_path / "masks")
    assert outcome.code == 0 and ("masks saved as JPEG" in outcome.err) == (kind == "JPEG")


@pytest.mark.parametrize("name", ["NaN", "NULL", "#N/A", "none"])
def test_a_class_that_is_named_as_a_missing_value_gets_a_warning(convert, tmp_path, name):
    put(tmp_path, {**PETS, "t.csv": f"path,label\ncat/1.png,cat\ndog/1.png,{name}\n".encode()})
    assert ("marks a missing label" in convert(tmp_path / "t.csv").err) == (name != "none")


def test_shards_may_name_their_classes(convert, tmp_path):
    shard = make_tar(tmp_path / "a.tar", {"0.png": png(0), "0.cls": b"dog\n", "1.png": png(1), "1.cls": b"cat"})
    put(tmp_path, {"names": b"cat\ndog\n"})
    assert convert(shard, "--classes-from", tmp_path / "names").column(1) == [1, 0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!DOCTYPE html><html><title>Virus scan warning</title>", "a web page"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        (b"\xff\xff\xff\xff\x08\x01\0\0", "save it as Parquet"),
        (b"\x80\x02}q\0", "DatasetWriter"),
        (b"label,pixel0\n1,2\n", "DatasetWriter"),
        (b"path\n/content/drive/cat/1.png\n", "absolute paths"),
        (b"path\nD:\\data\\cat\\1.png\n", "absolute paths"),
    ],
)
def test_a_refusal_names_what_the_source_is(convert, tmp_path, content, words):
    assert convert(put(tmp_path, {"source": content}) / "source").failed(1, words)


def test_files_whose_classes_only_overlap_are_merged_as_advised(convert, tmp_path):
    first, second = put(tmp_path / "a", PETS), put(tmp_path / "b", {"dog/2.png": png(2), "fox/1.png": png(3)})
    assert convert(convert(first).path, convert(second).path).failed(2, "one list of all their class names")
    names = put(tmp_path, {"names": b"cat\ndog\nfox\n"}) / "names"
    parts = [convert(folder, "--classes-from", names).path for folder in (first, second)]
    assert convert(*parts).column(1) == [0, 1, 1, 2]


def test_shards_that_an_older_file_hides_get_a_warning(tmp_path):
    path, fields = tmp_path / "a.stoker", {"n": IntField()}
    DatasetWriter(path, fields, num_workers=1).from_iterable([(1,)])
    with pytest.warns(UserWarning, match="still opens the older file"):
        DatasetWriter(path, fields, num_workers=1, shard_size="1MB").from_iterable([(2,), (3,)])
    path.unlink()
    assert len(Dataset(path)) == 2


def test_a_dataset_in_place_of_a_path_is_told_the_way():
    with pytest.raises(StokerError, match="pass indices="):
        Dataset(pytest.importorskip("torch").utils.data.Subset([1, 2], [0]))
