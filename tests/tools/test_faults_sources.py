"""Ordinary downloads are read, and a conversion names every file, column and label that it does not store."""

import base64
import gzip
import json

import numpy as np
import pytest
from support import encode, picture
from support import sources as source_support
from support.sources import make_tar, make_zip, pixels, png, put

from stoker import Loader
from stoker.tools.dump_dataset import main as dump_dataset

convert = source_support.convert


def parquet(path, features=None, **columns):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    writer.write_table(arrow.table(columns, metadata=metadata), path)
    return path


def files(*contents):
    return [{"bytes": data, "path": None} for data in contents]


def table(folder, text, name="t.csv"):
    return put(folder, {"a.png": png(0), "b.png": png(1), "c.png": png(2), name: text.encode()}) / name


def label_batch(result):
    return next(iter(Loader(result.path, 3, num_workers=1, pipelines={"image": None})))[0].tolist()


def lists(result, number=1):
    return [labels.tolist() for labels in result.column(number)]


WEATHER = {"_type": "ClassLabel", "names": ["sun", "fog", "rain"]}


@pytest.mark.parametrize(
    ("name", "feature"),
    [("labels", {"_type": "List", "feature": WEATHER}), ("labels", [WEATHER]), ("tags", {"feature": WEATHER})],
)
def test_parquet_lists_of_classes_keep_their_names_and_give_multi_hot_batches(convert, tmp_path, name, feature):
    columns = {"image": files(png(0), png(1), png(2)), name: [[1], [1, 2], []]}
    result = convert(parquet(tmp_path / "a", {name: feature}, **columns))
    assert result.dataset.classes == WEATHER["names"] and lists(result) == [[1], [1, 2], []]
    assert label_batch(result) == [[0, 1, 0], [0, 1, 1], [0, 0, 0]]


def test_lists_of_classes_follow_classes_from_and_tags_of_words_stay_sequences(convert, tmp_path):
    features, names = {"labels": [WEATHER]}, put(tmp_path, {"names": b"rain\nsnow\nsun\nfog\n"}) / "names"
    sets = parquet(tmp_path / "a", features, image=files(png(0)), labels=[[0, 2]])
    assert lists(convert(sets, "--classes-from", names)) == [[2, 0]]
    words = convert(parquet(tmp_path / "b", features, labels=[[1, 1, 0]]))
    assert lists(words, 0) == [[1, 1, 0]] and words.dataset.metadata["class_names"] == {"labels": WEATHER["names"]}


@pytest.mark.parametrize(
    ("cells", "separator", "quoted"),
    [
        (["fog", "rain", "fog rain"], " ", "' '"),
        (["fog", "rain", "fog|rain"], "|", "'|'"),
        (["fog", "rain", '"fog, rain"'], ",", ","),
        (["['fog']", "['rain']", "\"['fog', 'rain']\""], ",", ","),
    ],
)
def test_several_labels_in_a_cell_get_a_warning_and_a_flag(convert, tmp_path, cells, separator, quoted):
    path = table(tmp_path, "path,label\n" + "".join(f"{n}.png,{cell}\n" for n, cell in zip("abc", cells, strict=True)))
    plain = convert(path)
    assert len(plain.dataset.classes) == 3 and f"--label-separator {quoted}" in plain.err
    result = convert(path, "--label-separator", separator)
    assert result.dataset.classes == ["fog", "rain"] and label_batch(result) == [[1, 0], [0, 1], [1, 1]]


def test_numbers_empty_cells_and_json_lists_are_multi_label_too(convert, tmp_path):
    numbers = table(tmp_path, "path,target\na.png,16 0\nb.png,\nc.png,2 2\n")
    assert lists(convert(numbers, "--label-separator", " ")) == [[16, 0], [], [2]]
    rows = table(tmp_path, '{"path": "a.png", "labels": ["b", "a"]}\n{"path": "b.png", "labels": ["b"]}\n', "t.jsonl")
    assert "--column labels=multilabel" in convert(rows).err
    assert lists(convert(rows, "--column", "labels=multilabel")) == [[1, 0], [1]]
    breeds = table(tmp_path, "path,label\na.png,golden retriever\nb.png,labrador retriever\nc.png,pug\n")
    assert "warning" not in convert(breeds).err


def test_dump_dataset_names_a_samples_labels(convert, tmp_path, capsys):
    path = convert(table(tmp_path, "path,label,n\na.png,fog rain,0\nb.png,,1\n"), "--label-separator", " ").path
    assert dump_dataset([path, "--sample", "0", "--preview", tmp_path / "a.jpg", "--export", tmp_path / "out"]) == 0
    assert "(fog, rain)" in capsys.readouterr().out


def test_parquet_columns_are_typed_by_their_feature_and_then_by_whole_words(convert, tmp_path):
    gray, sound = encode(pixels(1)[..., :1], "PNG"), b"RIFF\0\0\0\0WAVEfmt "
    columns = dict.fromkeys(["image", "masked_image", "unlabeled_image"], files(png(0)))
    columns |= dict.fromkeys(["segMap", "instance_masks"], files(gray)) | dict.fromkeys(["audio", "clip"], files(sound))
    result = convert(parquet(tmp_path / "a", {"audio": {"_type": "Audio"}}, **columns))
    kinds = "masked_image (image), unlabeled_image (image), segMap (mask), instance_masks (mask), audio (bytes), clip"
    assert f"{kinds} (bytes)" in result.out and bytes(result.column(5)[0]) == sound


def test_parquet_lists_of_images_are_read(convert, tmp_path):
    even = convert(parquet(tmp_path / "a", images=[files(png(0), png(1)), files(png(2), png(3))]))
    assert np.array_equal(list(even.dataset), [[pixels(0), pixels(1)], [pixels(2), pixels(3)]])
    uneven = convert(parquet(tmp_path / "b", images=[files(png(0), png(1)), files(png(2)), None], text=list("abc")))
    assert uneven.column(2) == [2, 1, 0] and uneven.column(3) == list("abc") and "'images_count'" in uneven.err
    assert np.array_equal(uneven.column(0)[1], pixels(2)) and np.array_equal(uneven.column(1)[0], pixels(1))


def test_bytes_nested_in_a_parquet_column_are_kept(convert, tmp_path):
    result = convert(parquet(tmp_path / "a", turns=[[{"say": "hi", "sound": b"\xff\0"}]]))
    assert base64.b64decode(result.column(0)[0][0]["sound"]) == b"\xff\0" and "Base64" in result.err


TINY_IMAGENET = {"images/v0.JPEG": png(0), "images/v1.JPEG": png(1)}
TINY_IMAGENET["val_annotations.txt"] = b"v0.JPEG\tn02\t0\t32\t44\t62\nv1.JPEG\tn01\t52\t55\t57\t59\n"


def test_one_class_for_all_samples_gets_a_warning_that_names_the_table(convert, tmp_path):
    lines = convert(put(tmp_path / "val", TINY_IMAGENET), "--quiet").err.splitlines()
    assert any("one class 'images'" in line and "val_annotations.txt" in line for line in lines)
    assert "val_annotations.txt" in convert(make_zip(tmp_path / "val.zip", TINY_IMAGENET), "--quiet").err
    assert "one label 7" in convert(table(tmp_path, "path,label\na.png,7\nb.png,7\n")).err


@pytest.mark.parametrize("separator", ["\t", ",", " "])
@pytest.mark.parametrize(
    ("rows", "first"),
    [
        (["a.png n2 0 32 44 62", "b.png n1 5 5 7 9"], 1),
        (["a.png 0 32 44 62 n2", "b.png 5 5 7 9 n1"], 1),
        (["a.png 3 0 32 44 62", "b.png 4 5 5 7 9"], 3),
    ],
)
def test_a_table_without_a_header_is_read(convert, tmp_path, separator, rows, first):
    result = convert(table(tmp_path, "\n".join(rows).replace(" ", separator)))
    assert result.keys == ["a.png", "b.png"] and result.dataset[0][1:] == (first, 0, 32, 44, 62)


def test_numbered_class_folders_keep_torchvisions_labels_with_a_warning(convert, tmp_path):
    folder = put(tmp_path / "in", {f"{number}/a.png": png(number) for number in range(12)})
    plain, numeric = convert(folder), convert(folder, "--numeric-labels")
    assert plain.dataset.classes[2] == "10" and "'10' gets the label 2" in plain.err and "--numeric-labels" in plain.err
    assert numeric.column(1) == [int(key.partition("/")[0]) for key in numeric.keys] and "warning" not in numeric.err
    gaps = convert(put(tmp_path / "gaps", {"01/a.png": png(0), "3/a.png": png(0)}), "--numeric-labels")
    assert gaps.column(1) == [1, 3] and gaps.dataset.classes == ["0", "01", "2", "3"]


PACKERS = {"folder": put, "zip": make_zip, "tgz": lambda path, members: make_tar(path, members, "gz")}


@pytest.mark.parametrize("kind", PACKERS)
def test_sidecars_are_named_and_then_stored(convert, tmp_path, kind):
    members = {"cat/": b"", "cat/1.png": png(0), "cat/1.txt": "é\r\n".encode("utf-16"), "cat/1.json": b'{"a": 1}'}
    members |= {"dog/": b"", "dog/v.2.png": png(1), "dog/v.2.png.txt": b"two\nlines\n", "dog/notes.txt": b"hello"}
    source = PACKERS[kind](tmp_path / "in", members)
    plain = convert(source, "--quiet")
    assert len(plain.dataset[0]) == 2 and "cat/1.txt" in plain.err and "cat/1.json" in plain.err
    assert "--sidecars" in plain.err
    result = convert(source, "--sidecars", "--workers", 2)
    assert [sample[1:] for sample in result.dataset] == [(0, {"a": 1}, "é"), (1, None, "two\nlines")]
    assert "without a .json file" in result.err and "dog/notes.txt" in result.out


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,caption,label\nb.png,Bee,y\na.png,Ay,x\ngone.png,Gone,x\n"),
        (
            "metadata.jsonl",
            '{"file_name": "./b.png", "caption": "Bee", "label": "y"}\n{"file_name": "a.png", "caption": "Ay", '
            '"label": "x"}\n{"file_name": "gone.png", "caption": "Gone", "label": "x"}\n',
        ),
    ],
    ids=["csv", "jsonl"],
)
def test_a_table_of_metadata_is_named_and_then_stored(convert, tmp_path, kind, name, text):
    source = PACKERS[kind](tmp_path / "in", {"d/a.png": png(0), "d/b.png": png(1), f"d/{name}": text.encode()})
    warning = convert(source, "--quiet").err
    assert name in warning and "--sidecars" in warning
    result = convert(source, "--sidecars")
    assert [sample[1:] for sample in result.dataset] == [(0, "Ay"), (1, "Bee")]
    assert result.dataset.classes == ["x", "y"] and "gone.png" in result.err


def test_metadata_in_each_class_folder_joins_the_folders_labels(convert, tmp_path):
    members = {"cat/1.png": png(0), "cat/2.png": png(1), "cat/metadata.csv": b"file_name,text\n2.png,c\n"}
    members |= {"dog/1.png": png(2), "dog/metadata.csv": b"file_name,text\n1.png,d\n"}
    result = convert(put(tmp_path / "in", members), "--sidecars")
    assert [sample[1:] for sample in result.dataset] == [(0, ""), (0, "c"), (1, "d")] and "cat/1.png" in result.err


def class_tars(folder, names=("n01440764", "n01443537"), compression=""):
    folder.mkdir()
    members = [{f"{name}_{n}.JPEG": png(2 * label + n) for n in (1, 0)} for label, name in enumerate(names)]
    return [make_tar(folder / f"{name}.tar", each, compression) for name, each in zip(names, members, strict=True)]


@pytest.mark.parametrize(("outer", "inner"), [("", ""), ("gz", ""), ("", "gz"), ("xz", "gz")])
def test_a_tar_of_tars_takes_its_classes_from_their_names(convert, tmp_path, outer, inner):
    members = {path.name: path.read_bytes() for path in class_tars(tmp_path / "tars", compression=inner)[::-1]}
    result = convert(make_tar(tmp_path / "train.tar", members, outer), "--workers", 2)
    assert result.dataset.classes == ["n01440764", "n01443537"] and result.column(1) == [0, 0, 1, 1]
    assert np.array_equal(result.column(0), [pixels(number) for number in range(4)])
    members["n01440764.tar"] = members["n01440764.tar"][:200]
    assert convert(make_tar(tmp_path / "cut.tar", members, outer)).failed(1, "n01440764.tar", "cut short")


def test_imagenets_inner_tars_are_classes_and_others_get_the_flag(convert, tmp_path):
    assert convert(*class_tars(tmp_path / "a")).column(1) == convert(tmp_path / "a").column(1) == [0, 0, 1, 1]
    others = class_tars(tmp_path / "b", ("dog", "cat"))
    plain = convert(*others)
    assert len(plain.dataset[0]) == 1 and "--class-per-source" in plain.err
    assert convert(*others, "--class-per-source").column(1) == [1, 1, 0, 0]


def shard(numbers):
    return [member for n in numbers for member in ((f"{n:09}.png", png(n)), (f"{n:09}.txt", b"caption %d" % n))]


def test_img2datasets_folder_is_read_with_an_empty_first_shard(convert, tmp_path):
    folder = put(tmp_path / "in", {"00000_stats.json": b"{}", "00000.parquet": b"PAR1"})
    for number, members in enumerate([[], shard([0, 1]), shard([2])]):
        make_tar(folder / f"{number:05}.tar", members)
    result = convert(folder)
    assert result.column(1) == ["caption 0", "caption 1", "caption 2"] and "00000.parquet" in result.out
    assert convert(folder / "0000{0,2,1}.tar").column(1) == ["caption 2", "caption 0", "caption 1"]


def test_a_folder_of_parquet_files_is_read_unless_it_mixes_splits(convert, tmp_path):
    folder = put(tmp_path / "repo", {"README.md": b"hello", "data/": b""})
    for name in ("train-0", "train-1"):
        parquet(folder / f"data/{name}.parquet", image=files(png(0)))
    assert len(convert(folder).dataset) == 2
    parquet(folder / "data/test-0.parquet", image=files(png(0)))
    assert convert(folder).failed(2, "'test', 'train'", "train-*.parquet' train.stoker")


def test_compressed_members_are_unpacked_and_rare_ones_can_be_kept(convert, tmp_path):
    members = [m for n in range(3) for m in ((f"{n}.png", png(n)), (f"{n}.json.gz", gzip.compress(b"[%d]" % n)))]
    path = make_tar(tmp_path / "a.tar", [*members, ("2.txt", b"rare")])
    result = convert(path)
    assert result.column(1) == [[0], [1], [2]] and "--column text=text" in result.err
    assert convert(path, "--column", "text=text").column(2) == ["", "", "rare"]


@pytest.mark.parametrize(
    "stems", [[f"31.0{n}" for n in range(1, 7)], ["a.b", "c.d.e", "f.g"], ["1.1", "1.2", "2.1", "2.2"]]
)
def test_dots_in_the_names_of_members_do_not_join_samples(convert, tmp_path, stems):
    members = [m for n, stem in enumerate(stems) for m in ((f"{stem}.png", png(n)), (f"{stem}.txt", stem.encode()))]
    result = convert(make_tar(tmp_path / "a.tar", members), "--webdataset")
    assert result.keys == [f"{stem}.png" for stem in stems] and result.column(1) == stems


def test_numbered_views_of_one_sample_stay_together_with_a_word_about_the_dots(convert, tmp_path):
    members = [m for n in range(3) for m in ((f"{n}.0.png", png(0)), (f"{n}.1.png", png(1)), (f"{n}.cls", b"%d" % n))]
    result = convert(make_tar(tmp_path / "a.tar", members))
    assert result.column(0) == [0, 1, 2] and "first dot" in result.err


COCO = {"info": {}, "images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}


@pytest.mark.parametrize("indent", [None, 2])
def test_cocos_json_in_a_folder_is_called_by_its_name(convert, tmp_path, indent):
    path = table(tmp_path / "in", json.dumps(COCO, indent=indent), "instances.json")
    assert convert(path).keys == ["a.png"]
    assert "COCO" in convert(tmp_path / "in").err


@pytest.mark.parametrize("inner", ["", "train/"])
def test_a_yolo_folder_is_not_taken_for_masks_and_its_labels_can_be_kept(convert, tmp_path, inner):
    members = {f"images/{inner}a.png": png(0), f"images/{inner}b.png": png(1), f"labels/{inner}a.txt": b"0 .5 .5 1 1\n"}
    warnings = convert(put(tmp_path / "in", members)).err
    assert "YOLO" in warnings and "--masks" not in warnings and "--sidecars" in warnings
    assert convert(tmp_path / "in", "--sidecars").column(2) == ["0 .5 .5 1 1", ""]


def test_a_git_lfs_pointer_is_called_by_its_name(convert, tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
    put(tmp_path, {"repo/a.parquet": pointer, "photos/a.jpg": pointer})
    for source in ("repo/a.parquet", "repo", "photos"):
        result = convert(tmp_path / source)
        assert result.failed(1, "git lfs pull") and "header" not in result.err


def test_skip_bad_is_not_advised_when_every_row_fails(convert, tmp_path):
    colours = files(*(encode(picture(6, 8, n), "PNG") for n in range(3)))
    sources = {
        "--column mask=drop": parquet(tmp_path / "a", image=colours, mask=colours),
        "--column label=drop": table(tmp_path, "path,label\na.png,\nb.png,\n"),
        "--column label=bytes": make_tar(tmp_path / "a.tar", {"1.cls": b"cat", "1.png": png(0)}),
        "--root": table(tmp_path, "path\nx/a.png\nx/b.png\n", "u.csv"),
    }
    for advice, source in sources.items():
        result = convert(source)
        assert result.failed(1, advice) and "--skip-bad" not in result.err
        assert convert(source, "--skip-bad").failed(1)
    assert convert(table(tmp_path, "path,label\na.png,\nb.png,1\n")).failed(1, "line 2", "--skip-bad")


@pytest.mark.parametrize("label", ["\x1b[32mdog\x1b[0m", "<b>dog</b>&nbsp;"])
def test_markup_around_a_label_is_pointed_out(convert, tmp_path, label):
    assert "spell them alike" in convert(table(tmp_path, f"path,label\na.png,dog\nb.png,{label}\n")).err


def test_a_second_column_of_images_is_pointed_out(convert, tmp_path):
    path = table(tmp_path, "path,depth\na.png,b.png\n")
    assert "--column depth=image" in convert(path).err
    assert np.array_equal(convert(path, "--column", "depth=array").column(1), [pixels(1)])
