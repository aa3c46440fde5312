"""Converting FFCV's .beton files."""

import gzip
import json
import pickle
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import encode, picture

from stoker import CorruptDatasetError, Dataset, Loader
from stoker.dataset_format.access.opening import open_storage
from stoker.tools.sources.base import SourceOptions
from stoker.tools.sources.beton import open_source
from stoker.tools.write_dataset import main

JPEGS = [encode(picture(80, 90 + n, n)) for n in range(3)]
PIXELS = [picture(5 + n, 7, n) for n in range(3)]
ARRAY = struct.pack("<33Q", 2, *[0] * 31, 13) + b'[["", "<i2"]]'
FIELDS = [
    (2, b"jpeg", b""),
    (3, b"bytes", b""),
    (1, b"int", b""),
    (2, b"raw", b""),
    (5, b"json", b""),
    (4, b"a", ARRAY),
]
ROW = struct.Struct("<BHHQ QQ 3xq BHHQ QQ 3xQ")
ROWS_START, DATA_START = 24 + 1041 * len(FIELDS), 8192


def beton(fields=FIELDS):
    """Three samples. Their values are stored last sample first, as FFCV's workers may store them."""
    data, table, rows = bytearray(), [], {}
    for n in (2, 1, 0):

        def place(value, n=n):
            table.append(struct.pack("<3Q", n, DATA_START + len(data), len(value)))
            data.extend(value)
            return DATA_START + len(data) - len(value)

        text = json.dumps({"n": n}).encode() + b"\0"
        empty_or_more = place(b"x" * n), n  # In sample 0 it shares its offset with the JPEG.
        jpeg, raw = (0, 90 + n, 80, place(JPEGS[n])), (1, 7, 5 + n, place(PIXELS[n].tobytes()))
        rows[n] = ROW.pack(*jpeg, *empty_or_more, -n, *raw, place(text), len(text), place(struct.pack("<2h", n, -n)))
    head = struct.pack("<HHIQQ", 2, len(fields), 1 << 21, 3, DATA_START + len(data))
    head += b"".join(struct.pack("<B16s1024s", *field) for field in fields) + b"".join(rows[n] for n in range(3))
    return head.ljust(DATA_START, b"\0") + data + b"".join(table)


def convert(tmp_path, *contents, workers=1, flags=()):
    paths = [tmp_path / f"old{number}.beton" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return main([*map(str, paths), str(tmp_path / "new.stoker"), "--workers", str(workers), *flags])


@pytest.mark.parametrize(("pack", "workers"), [(bytes, 1), (gzip.compress, 2)])
def test_every_value_arrives_and_jpegs_are_not_encoded_again(tmp_path, monkeypatch, pack, workers):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert convert(tmp_path, pack(beton()), workers=workers) == 0
    dataset, storage = Dataset(tmp_path / "new.stoker"), open_storage(tmp_path / "new.stoker")
    assert (len(dataset), storage.description.field_names) == (3, ["jpeg", "bytes", "int", "raw", "json", "a"])
    for n in range(3):
        _, data, number, raw, notes, array = dataset[n]
        assert (bytes(data), number, notes, array.dtype, array.tolist()) == (b"x" * n, -n, {"n": n}, np.int16, [n, -n])
        np.testing.assert_array_equal(raw, PIXELS[n])
        assert bytes(storage.sample(n).read(storage.sample(n).record(0)["data_ptr"])) == JPEGS[n]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.stoker", "old0.beton"]


def test_files_with_the_same_fields_are_joined(tmp_path, capsys):
    assert convert(tmp_path, beton(), beton([(2, b"photo", b""), *FIELDS[1:]])) == 1
    assert "have different fields" in capsys.readouterr().err
    assert convert(tmp_path, beton(), beton()) == 0
    assert [Dataset(tmp_path / "new.stoker")[n][2] for n in range(6)] == [0, -1, -2] * 2


def test_a_source_can_be_sent_to_a_spawned_worker(tmp_path):
    (tmp_path / "old.beton").write_bytes(gzip.compress(beton()))
    source = open_source([tmp_path / "old.beton"], SourceOptions())
    assert pickle.loads(pickle.dumps(source))[2][0] == JPEGS[2]


def test_a_worker_finds_the_source_from_another_working_directory(tmp_path, monkeypatch):
    (tmp_path / "old.beton").write_bytes(beton())
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(open_source([Path("old.beton")], SourceOptions()))
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(pickled)[2][0] == JPEGS[2]


def changed(offset, form, value):
    content = bytearray(beton())
    struct.pack_into(form, content, offset, value)
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (beton([*FIELDS[:5], (255, b"mine", b"")]), "field 'mine' has a custom type"),
        (beton([*FIELDS[:5], (9, b"a", b"")]), "the field 'a' has the unknown type 9"),
        (beton([*FIELDS[:5], (4, b"a", b"junk")]), "the field 'a' does not describe an array"),
        (beton([*FIELDS[:5], (4, b"int", ARRAY)]), "two fields have one name"),
        (beton()[:12], "cut short within its header"),
        (beton()[:9000], "cut short at 9,000 bytes"),
        (beton()[:-24], "field 'a': its record does not agree"),
        (gzip.compress(beton())[:-50], "damaged gzip file"),
        (changed(16, "<Q", 0), "never finished writing it"),
        (changed(2, "<H", 60000), "no room for the 60000 fields"),
        (changed(8, "<Q", 2**63), "samples that its header counts"),
        (changed(ROWS_START + ROW.size, "<B", 7), "field 'jpeg': the image has the unknown mode 7"),
        (changed(ROWS_START + 5, "<Q", 2**64 - 1), "field 'jpeg': its record does not agree"),
        (changed(ROWS_START + 41, "<H", 8), "field 'raw': its record does not agree"),
        (beton().replace(b'{"n": 1}', b'{"n"; 1}'), "field 'json'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_converted_is_explained(tmp_path, capsys, content, message):
    assert convert(tmp_path, content) == 1
    error = capsys.readouterr().err
    assert message in error and "old0.beton" in error and "Traceback" not in error
    assert not (tmp_path / "new.stoker").exists()


def test_a_damaged_sample_can_be_skipped(tmp_path):
    assert convert(tmp_path, changed(ROWS_START + ROW.size, "<B", 7), flags=["--skip-bad"]) == 0
    assert [sample[2] for sample in Dataset(tmp_path / "new.stoker")] == [0, -2]


def test_a_loader_given_a_beton_file_shows_the_command(tmp_path):
    (tmp_path / "old.beton").write_bytes(beton())
    with pytest.raises(CorruptDatasetError, match=r"FFCV file.*`write_dataset \S*old.beton\S* \S*old.stoker\S*`"):
        Loader(tmp_path / "old.beton")


def test_a_file_that_ffcv_wrote_converts(tmp_path, real_data):
    assert main([str(real_data / "all_fields.beton.gz"), str(tmp_path / "new.stoker"), "--workers", "1"]) == 0
    dataset = Dataset(tmp_path / "new.stoker")
    assert len(dataset) == 24
    for i in range(24):
        raw, jpeg, whole, fraction, data, notes, array, tensor = dataset[i]
        y, x = np.mgrid[: 40 + i, : 70 - i]
        expected = np.stack([3 * x, 3 * y, 0 * x + 8 * i], axis=2)
        np.testing.assert_array_equal(raw, expected)
        assert np.abs(jpeg - expected).mean() < 1.5
        assert (whole, fraction, notes) == (1000 * i - 7, i / 8, {"id": i, "name": f"é{i}"})
        assert data.tolist() == list(range(i + 1))
        np.testing.assert_array_equal(array, np.full((2, 3), i, np.float32), strict=True)
        np.testing.assert_array_equal(tensor.numpy(), np.full(4, i, np.int32), strict=True)
