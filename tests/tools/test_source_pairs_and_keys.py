"""`--pair NAME=FOLDER`, and `--column NAME=columns`."""

import json

import numpy as np
import pytest
from support import encode
from support import sources as source_support
from support.annotated import photo, turned_photo, values_of
from support.sources import make_tar, make_zip, pixels, png, put

convert = source_support.convert


def images(names, scale=1):
    return {name: png(number, 6 * scale, 8 * scale) for number, name in enumerate(names)}


@pytest.mark.parametrize(
    ("low", "high"),
    [
        (["0001x4.png", "0002x4.png"], ["0001.png", "0002.png"]),
        (["X4/0001x4m.png", "X4/0002x4m.png"], ["0001.png", "0002.png"]),
        (["babyx4.png", "boxx4.png"], ["baby.png", "box.png"]),
        (["img_1_LR.png", "img_10_LR.png"], ["img_1_HR.tif", "img_10_HR.tif"]),
        (["a/rgb_7.jpg", "b/rgb_7.jpg"], ["a/sync_depth_7.png", "b/sync_depth_7.png"]),
        (
            ["ulm/ulm_0_leftImg8bit.png", "bonn/bonn_0_leftImg8bit.png"],
            ["ulm/ulm_0_disparity.png", "bonn/bonn_0_disparity.png"],
        ),
        (["cafe\u0301.png", "b.png"], ["s/caf\xe9.png", "t/b.png"]),
    ],
)
def test_pairs_are_found_by_their_names(convert, tmp_path, low, high):
    put(tmp_path / "high", images(high, 4))
    result = convert(put(tmp_path / "low", images(low)), "--pair", f"high={tmp_path / 'high'}")
    for key, image in zip(result.keys, values_of(result, "high"), strict=True):
        assert np.array_equal(image, pixels(low.index(key), 24, 32))
    assert len(result.keys) == 2 and result.dataset.metadata["pair_scales"] == {"high": 4}


def test_pairs_from_archives_and_from_a_folder_within_the_source(convert, tmp_path):
    low, high = images(["1.png", "2.png"]), images(["1.png", "2.png"], 2)
    folder = put(tmp_path / "in", high | {f"small/{name}": data for name, data in low.items()})
    plain = convert(folder, "--pair", f"low={folder / 'small'}")
    assert list(plain.dataset.fields) == ["image", "low"] and plain.dataset.metadata["pair_scales"] == {"low": 0.5}
    packed = convert(make_zip(tmp_path / "z", high), "--pair", f"low={make_tar(tmp_path / 't', low, 'gz')}")
    assert packed.path.read_bytes() == plain.path.read_bytes()


def test_a_quarter_turn_that_makes_a_pair_fit_was_meant(convert, tmp_path):
    put(tmp_path, {"a/1.jpg": turned_photo(6), "upright/1.png": png(0, 40, 20), "flat/1.png": photo()})
    assert "warning" not in convert(tmp_path / "a", "--pair", f"b={tmp_path / 'upright'}").err
    assert convert(tmp_path / "a", "--pair", f"b={tmp_path / 'flat'}").failed(1, "1.jpg", "--no-orientation")


def test_depth_keeps_its_16_bits(convert, tmp_path):
    depth = np.arange(48, dtype=np.uint16).reshape(6, 8, 1) * 1000
    put(tmp_path, {"rgb/1.png": png(0), "depth/1.png": encode(depth, "PNG")})
    arguments = tmp_path / "rgb", "--pair", f"depth={tmp_path / 'depth'}"
    assert "--column depth=deep" in convert(*arguments).err
    assert np.array_equal(values_of(convert(*arguments, "--column", "depth=deep"), "depth"), [depth])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"2.png": png(0, 25, 32)}, ["2x4.png: it is 8x6", "2.png is 32x25", "factor of exactly 4", "to 32x24"]),
        ({"2.png": png(0, 12, 16)}, ["2x4.png", "is 16x12", "to 32x24"]),
        ({"2.png": None, "9.png": png(0)}, ["2x4.png", "has no image with its name"]),
        ({"2.jpg": png(0)}, ["'2.jpg', '2.png' could go with '2x4.png'"]),
        ({"2.png": b"junk"}, ["2x4.png", "field 'high'", "not an image"]),
    ],
)
def test_a_pair_that_does_not_fit_is_named_and_can_be_skipped(convert, tmp_path, changes, words):
    high = images(["1.png", "2.png", "3.png"], 4) | changes
    put(tmp_path / "high", {name: data for name, data in high.items() if data})
    arguments = put(tmp_path / "low", images(["1x4.png", "2x4.png", "3x4.png"])), "--pair", f"high={tmp_path / 'high'}"
    assert convert(*arguments).failed(1, *words, "--skip-bad")
    result = convert(*arguments, "--skip-bad")
    assert result.keys == ["1x4.png", "3x4.png"] and ("9.png" not in changes or "no sample, and" in result.err)


@pytest.mark.parametrize(("low", "high"), [(["cat.png"], ["dog.png"]), (["1.png", "2.png"], ["3.png", "4.png"])])
def test_unrelated_names_are_not_paired(convert, tmp_path, low, high):
    arguments = put(tmp_path / "a", images(low)), "--pair", f"b={put(tmp_path / 'b', images(high))}"
    assert convert(*arguments).failed(1, low[0], high[0])


RECORDS = [
    {"Score": 1, "url": "007", "label": "dog", "size": [6, 8], "exif": {"a": 1}, "nsfw": False},
    {"Score": 0.5, "url": None, "label": "cat", "size": [6, 9], "exif": None, "nsfw": True, "late": 3},
]


def with_json(records):
    pairs = [((f"{n}.json", json.dumps(record).encode()), (f"{n}.png", png(n))) for n, record in enumerate(records)]
    return dict(member for pair in pairs for member in pair)


@pytest.mark.parametrize("kind", ["shard", "sidecars", "manifest"])
def test_the_keys_of_json_become_columns(convert, tmp_path, kind):
    rows = "".join(json.dumps({"path": f"{n}.png", "json": record}) + "\n" for n, record in enumerate(RECORDS))
    folder = put(tmp_path / "in", with_json(RECORDS))
    source = {
        "shard": lambda: [make_tar(tmp_path / "a.tar", with_json(RECORDS))],
        "sidecars": lambda: [folder, "--sidecars"],
        "manifest": lambda: [put(folder, {"t.jsonl": rows.encode()}) / "t.jsonl"],
    }[kind]()
    assert list(convert(*source).dataset.fields) == ["image", "json"]
    result = convert(*source, "--column", "json=columns")
    assert list(result.dataset.fields) == ["image", "json", "score", "url", "label", "size", "exif", "nsfw", "late"]
    wanted = {"json": RECORDS, "score": [1, 0.5], "url": ["007", ""], "label": [1, 0], "exif": [{"a": 1}, None]}
    assert {name: values_of(result, name) for name in wanted} == wanted and result.dataset.classes == ["cat", "dog"]
    assert np.array_equal(values_of(result, "size"), [[6, 8], [6, 9]]) and values_of(result, "nsfw") == [0, 1]
    assert np.array_equal(values_of(result, "late"), [np.nan, 3], equal_nan=True) and "'json.late' lacks" in result.err


def test_flags_name_a_key_after_its_field(convert, tmp_path):
    shard = make_tar(tmp_path / "a.tar", with_json([{"n": 1, "kind": "b", "x": 1}, {"n": 2, "kind": "a", "x": 2}]))
    flags = "--column", "json=columns", "--column", "json.n=text", "--column", "json.x=drop", "--shuffle"
    result = convert(shard, *flags, "--label-column", "json.kind")
    assert sorted(sample[2:] for sample in result.dataset) == [("1", 1), ("2", 0)]
    assert convert(shard, *flags, "--column", "json.y=int").failed(2, "'json.y'", "'json.n'")


def test_a_sample_without_its_label_or_a_needed_number_is_bad(convert, tmp_path):
    shard = make_tar(tmp_path / "a.tar", with_json([{"label": 4, "n": 1}, {"n": 2}, {"label": 5}]))
    assert convert(shard, "--column", "json=columns").failed(1, "1.png", "'json.label' has no value", "--skip-bad")
    result = convert(shard, "--column", "json=columns", "--column", "json.n=int", "--skip-bad")
    assert values_of(result, "label") == [4] and "2 bad samples" in result.out
