"""The command `dump_dataset`."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import encode, picture, write, write_images
from support.pair_field import PairField

from stoker import Dataset, DatasetWriter
from stoker.dataset_format.access.opening import open_storage
from stoker.fields import BytesField, ImageField, IntField, JSONField, NDArrayField
from stoker.tools.dump_dataset import main

SOURCES = {
    "cat/a.JPEG": encode(picture(90, 120)),
    "cat/deep/é b.png": encode(picture(100, 80, 1), "PNG"),
    "dog/really png.jpg": encode(picture(110, 90, 2), "PNG"),
    "dog/tiny.jpg": encode(picture(20, 30, 3)),
    "dog/z.jpg": encode(picture(120, 150, 4), progressive=True),
}


class WeightedPairField(PairField):
    """Its record has a NaN, for which JSON has no word."""

    metadata_type = np.dtype([("ptr", "<u8"), ("weight", "<f4")])

    def encode(self, destination, value, malloc):
        destination["ptr"], buffer = malloc(2)
        destination["weight"], buffer[:] = np.nan, value

    def decode(self, record, read):
        return read(record["ptr"]).tolist()


def write_keyed(path, fields, samples, keys, **options):
    DatasetWriter(path, fields, num_workers=1, progress=False, **options).from_iterable(samples, keys=keys)
    return path


@pytest.fixture
def pets(tmp_path):
    samples = [(data, int(key.startswith("dog"))) for key, data in SOURCES.items()]
    fields = {"image": ImageField(), "label": IntField()}
    options = {"classes": ["cat", "dog", "eel"], "metadata": {"year": 2020}}
    return write_keyed(tmp_path / "pets.stoker", fields, samples, SOURCES, **options)


@pytest.fixture
def dump(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        found, (out, err) = main([str(argument) for argument in arguments]), capsys.readouterr()
        assert found == code, err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out + err

    return run


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x55
    path.write_bytes(data)


def damage_image(path, key):
    flip(path, path.read_bytes().index(SOURCES[key]) + 300)


def test_the_summary_shows_version_fields_counts_classes_and_storage(dump, pets):
    text = dump(pets)
    for words in ("5 samples", "version 1", "cat, dog, eel", "height 20 to 120", '"year": 2020'):
        assert words in text
    assert "1 raw, 1 indexed JPEG, 3 decoded by Pillow" in text
    summary = dump(pets, "--json")
    assert (summary["num_samples"], summary["classes"]) == (5, ["cat", "dog", "eel"])
    assert summary["size"] == pets.stat().st_size
    assert [(field["name"], field["type"]) for field in summary["fields"]] == [("image", "image"), ("label", "int")]


def test_one_sample_is_shown(dump, pets):
    sample = dump(pets, "--sample", -1, "--json")["sample"]
    assert (sample["index"], sample["key"], sample["class"], sample["values"]["label"]) == (4, "dog/z.jpg", "dog", 1)
    assert "shape (90, 120, 3), JPEG" in dump(pets, "--sample", 0)


def test_it_needs_neither_torch_nor_numba(pets, tmp_path):
    script = "import sys; from stoker.tools.dump_dataset import main; "
    script += "sys.exit(main(sys.argv[1:]) or sorted({'torch', 'numba'} & set(sys.modules)) or 0)"
    options = ["--json", "--sample=0", "--stats", "--verify", "--preview=a.png", "--export=out"]
    done = subprocess.run([sys.executable, "-c", script, pets, *options], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sample", "5"], "no sample 5"),
        (["--count", "0"], "--count must be at least 1"),
        (["--preview", "sheet.txt"], ".png"),
        (["--salvage", "pets.stoker"], "--overwrite"),
        (["--export", "."], "not an empty folder"),
        (["--export", ""], "empty"),
        (["--storage-options", "secret"], "JSON object"),
        (["--nonsense"], "--nonsense"),
    ],
)
def test_bad_usage_exits_with_2(dump, pets, monkeypatch, arguments, words):
    monkeypatch.chdir(pets.parent)
    assert words in dump(pets, *arguments, code=2)
    assert list(pets.parent.iterdir()) == [pets]


def test_a_file_that_is_missing_foreign_or_cut_is_named(dump, pets, tmp_path):
    assert "gone.stoker" in dump(tmp_path / "gone.stoker", code=2)
    (tmp_path / "photo.jpg").write_bytes(SOURCES["cat/a.JPEG"])
    assert "photo.jpg: this is not a Stoker file" in dump(tmp_path / "photo.jpg", code=1)
    pets.write_bytes(pets.read_bytes()[:5000])
    assert "cut short" in dump(pets, "--verify", code=1)


def test_an_empty_dataset_can_be_inspected(dump, tmp_path):
    path = write_images(tmp_path / "a.stoker", [])
    assert "0 samples" in dump(path)
    assert dump(path, "--json", "--stats", "--verify", "--export", tmp_path / "out")["stats"] == {}
    assert "no samples" in dump(path, "--preview", tmp_path / "a.png", code=2)


def test_custom_fields_are_shown_checked_and_salvaged_without_their_class(dump, tmp_path):
    path = write(tmp_path / "a.stoker", {"pair": WeightedPairField(), "n": IntField()}, [((1, 2), 0), ((3, 4), 1)])
    assert "class WeightedPairField" in dump(path)
    assert dump(path, "--json", "--stats", "--sample", 1)["sample"]["values"]["pair"]["value_sizes"] == [2]
    assert "'pair' was left out" in dump(path, "--export", tmp_path / "out")
    flip(path, 80)
    dump(path, "--salvage", tmp_path / "b.stoker")
    assert list(Dataset(tmp_path / "b.stoker", custom_fields={"pair": WeightedPairField})) == [([3, 4], 1)]


def test_verify_names_each_damaged_sample(dump, pets):
    assert "5 samples checked, all intact" in dump(pets, "--verify")
    storage = open_storage(pets)
    row = storage.sample(3).row.view(np.uint8).tobytes()
    del storage
    damage_image(pets, "cat/deep/é b.png")
    flip(pets, pets.read_bytes().index(row) + 30)
    text = dump(pets, "--verify", code=1)
    assert "sample 1 (cat/deep/é b.png), field 'image'" in text
    assert "sample 3: its index row" in text
    assert [entry["sample"] for entry in dump(pets, "--verify", "--json", code=1)["damaged"]] == [1, 3]


def test_salvage_keeps_all_else_and_lists_the_lost(dump, pets, tmp_path):
    dump(pets, "--salvage", tmp_path / "copy.stoker")
    assert (tmp_path / "copy.stoker").read_bytes() == pets.read_bytes()
    damage_image(pets, "cat/a.JPEG")
    text = dump(pets, "--salvage", tmp_path / "rest.stoker")
    assert "sample 0 (cat/a.JPEG)" in text
    assert "4 of 5 samples" in text
    whole, rest = Dataset(tmp_path / "copy.stoker"), Dataset(tmp_path / "rest.stoker")
    assert (list(rest.keys), rest.classes, rest.metadata) == (list(SOURCES)[1:], whole.classes, whole.metadata)
    np.testing.assert_equal(list(rest), list(whole)[1:])


def test_stats_match_numpy(dump, pets):
    stats = dump(pets, "--stats", "--json")["stats"]
    pixels = np.concatenate([image.reshape(-1, 3) for image, _ in Dataset(pets)])
    np.testing.assert_allclose(stats["image"]["mean"], pixels.mean(axis=0))
    np.testing.assert_allclose(stats["image"]["std"], pixels.std(axis=0))
    assert stats["image"]["spread"]["height"] == {
        "min": 20,
        "5%": 20,
        "median": 100,
        "95%": 120,
        "max": 120,
        "mean": 88,
    }
    assert {entry["class"]: entry["count"] for entry in stats["label"]["balance"]} == {"cat": 2, "dog": 3, "eel": 0}
    text = dump(pets, "--stats", "--count", 2)
    assert "a random 2 of 5 images" in text
    assert "largest 3, smallest 0, 1 empty" in text


def test_the_preview_spreads_over_the_file(dump, tmp_path):
    path = write_images(tmp_path / "a.stoker", [np.full((8, 8, 3), (index, 99, 7), np.uint8) for index in range(100)])
    dump(path, "--preview", tmp_path / "a.png", "--count", 4)
    colours = {colour for count, colour in Image.open(tmp_path / "a.png").getcolors(1 << 20) if count == 160 * 160}
    assert colours == {(index, 99, 7) for index in (0, 25, 50, 75)}


def test_export_restores_sources_byte_for_byte_and_raw_images_as_png(dump, pets, tmp_path):
    dump(pets, "--export", tmp_path / "out")
    files = files_in(tmp_path / "out")
    np.testing.assert_array_equal(Image.open(tmp_path / "out/dog/tiny.png"), Dataset(pets)[3][0])
    del files["dog/tiny.png"]
    assert files == {key: data for key, data in SOURCES.items() if key != "dog/tiny.jpg"}


def test_real_photos_take_at_most_6_percent_more_and_come_back_unchanged(dump, photo_paths, tmp_path):
    sources = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in photo_paths}
    samples = [(data, 0) for data in sources.values()]
    path = write_keyed(tmp_path / "a.stoker", {"image": ImageField(), "label": IntField()}, samples, sources)
    assert path.stat().st_size <= 1.06 * sum(map(len, sources.values()))
    dump(path, "--export", tmp_path / "out")
    files = files_in(tmp_path / "out")
    assert [key for key, data in sources.items() if files.get(key) != data] == []


def test_an_image_that_was_encoded_anew_gets_its_true_suffix_and_takes_no_others_name(dump, tmp_path):
    png, jpeg = SOURCES["cat/deep/é b.png"], SOURCES["cat/a.JPEG"]
    path = write_keyed(
        tmp_path / "a.stoker", {"image": ImageField("jpeg")}, [png, png, jpeg], ["a.png", "b.png", "b.jpg"]
    )
    dump(path, "--export", tmp_path / "out")
    files = files_in(tmp_path / "out")
    assert (files.keys(), files["b.jpg"]) == ({"a.jpg", "b.png.jpg", "b.jpg"}, jpeg)


def test_no_name_leads_out_of_the_folder_or_loses_a_sample(dump, tmp_path):
    keys = ["../up.jpg", "a/../../../up.jpg", str(tmp_path / "absolute.jpg"), "..\\up.jpg", "..", "", ".", "nul\0.jpg"]
    keys += ["same.jpg", "same.jpg", "same.jpg/below.jpg", "samples.csv", "x" * 300 + ".jpg", "d/" * 3000 + "e.jpg"]
    keys += ["\x1b[2J.jpg", "bad\udcff.jpg", "/".join(["y" * 200] * 30)]
    images = [encode(picture(80, 80, seed)) for seed in range(len(keys))]
    fields = {"image": ImageField(), "label": IntField()}
    path = write_keyed(tmp_path / "a.stoker", fields, [(image, 0) for image in images], keys, classes=["../.."])
    out = tmp_path / "deep" / "out"
    dump(path, "--export", out)
    assert {name for name in files_in(tmp_path) if not name.startswith("deep/out/")} == {"a.stoker"}
    rows = [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]
    assert [((out / row["image"]).read_bytes(), row["key"]) for row in rows] == list(zip(images, keys, strict=True))


def test_a_failed_export_leaves_nothing(dump, pets, tmp_path):
    damage_image(pets, "dog/z.jpg")
    assert "sample 4, field 'image'" in dump(pets, "--export", tmp_path / "out", code=1)
    assert list(tmp_path.iterdir()) == [pets]


def test_names_never_reach_the_terminal_as_control_characters(dump, tmp_path):
    name = "a\x1b[2J\x07\r\x9b\u202eb"
    options = {"classes": [name], "metadata": {name: name}}
    fields = {name: BytesField(), "label": IntField()}
    path = write_keyed(tmp_path / "a.stoker", fields, [(b"data", 0)], [name], **options)
    text = dump(path) + dump(path, "--sample", 0, "--stats")
    flip(path, 80)
    text += dump(path, "--verify", code=1) + dump(path, "--sample", 0, code=1)
    assert "\\x1b[2J" in text
    assert text.replace("\n", "").isprintable()


def test_text_in_an_exported_table_stays_text(dump, tmp_path):
    risky = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "007", "1E5", "1/2", "TRUE", "'quoted"]
    keys = [*risky, 'plain, "with"\nmarks', "3 cats"]
    path = write_keyed(tmp_path / "a.stoker", {"=n": IntField()}, [-5] * len(keys), keys)
    dump(path, "--export", tmp_path / "out")
    with open(tmp_path / "out/samples.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=n", "key"], *(["-5", f"'{key}" if key in risky else key] for key in keys)]
    assert [json.loads(line)["key"] for line in (tmp_path / "out/samples.jsonl").read_text().splitlines()] == keys


def test_shards_are_one_dataset_and_damage_is_named_by_shard(dump, tmp_path):
    samples, keys = list(SOURCES.values()), list(SOURCES)
    write_keyed(tmp_path / "set.stoker", {"image": ImageField()}, samples, keys, shard_size=20_000)
    shards = sorted(tmp_path.glob("set*.stoker"))
    assert f"in {len(shards)} shards" in dump(tmp_path / "set*.stoker")
    assert dump(*shards, "--json")["num_samples"] == 5
    damage_image(shards[-1], "dog/z.jpg")
    text = dump(tmp_path / "set*.stoker", "--salvage", tmp_path / "rest.stoker")
    assert f"{shards[-1]}, sample 4 (dog/z.jpg)" in text
    assert (list(Dataset(tmp_path / "rest.stoker").keys), Dataset(tmp_path / "rest.stoker").metadata) == (keys[:4], {})


def test_a_url_is_verified_and_salvaged(dump, pets, tmp_path, monkeypatch):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "1")
    damage_image(pets, "dog/z.jpg")
    url, saved = f"memory://{tmp_path.name}/pets.stoker", f"memory://{tmp_path.name}/rest.stoker"
    memory.pipe(url, pets.read_bytes())
    assert [entry["sample"] for entry in dump(url, "--json", "--salvage", saved)["damaged"]] == [4]
    assert "4 samples checked, all intact" in dump(saved, "--verify")


def test_tensors_are_exported_as_safetensors(dump, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    values, out = np.arange(12, dtype=np.float32).reshape(4, 3), tmp_path / "out.safetensors"
    path = write(tmp_path / "a.stoker", {"x": NDArrayField(np.float32, (3,))}, values)
    dump(path, "--export", out)
    np.testing.assert_equal(safetensors.load_file(out), {"x": values})
    assert "--overwrite" in dump(path, "--export", out, code=2)
    dump(path, "--export", out, "--overwrite")


def test_an_export_keeps_what_each_label_means(tmp_path):
    def exported(name, classes, keys):
        samples = [(picture(8, 8), classes.index(each)) for each in ("cat", "dog")]
        fields = {"image": ImageField(), "label": IntField()}
        path = write_keyed(tmp_path / f"{name}.stoker", fields, samples, keys, classes=classes)
        assert main([str(path), "--export", str(tmp_path / name)]) == 0
        return sorted(each.name for each in (tmp_path / name).iterdir())

    in_folders = ["cat/a.png", "dog/b.png"]
    assert exported("empty", ["bee", "cat", "dog"], in_folders) == ["bee", "cat", "dog"]
    for name, classes, keys in (("unsorted", ["dog", "cat"], in_folders), ("flat", ["cat", "dog"], ["a.png", "b.png"])):
        assert "samples.jsonl" in exported(name, classes, keys)
        assert json.loads((tmp_path / name / "classes.json").read_text()) == classes


def test_a_deeply_nested_json_value_is_named(tmp_path, capsys, monkeypatch):
    value = json.loads("[" * 600 + "]" * 600)
    path = str(write_keyed(tmp_path / "a.stoker", {"tree": JSONField()}, [([[]] * 100,), (value,)], None))
    assert main([path, "--sample=0"]) == 0
    for option in ("--sample=1", f"--export={tmp_path / 'out'}"):
        assert main([path, option]) == 1
        assert "sample 1, field 'tree' has 600 levels" in capsys.readouterr().err
    monkeypatch.setenv("STOKER_MAX_SCHEMA_DEPTH", "1000")
    assert main([path, "--sample=1"]) == 0 or "nested" in capsys.readouterr().err


def test_it_runs_as_a_module(pets):
    damage_image(pets, "dog/z.jpg")
    done = subprocess.run([sys.executable, "-m", "stoker.tools.dump_dataset", pets, "--verify"], capture_output=True)
    assert done.returncode == 1 and b"dog/z.jpg" in done.stdout


@pytest.mark.parametrize("flag", ["--count=3", "--ver"])
def test_a_flag_that_does_nothing_or_is_shortened_is_refused(pets, flag):
    assert main([str(pets), flag]) == 2
