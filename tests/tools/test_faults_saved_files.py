"""Tables, archives and paths as people save and type them: what is changed or left out gets a word."""

import json
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pytest
from advice_cases import japanese_zip
from support import sources as source_support
from support.sources import make_tar, png, put

from stoker import BadSampleError, Dataset, DatasetWriter
from stoker.fields import ImageField, IntField
from stoker.tools import dump_dataset

convert = source_support.convert

IMAGES = [{"bytes": png(number), "path": None} for number in range(2)]


@pytest.fixture
def table(tmp_path):
    return lambda text, name="t.csv": put(tmp_path, {"a.png": png(0), "b.png": png(1), name: text.encode()}) / name


@pytest.fixture
def parquet(tmp_path):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def make(features=None, **columns):
        metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
        writer.write_table(arrow.table({"image": IMAGES} | columns, metadata=metadata), tmp_path / "t.parquet")
        return tmp_path / "t.parquet"

    return make


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a.pgn,cat\nb.png,dog\n", "line 1 is taken for the header"),
        ("a,dog\nb.png,dog\n", "line 1 is taken for the header"),
        ("pic,label\n,cat\nb.png,dog\n", "line 1 is taken for a title"),
        (",path\ncat,a.png\ndog,b.png\n", "column 1 of"),
        ("path,label\na.png,NA\nb.png,dog\n", "'NA' becomes a class"),
        ("path,label\na.png,#REF!\nb.png,dog\n", "'#REF!' becomes a class"),
        ("a.png\tA cat sits here\nb.png\tA dog runs there\n", "If these are captions"),
        ('{"path": "a.png", "c": NaN}\n' + '{"path": "b.png", "c": "x"}\n' * 2, "as the text 'NaN'"),
    ],
)
def test_what_a_table_loses_gets_a_warning(convert, table, text, words):
    outcome = convert(table(text))
    assert outcome.code == 0 and words in outcome.err


@pytest.mark.parametrize(
    "text",
    [
        "path,label\r\na.png,0\r\nb.png,1\r\n\x1a",
        "path,label\na.png,0\nb.png,1\n\0\0\0",
        "| path | label |\n|:--|---|\n| a.png | 0 |\n| b.png | 1 |\n",
        ',path,label,caption\n0,a.png,00,"two\nlines"\n7,b.png,1.0,one\n',
    ],
)
def test_what_only_surrounds_the_rows_gets_none(convert, table, text):
    outcome = convert(table(text), "--quiet")
    assert (outcome.column(1), outcome.err) == ([0, 1], "")


@pytest.mark.parametrize("cells", [("+4912345678", "+3312345678"), ("1E5", "2e3"), (str(2**60 + 1), "0.5")])
def test_codes_that_are_read_as_numbers_can_be_kept(convert, table, cells):
    path = table("path,label,code\na.png,0,{}\nb.png,1,{}\n".format(*cells))
    assert "--column code=text" in convert(path).err
    assert convert(path, "--column", "code=text").column(2) == list(cells)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a.png": "cat", "b.png": "dog"}', "does not name its columns"),
        ('[["a.png", 1]]', "does not name its columns"),
        ('{"images": ["a.png", "b.png"], "text": "x"}', "inside the lists or objects of 'images'"),
        ('{"image": {"path": "a.png"}}', "inside the lists or objects of 'image'"),
        ("path,label,weight\na.png,cat\n", "An empty value needs its ','"),
    ],
)
def test_a_table_of_another_form_is_refused_with_the_cause(convert, table, text, words):
    assert convert(table(text)).failed(1, words)


def test_a_second_table_with_another_header_is_not_skipped_row_by_row(convert, table):
    tables = table("path,label\na.png,x\n"), table("file,class\nb.png,y\n", "u.csv")
    assert convert(*tables, "--skip-bad").failed(1, "u.csv has no column 'path'")


def test_two_classes_of_one_name_keep_their_labels(convert, parquet, tmp_path):
    def cranes(*names):
        return parquet({"label": {"_type": "ClassLabel", "names": names}}, label=[0, 2])

    train = convert(cranes("crane", "owl", "crane")).path
    assert convert(tmp_path / "t.parquet", "--classes-from", train).column(1) == [0, 2]
    assert convert(cranes("owl", "crane", "crane"), "--classes-from", train).failed(1, "'crane' could be either")


def test_names_of_labels_inside_objects_are_kept(convert, parquet):
    features = {"objects": {"_type": "Sequence", "feature": {"category": {"_type": "ClassLabel", "names": ["a", "b"]}}}}
    outcome = convert(parquet(features, objects=[{"category": [1]}] * 2))
    assert outcome.dataset.metadata["class_names"] == {"objects": {"category": ["a", "b"]}}


def test_what_parquet_columns_lose_gets_a_warning(convert, parquet, tmp_path):
    put(tmp_path, {"a.png": png(0)})
    tensors = pytest.importorskip("pyarrow").FixedShapeTensorArray.from_numpy_ndarray(np.zeros((2, 3, 4)))
    path = parquet(id=[Decimal(10**20 + 1)] * 2, edge=["a.png"] * 2, grid=tensors, **{"": [1, 2]})
    warnings = convert(path).err
    assert all(words in warnings for words in ("--column id=text", "--column edge=image", "shape (3, 4)"))
    sample = convert(path, "--column", "id=text", "--column", "edge=image").dataset[0]
    assert (sample[1], sample[2].shape, sample[4]) == (str(10**20 + 1), (6, 8, 3), 1)
    assert convert(parquet(second=[IMAGES[0], None])).failed(1, "row 1", "column 'second'")


def test_a_shards_arrays_get_the_dtype_that_holds_them_all(convert, tmp_path):
    members = {}
    for number, values in enumerate([np.ones(2, np.float32), np.ones(2) / 3]):
        np.save(tmp_path / "a.npy", values)
        members |= {f"{number}.png": png(0), f"{number}.npy": (tmp_path / "a.npy").read_bytes()}
    assert np.array_equal(convert(make_tar(tmp_path / "t.tar", members)).column(1), [[1, 1], [1 / 3, 1 / 3]])


def test_a_zips_names_are_read_in_the_code_page_that_is_named(convert, tmp_path):
    japanese_zip(path := tmp_path / "t.zip")
    assert convert(path, "--encoding", "cp932").keys == ["猫/1.png", "表/1.png"]


def test_images_that_cannot_be_read_are_not_called_other_files(convert, tmp_path):
    warnings = convert(put(tmp_path / "in", {"a.png": png(0), "b.CR2": b"II*\0", ".c.png.icloud": b"x"}), "--quiet").err
    assert "not read: 1, b.CR2" in warnings and "iCloud" in warnings


def test_a_forgotten_output_or_an_empty_name_harms_nothing(convert, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = table("path\na.png\n")
    assert convert(path, "--overwrite", output=tmp_path / "a.png").code == 2
    assert (tmp_path / "a.png").read_bytes() == png(0)
    assert convert("").failed(2, "is empty")


def test_an_export_of_several_labels_converts_back(convert, table, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    first = convert(table("path,label\na.png,x y\nb.png,y\n"), "--label-separator", " ")
    assert dump_dataset.main([str(first.path), "--export=~/out"]) == 0
    again = convert("out/samples.jsonl", "--column=label=multilabel", "--classes-from=~/out/classes.json")
    assert [list(labels) for labels in again.column(1)] == [[0, 1], [1]]
    assert again.dataset.classes == ["x", "y"] and "warning" not in again.err


def test_the_writer_heeds_the_names_and_numbers_that_it_is_given(tmp_path):
    path, row = tmp_path / "a.stoker", namedtuple("Row", "b a")(1, 0)
    writer = DatasetWriter(path, {"a": IntField(), "b": IntField()}, classes={"dog": 1, "cat": 0}, num_workers=1)
    with pytest.warns(UserWarning, match="_asdict"):
        writer.from_iterable([row])
    assert Dataset(path).classes == ["cat", "dog"]


def test_an_image_too_long_for_jpeg_is_told_the_limit(tmp_path):
    writer = DatasetWriter(tmp_path / "a.stoker", {"image": ImageField("jpeg")}, num_workers=1)
    with pytest.raises(BadSampleError, match="at most 65,500"):
        writer.from_iterable([(np.zeros((1, 65_501, 3), np.uint8),)])


@pytest.mark.parametrize("lists", [([2**63 + 1, 5], [1, 2]), ([2**53 + 1, 5], [0.5, 2])])
def test_long_integers_in_lists_are_not_rounded(convert, table, lists):
    rows = (json.dumps({"path": path, "ids": ids}) for path, ids in zip(("a.png", "b.png"), lists, strict=True))
    outcome = convert(table("\n".join(rows), "t.jsonl"))
    assert outcome.column(-1) == list(lists)


def test_a_mistyped_deep_field_of_a_stoker_file_is_told_the_fields(convert, tmp_path):
    DatasetWriter(tmp_path / "old.stoker", {"scan": ImageField()}, num_workers=1).from_iterable([(png(0),)])
    assert convert(tmp_path / "old.stoker", "--column", "image=deep").failed(2, "has only 'scan'")
