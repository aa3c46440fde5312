"""Version 1 stays readable, and is what docs/format.md says.

`frozen/v1.stoker` was written once by `write_every_type`. Never write it again: a new type gets a new file.
"""

import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from spec_reader import check_jpeg_index, read_file
from support import encode, picture

from stoker import Dataset, DatasetWriter, Loader, fields
from stoker.dataset_format.access.opening import open_storage
from stoker.fields.decoders import MaskDecoder
from stoker.fields.jpeg.indexer import build_index
from stoker.fields.registry import BUILTIN_FIELDS
from stoker.tools.dump_dataset import main

FROZEN = Path(__file__).parents[1] / "frozen" / "v1.stoker"
FROZEN_SHA256 = "01fadc7e122f80e4517868b81601b5c4738e10bf96e77061e762069ac5f66040"
COUNT, HEIGHT, WIDTH = 6, 72, 80
KEYS, CLASSES, METADATA = [f"é/{index}.jpg" for index in range(COUNT)], ["a", "ü"], {"year": [2026]}


class OffsetField(fields.IntField):
    """A user's own type."""

    @staticmethod
    def from_binary(binary):
        assert bytes(binary) == b"settings"
        return OffsetField()

    def to_binary(self):
        return b"settings"


def values_of(index):
    rows, columns = np.indices((HEIGHT, WIDTH))
    corners = np.arange(4 * index, dtype=np.float32).reshape(-1, 4)
    return {
        "image": np.dstack([3 * columns, 3 * rows, 40 * index + 0 * rows]).astype(np.uint8),
        "gray": np.full((2, 3, 1), index, np.uint8),
        "rgba": np.full((1, 1, 4), (1, 2, 3, index), np.uint8),
        "int": 1000 * index - 7,
        "float": index / 8,
        "bytes": bytes(range(index)),
        "text": "é" * index,
        "json": {"id": [index, None]},
        "array": np.full((2, 3), index, np.float16),
        "tokens": np.arange(2 * index, dtype=np.int32).reshape(-1, 2),
        "tensor": torch.full((2,), index + 0.5, dtype=torch.bfloat16),
        "mask": (rows // 9 if index else columns).astype(np.uint8),  # Runs, and plain labels.
        "wide_mask": np.full((2, 1 + 4 * index), 300 + index, np.uint16),
        "boxes": {"boxes": corners, "labels": np.arange(index), "canvas_size": (144, 160) if index % 2 else None},
        "custom": index,
    }


def write_every_type(path):
    schema = {
        "image": fields.ImageField(),
        "gray": fields.ImageField(mode="L"),
        "rgba": fields.ImageField(mode="RGBA"),
        "int": fields.IntField(),
        "float": fields.FloatField(),
        "bytes": fields.BytesField(),
        "text": fields.TextField(),
        "json": fields.JSONField(),
        "array": fields.NDArrayField(np.float16, (2, 3)),
        "tokens": fields.NDArrayField(np.int32, (None, 2)),
        "tensor": fields.TorchTensorField(torch.bfloat16, (2,)),
        "mask": fields.MaskField(),
        "wide_mask": fields.MaskField("uint16"),
        "boxes": fields.BoxField(),
        "custom": OffsetField(),
    }
    samples, exif = [values_of(index) for index in range(COUNT)], Image.Exif()
    exif[0x0112] = 6
    forms = [
        lambda pixels: pixels,
        lambda pixels: encode(pixels, "PNG"),
        lambda pixels: encode(pixels, quality=90),
        lambda pixels: encode(pixels, quality=90, subsampling=0, optimize=True, restart_marker_blocks=7),
        lambda pixels: encode(np.rot90(pixels), quality=90, subsampling=1, exif=exif),
        lambda pixels: encode(np.rot90(pixels), quality=90, progressive=True, exif=exif),
    ]
    for sample, form in zip(samples, forms, strict=True):
        sample["image"] = form(sample["image"])
    writer = DatasetWriter(path, schema, num_workers=1, progress=False, classes=CLASSES, metadata=METADATA)
    writer.from_iterable(samples, keys=KEYS)
    return path


@pytest.fixture(params=["frozen", "written today"])
def path(request, tmp_path):
    return FROZEN if request.param == "frozen" else write_every_type(tmp_path / "new.stoker")


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.double().numpy()
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value


def assert_sample(found, index):
    expected = values_of(index)
    for name, value in found.items():
        if name == "image" and index >= 2:  # JPEGs.
            assert np.abs(comparable(value).astype(int) - expected[name]).mean() < 1.5
        else:
            np.testing.assert_equal(comparable(value), comparable(expected[name]), name)


def test_the_frozen_file_is_unchanged_and_holds_every_type_and_codec():
    assert hashlib.sha256(FROZEN.read_bytes()).hexdigest() == FROZEN_SHA256
    storage = open_storage(FROZEN)
    files = map(open_storage, FROZEN.parent.glob("v1*.stoker"))
    assert {entry.type for file in files for entry in file.description.fields} == {*BUILTIN_FIELDS, "custom"}
    assert storage.records(0)["codec"].tolist() == [0, 2, 1, 1, 1, 2]
    assert set(storage.records(storage.description.field_number("mask"))["codec"]) == {0, 1}


def test_dataset_reads_it_whole(path):
    dataset = Dataset(path, custom_fields={"custom": OffsetField})
    assert (list(dataset.keys), dataset.classes, dataset.metadata) == (KEYS, CLASSES, METADATA)
    for index in range(COUNT):
        assert_sample(dict(zip(values_of(0), dataset[index], strict=True)), index)


def test_the_compiled_decoders_read_the_frozen_file():
    kept = ["image", "gray", "rgba", "int", "float", "text", "array", "tensor", "mask", "custom"]
    pipelines = {name: None for name in values_of(0) if name not in kept} | {"mask": [MaskDecoder("image")]}
    (batch,) = Loader(FROZEN, COUNT, pipelines=pipelines, custom_fields={"custom": OffsetField}, as_dict=True)
    for index in range(COUNT):
        assert_sample({name: batch[name][index] for name in kept}, index)


def test_a_reader_written_from_the_specification_reads_it_whole(path):
    description, samples = read_file(path.read_bytes())
    assert (description["classes"], description["metadata"]) == (CLASSES, METADATA)
    assert [sample.pop(None) for sample in samples] == KEYS
    for index, sample in enumerate(samples):
        assert sample.keys() == values_of(index).keys()
        assert sample.pop("custom") == (b"settings", struct.pack("<q", index))
        assert_sample(sample, index)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("quality", [3, 75, 100])
@pytest.mark.parametrize("options", [{}, {"optimize": True, "subsampling": 0}, {"restart_marker_blocks": 3}], ids=str)
def test_the_jpeg_index_is_what_the_specification_says(channels, quality, options):
    pixels = picture(41, 100, channels=channels)
    pixels[:, 50:] = np.random.default_rng(0).integers(0, 256, (41, 50, channels))  # Long codes and full blocks.
    jpeg = encode(pixels, quality=quality, **options)
    check_jpeg_index(jpeg, build_index(jpeg).tobytes())


def test_dump_dataset_shows_and_exports_every_type(tmp_path, capsys):
    options = ["--sample=5", "--stats", "--verify", f"--preview={tmp_path}/a.png", f"--export={tmp_path}/out"]
    assert [main([str(FROZEN), *more]) for more in ([], options, ["--json", "--sample=0", "--stats"])] == [0, 0, 0]
    assert "ééééé" in capsys.readouterr().out
    expected, out = values_of(5), tmp_path / "out"
    np.testing.assert_array_equal(Image.open(out / "wide_mask/é/5.png"), expected["wide_mask"])
    np.testing.assert_array_equal(np.load(out / "tokens/é/5.npy"), expected["tokens"])
    np.testing.assert_array_equal(np.load(out / "tensor/é/5.npy"), [5.5, 5.5])
    assert (out / "bytes/é/5.bin").read_bytes() == expected["bytes"]
    assert '"json": {"id": [5, null]}' in (out / "samples.jsonl").read_text()
