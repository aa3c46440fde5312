"""Manifests, as people and spreadsheets save them, and Parquet."""

import datetime
import json
import math
import sys

import numpy as np
import pytest
from support import encode
from support import sources as source_support
from support.sources import make_zip, pixels, png, put

convert = source_support.convert

CLEAN = """\
path,label,age,weight,caption
img/a.png,dog,3,1.5,"A dog, sitting"
img/sub/b b.png,café,1200,1234.25,007
img/é.png,dog,-5,0.125,third
"""
TABS = CLEAN.replace(",", "\t").replace("dog\t sitting", "dog, sitting")
SEMICOLONS = TABS.replace("\t", ";")
RECORDS = [
    {"path": "img/a.png", "label": "dog", "age": 3, "weight": 1.5, "caption": "A dog, sitting"},
    {"path": "img/sub/b b.png", "label": "café", "age": 1200, "weight": 1234.25, "caption": "007"},
    {"path": "img/é.png", "label": "dog", "age": -5, "weight": 0.125, "caption": "third"},
]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def manifest(tmp_path):
    put(tmp_path, {record["path"]: png(number) for number, record in enumerate(RECORDS)})
    return lambda text: put(tmp_path, {"list": text if isinstance(text, bytes) else text.encode()}) / "list"


def test_a_manifest_round_trips_with_its_extra_columns(convert, manifest):
    result = convert(manifest(CLEAN))
    assert "image (image), label (int), age (int), weight (float), caption (text)" in result.out
    assert result.keys == [record["path"] for record in RECORDS] and result.dataset.classes == ["café", "dog"]
    assert np.array_equal(result.column(0), [pixels(number) for number in range(3)])
    assert [sample[1:] for sample in result.dataset] == [
        (1, 3, 1.5, "A dog, sitting"),
        (0, 1200, 1234.25, "007"),
        (1, -5, 0.125, "third"),
    ]


SAME = {
    "tabs": TABS,
    "semicolons": SEMICOLONS,
    "bars": TABS.replace("\t", "|"),
    "decimal commas": SEMICOLONS.replace("1.5", "1,5")
    .replace("1234.25", "1.234,25")
    .replace("0.1", "0,1")
    .replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200", '"1,200"').replace("1234.25", '"1,234.25"').replace("-5", "−5"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": TABS.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Pets, 2024\nFile,export.csv\n\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "header case": CLEAN.replace("path,label,age", "Image Path , LABEL,Age"),
    "unknown header": CLEAN.replace("path,", "where,"),
    "backslashes": CLEAN.replace("/", "\\").replace("img\\a", ".\\img\\a"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "index column": "," + CLEAN.replace("\nimg", "\n0,img"),
    "header again": CLEAN.replace("img/é", "path,label,age,weight,caption\nimg/é"),
    "jsonl": JSONL,
    "jsonl from windows": JSONL.replace("\n", "\r\n").replace("/", "\\\\").replace("label", "Label").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_of_saving_give_the_same_file(convert, manifest, name):
    expected, result = convert(manifest(CLEAN)), convert(manifest(SAME[name]))
    assert result.code == 0, result.err
    assert result.path.read_bytes() == expected.path.read_bytes()


REFUSED = {
    "missing file": (CLEAN.replace("a.png", "x.png"), ["line 2", "img/x.png", "--root"]),
    "total row": (CLEAN + "Total,,1198,,\n", ["line 5", "Total"]),
    "word among numbers": (CLEAN.replace("1200", "about 9"), ["line 3", "about 9", "--column age=text"]),
    "ambiguous mark": ("path;n\nimg/a.png;1.200\n", ["line 2", "1.200", "--decimal"]),
    "list or fraction": ('path,label\nimg/a.png,"1,2"\n', ["line 2", "1,2", "--decimal"]),
    "unquoted separator": (CLEAN.replace('"', ""), ["line 2", "6 values for 5 columns"]),
    "open quote": (CLEAN.replace('sitting"', "sitting"), ["line 2", "quotes"]),
    "no label": (CLEAN.replace("café", ""), ["line 3", "no label"]),
    "other encoding": (CLEAN.replace("é", "кошка").encode("cp1251"), ["line 3", "--encoding"]),
    "two image columns": ("left,right\nimg/a.png,img/a.png\n", ["'left', 'right'", "--image-column"]),
    "repeated column": ("path,n,N\nimg/a.png,1,2\n", ["more than one column", "'n'"]),
    "no header": ("img/a.png,1,2\n", ["header"]),
    "header only": ("path,label\n", ["no rows"]),
    "prose": ("Dear reader,\nhello.\n", ["manifest", "Dear reader"]),
    "url": ("path\nhttps://example.invalid/a.png\n", ["line 2", "URL"]),
    "json array": (json.dumps(RECORDS, indent=1), ["one object a line"]),
    "broken json": (JSONL[:-5], ["line 3", "not JSON"]),
    "deep json": ('{"path": "img/a.png", "x": ' + "[" * 5000 + "]" * 5000 + "}", ["line 1", "limit"]),
    "many columns": ("path" + "".join(f",c{n}" for n in range(5000)) + "\n", ["fields", "limit"]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_without_guessing_is_named(convert, manifest, name):
    text, words = REFUSED[name]
    assert convert(manifest(text)).failed(1, *words)


def test_a_spreadsheet_is_named(convert, tmp_path):
    assert convert(make_zip(tmp_path / "a.xlsx", {"xl/workbook.xml": b""})).failed(1, "CSV")


def test_flags_settle_what_is_ambiguous(convert, manifest, tmp_path):
    path = manifest("id;вид;n;skip\na;кошка;1.200;x\n".encode("cp1251"))
    flags = ["--encoding", "cp1251", "--root", tmp_path / "img", "--image-column", "ID", "--label-column", "вид"]
    result = convert(path, *flags, "--decimal", ",", "--column", "skip=drop")
    assert result.keys == ["a.png"] and result.dataset.classes == ["кошка"] and result.dataset[0][1:] == (0, 1200)
    assert convert(path, *flags, "--column", "n=text").dataset[0][2:] == ("1.200", "x")
    assert convert(path, *flags, "--column", "m=text").failed(2, "'m'", "'skip'")


@pytest.mark.parametrize("separator", [",", "\t", " ", ";"])
def test_a_list_needs_no_header_and_numbers_stay_labels(convert, manifest, separator):
    result = convert(manifest(f"img/sub/b b.png{separator}7\nimg/a.png{separator}2.0\n"))
    assert result.column(1) == [7, 2] and not result.dataset.classes


def test_numbers_are_checked_against_classes_from_or_matched_as_names(convert, manifest, tmp_path):
    path = manifest("path,label\nimg/a.png,2\nimg/a.png,10\n")
    put(tmp_path, {"words": b"ant\nbee\ncat\n", "digits": b"1\n10\n2\n"})
    assert convert(path, "--classes-from", tmp_path / "digits").column(1) == [2, 1]
    assert convert(path, "--classes-from", tmp_path / "words").failed(1, "line 3", "only 3 classes")


def test_gaps_codes_and_lookalike_classes_are_kept_and_reported(convert, manifest):
    text = "path,label,n,zip,ok\nimg/a.png,cat,1,01234,TRUE\nimg/a.png,Cat,n/a,98765,false\n"
    result = convert(manifest(text))
    assert result.dataset[0][1:] == (1, 1.0, "01234", 1) and math.isnan(result.dataset[1][2])
    assert "NaN" in result.err and "'Cat' and 'cat'" in result.err


def test_long_identifiers_and_quoted_numbers_stay_text(convert, manifest):
    rows = [{"path": "img/a.png", "id": 2**53 + 1, "n": "1.5"}, {"path": "img/a.png", "n": "2"}]
    result = convert(manifest("\n".join(map(json.dumps, rows))))
    assert result.dataset[0][1:] == (str(2**53 + 1), "1.5") and "--column n=float" in result.err


def test_a_label_column_of_another_name_is_pointed_out(convert, manifest):
    path = manifest("path,breed\nimg/a.png,pug\n")
    assert "If one of 'breed' has them, pass --label-column" in convert(path).err
    assert convert(path, "--label-column", "breed").dataset.classes == ["pug"]


def test_quotes_in_tab_separated_text_are_kept(convert, manifest):
    result = convert(manifest('path\tcaption\nimg/a.png\t"Hi" she said\nimg/a.png\t5" nail\n'))
    assert result.column(1) == ['"Hi" she said', '5" nail']


def test_skip_bad_lists_rows_and_keeps_the_classes_of_lost_files(convert, manifest):
    result = convert(manifest(CLEAN.replace("b b", "lost") + "Total,sum,1198,,\n"), "--skip-bad", "--shuffle")
    assert result.column(1) == [1, 1] and result.dataset.classes == ["café", "dog"]
    assert "line 3: there is no file" in result.err and "line 5" in result.err


def test_json_values_become_arrays_json_and_masks(convert, manifest, tmp_path):
    put(tmp_path, {"m.png": encode(pixels(5)[..., :1], "PNG")})
    rows = [
        {"file_name": "img/a.png", "mask": "m.png", "xy": [1, 2.5], "boxes": [[1, 2]], "tags": ["a"], "label": 0.5},
        {"file_name": "img/a.png", "mask": "m.png", "xy": [3, 4], "boxes": [], "label": 2},
    ]
    first, second = convert(manifest("\n".join(map(json.dumps, rows)))).dataset
    assert (first[1], first[5], second[5]) == (0.5, ["a"], None) and np.array_equal(first[2], pixels(5)[..., 0])
    assert (first[3].tolist(), first[4].tolist(), second[4].shape) == ([1, 2.5], [[1, 2]], (0, 2))


def parquet(path, names=None, **columns):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = arrow.table(columns, metadata={"huggingface": json.dumps(features)} if names else None)
    writer.write_table(table, path, row_group_size=2)
    return path


def images(numbers):
    return [{"bytes": png(number), "path": f"{number}.png" if number else None} for number in numbers]


def test_hugging_face_parquet_round_trips(convert, tmp_path):
    def part(name, numbers):
        return parquet(
            tmp_path / name,
            ["zebra", "ant"],
            note=[f"é{n}" for n in numbers],
            label=[n % 2 for n in numbers],
            img=images(numbers),
            annotation=[{"bytes": encode(pixels(n)[..., :1], "PNG"), "path": "m.png"} for n in numbers],
            vector=[np.full(3, n, np.float32) for n in numbers],
            objects=[{"ids": list(range(n + 1))} for n in numbers],
            count=[None if n == 4 else n for n in numbers],
            day=[datetime.date(2024, 1, n + 1) for n in numbers],
        )

    result = convert(part("a", [0, 1, 2]), part("b", [3, 4]), "--workers", 2)
    assert result.keys == ["a/0", "1.png", "2.png", "3.png", "4.png"] and result.dataset.classes == ["zebra", "ant"]
    for n, (image, label, note, mask, vector, objects, count, day) in enumerate(result.dataset):
        assert np.array_equal(image, pixels(n)) and np.array_equal(mask, pixels(n)[..., 0])
        assert (label, note, objects, day) == (n % 2, f"é{n}", {"ids": list(range(n + 1))}, f"2024-01-0{n + 1}")
        assert vector.dtype == np.float32 and vector.tolist() == [n] * 3
        assert math.isnan(count) if n == 4 else count == n


def test_parquet_labels_follow_classes_from(convert, tmp_path):
    put(tmp_path, {"names": b"ant\nbee\nzebra\n"})
    numbered = parquet(tmp_path / "a", ["zebra", "ant"], image=images([1, 2, 3]), label=[0, 1, -1])
    assert convert(numbered, "--classes-from", tmp_path / "names").column(1) == [2, 0, -1]
    named = parquet(tmp_path / "b", image=[png(1), png(2)], label=["zebra", "bee"])
    assert convert(named).column(1) == [1, 0]
    assert convert(named, "--classes-from", tmp_path / "names").column(1) == [2, 1]
    other = parquet(tmp_path / "c", ["ant", "zebra"], image=images([1]), label=[0])
    assert convert(numbered, other).failed(1, "classes differ")


def test_parquet_may_name_files(convert, manifest, tmp_path):
    result = convert(parquet(tmp_path / "a", file_name=["img/é.png"], label=[4]))
    assert result.keys == ["img/é.png"] and np.array_equal(result.column(0), [pixels(2)])


def test_bad_parquet_is_named(convert, tmp_path, monkeypatch):
    path = parquet(tmp_path / "a", image=[*images([1]), None, *images([3])], label=[0, 1, None])
    assert convert(path).failed(1, "row 1", "no image")
    assert convert(path, "--skip-bad").keys == ["1.png"]
    assert convert(path, parquet(tmp_path / "b", image=images([1]))).failed(1, "differ in their columns")
    path.write_bytes(path.read_bytes()[:-20])
    assert convert(path).failed(1, "cannot be read as Parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert convert(path).failed(1, "stoker[parquet]")


def table(folder, text):
    return put(folder, {"a.png": png(0), "b.png": png(1), "c.png": png(2), "t.csv": text.encode()}) / "t.csv"


def test_a_label_that_sounds_like_a_column_of_images_is_no_header(convert, tmp_path):
    result = convert(table(tmp_path, "image,label\na,sketch\nb,photo\nc,sketch\n"))
    assert result.keys == ["a.png", "b.png", "c.png"] and result.column(1) == [1, 0, 1]


def test_a_cell_may_be_long(convert, tmp_path):
    runs = " ".join(["12"] * 100_000)
    assert convert(table(tmp_path, f"path,label,runs\na.png,0,{runs}\n")).column(2) == [runs]


def test_a_column_without_a_name_is_reported_unless_it_is_an_index_or_empty(convert, tmp_path):
    assert "column 2 of" in convert(table(tmp_path, "path,,label\na.png,x,0\n")).err
    assert "warning" not in convert(table(tmp_path, ",path,,label\n0,a.png,,0\n")).err


def test_a_manifests_images_take_no_other_type(convert, tmp_path):
    assert convert(table(tmp_path, "path,label\na.png,0\n"), "--column", "path=bytes").failed(2, "'path'")


def test_numbers_that_may_be_names_or_positions_get_a_warning(convert, tmp_path):
    names = put(tmp_path, {"names": b"001\n002\n003\n"}) / "names"
    assert "positions" in convert(table(tmp_path, "path,label\na.png,1\nb.png,2\n"), "--classes-from", names).err


def test_parquet_labels_never_take_another_class_in_silence(convert, tmp_path):
    names = put(tmp_path, {"names": b"ant\nbee\nzebra\n"}) / "names"
    named = parquet(tmp_path / "a", ["zebra", "ant"], image=images([1, 2]), label=[0, 2])
    assert convert(named, "--classes-from", names).failed(1, "row 1", "only 2 classes")
    unnamed = parquet(tmp_path / "b", image=images([1]), label=[0])
    assert convert(named, unnamed, "--classes-from", names).failed(1, "no class names")


def test_parquet_columns_of_one_name_are_refused(convert, tmp_path):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    writer.write_table(arrow.table([[1], [2]], names=["x", "x"]), tmp_path / "a")
    assert convert(tmp_path / "a").failed(1, "more than one column named 'x'")


def test_a_parquet_column_of_files_may_be_kept_as_bytes(convert, tmp_path):
    path = parquet(tmp_path / "a", audio=[{"bytes": b"RIFF", "path": "a.wav"}])
    assert bytes(convert(path, "--column", "audio=bytes").column(0)[0]) == b"RIFF"


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_parquet_dictionary_cannot_get_round_the_limit_on_expansion(convert, tmp_path, store_schema):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    column = arrow.DictionaryArray.from_arrays([0] * 100, [bytes(1 << 20)])
    writer.write_table(arrow.table({"x": column}), tmp_path / "a", store_schema=store_schema)
    assert convert(tmp_path / "a").failed(1, "STOKER_MAX_ARCHIVE_EXPANSION")
