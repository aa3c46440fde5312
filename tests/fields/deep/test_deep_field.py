"""Writing deep images: every value is kept, from every kind of source, or the image is refused with a cure."""

import hashlib
import io
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from spec_reader import read_file
from support import encode, load, picture, write
from support.deep import bands, interleaved_tiff, tiff

from stoker import Dataset, Loader, StokerError, UsageError
from stoker.dataset_format import layout
from stoker.fields import ImageField
from stoker.fields.decoders import SimpleRGBImageDecoder

FROZEN = Path(__file__).parents[2] / "frozen" / "v1-deep.stoker"
FROZEN_SHA256 = "5abf8e03d50fcae53f0825c998e7b17bb88245a502d1735482190a0c3df0eff5"
SCENE = bands(20, 37)


@pytest.fixture
def stored(tmp_path):
    def store(value, **options):
        return Dataset(write(tmp_path / "a.stoker", {"image": ImageField(**options)}, [(value,)]))[0][0]

    return store


def pages(*planes):
    file = io.BytesIO()
    with pytest.importorskip("tifffile").TiffWriter(file) as writer:
        for plane in planes:
            writer.write(plane)
    return file.getvalue()


def compressed(values):
    pytest.importorskip("imagecodecs")
    return interleaved_tiff(values, compression="lzw", predictor=True)


@pytest.mark.parametrize(
    "save",
    [
        interleaved_tiff,
        compressed,
        lambda values: interleaved_tiff(values, byteorder=">", bigtiff=True, tile=(16, 16), compression="zlib"),
        lambda values: interleaved_tiff(np.rot90(values), extratags=[(274, "H", 1, 6)]),
        lambda values: tiff(values.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        lambda values: tiff(values.transpose(2, 0, 1), photometric="minisblack"),
        lambda values: pages(*values.transpose(2, 0, 1)),
        lambda values: values.astype(">u2"),
        lambda values: values.astype(np.float64),
        lambda values: torch.from_numpy(values.astype(np.int32)),
        np.ndarray.tolist,
    ],
)
def test_every_form_gives_the_same_values(stored, save):
    found = stored(save(SCENE), dtype="uint16", channels=13)
    assert found.dtype == np.uint16 and np.array_equal(found, SCENE)


def test_pngs_pil_images_paths_and_other_layouts(stored, tmp_path):
    gray, floats = SCENE[..., :1], bands(9, 8, 0, 1, "float32")
    (tmp_path / "a.png").write_bytes(encode(gray, "PNG"))
    assert np.array_equal(stored(tmp_path / "a.png", dtype=np.uint16, mode="L"), gray)
    assert np.array_equal(stored(Image.fromarray(floats[..., 0]), dtype=torch.float32, channels=1), floats)
    assert np.array_equal(stored(SCENE.transpose(2, 0, 1), dtype="float32", channels=13, layout="chw"), SCENE)
    assert stored(torch.full((1, 1), 1.5, dtype=torch.bfloat16), dtype="float32", channels=1).item() == 1.5


def test_a_12_bit_pgm_is_not_stretched(stored):
    values = np.arange(4096, dtype=">u2").reshape(64, 64, 1)
    assert np.array_equal(stored(b"P5 64 64 4095\n" + values.tobytes(), dtype="uint16", channels=1), values)


def test_16_bit_colour_is_refused_once_pillow_has_opened_it(stored):
    data = tiff(SCENE[..., :3], photometric="rgb")
    with pytest.raises(StokerError, match="path or bytes"):
        stored(Image.open(io.BytesIO(data)), dtype="uint16")
    assert np.array_equal(stored(data, dtype="uint16"), SCENE[..., :3])


def test_a_stored_image_is_copied_as_it_is(tmp_path):
    fields = {"image": ImageField(dtype="uint16", channels=13)}
    first = write(tmp_path / "a.stoker", fields, [(SCENE,)])
    second = write(tmp_path / "b.stoker", fields, [(Dataset(first).encoded("image", 0),)])
    assert first.read_bytes() == second.read_bytes()


def test_four_8_bit_bands_keep_the_fourth_and_need_no_new_feature(stored, tmp_path):
    values = picture(6, 8, channels=4)
    assert np.array_equal(stored(tiff(values, photometric="rgb", extrasamples=["unspecified"]), channels=4), values)
    assert layout.check_header((tmp_path / "a.stoker").read_bytes()[:64], "a")[1] == layout.TILES


def test_a_page_of_another_size_is_reported(stored):
    with pytest.warns(UserWarning, match="further pages have another size"):
        found = stored(pages(SCENE[..., 0], SCENE[::2, ::2, 0], SCENE[..., 1]), dtype="uint16", channels=2)
    assert np.array_equal(found, SCENE[..., :2])


@pytest.mark.parametrize(
    ("value", "message", "cure"),
    [
        (SCENE[..., :12], "12 bands, but the field has 13.*channels=12", {"channels": 12}),
        (SCENE.transpose(2, 0, 1), "37 bands.*layout='chw'", {"layout": "chw"}),
        (SCENE.astype(np.int16), "int16 values, from -.*uint16 cannot hold.*dtype='float32'", {"dtype": "float32"}),
        (SCENE + np.float32(0.5), "float32 values.*dtype='float32'", {"dtype": "float32"}),
        (np.full((2, 2, 13), np.nan), "float64 values that uint16.*dtype='float32'", {"dtype": "float32"}),
        (SCENE / 3, "Round them to float32 first.*NDArrayField", None),
        (np.full((2, 2, 13), 2**60 + 1), "int64 values.*Round them", None),
        (np.ma.masked_greater(SCENE, 30000), "mask.*filled", None),
        (SCENE[None], r"shape \(H, W\) or \(H, W, C\)", None),
        (SCENE * 1j, "real numbers", None),
    ],
)
def test_an_image_that_does_not_fit_is_refused_with_a_cure(stored, value, message, cure):
    options = {"dtype": "uint16", "channels": 13}
    with pytest.raises(StokerError, match=f"sample 0.*'image'.*{message}"):
        stored(value, **options)
    if cure:
        expected = np.moveaxis(value, 0, 2) if "layout" in cure else value
        np.testing.assert_array_equal(stored(value, **options | cure), expected)


@pytest.mark.parametrize(
    "value",
    [SCENE, bands(5, 6, 0, 1, "float32")[..., 0], bands(5, 6, 0, 7, "uint8"), SCENE.astype(np.int16)[..., :3]],
    ids=lambda value: f"{value.dtype}{value.shape}",
)
@pytest.mark.parametrize("is_file", [False, True])
def test_an_8_bit_field_advises_the_field_that_keeps_every_value(stored, value, is_file):
    source = value if not is_file else interleaved_tiff(value) if value.ndim == 3 else tiff(value)
    with pytest.raises((StokerError, UserWarning)) as caught, warnings.catch_warnings(action="error"):
        stored(source)
    assert np.array_equal(stored(source, **advised_options(str(caught.value))), np.atleast_3d(value))


def advised_options(message):
    dtype, channels = re.search(r"ImageField\(dtype='(\w+)', channels=(\d+)\) keeps every value", message).groups()
    return {"dtype": dtype, "channels": int(channels)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int16"}, "dtype must be one of 'uint8', 'uint16', 'float32'"),
        ({"channels": 0}, "channels"),
        ({"channels": 2, "mode": "L"}, "Leave the mode out"),
        ({"dtype": "uint16", "codec": "jpeg"}, "codec='jpeg' does not apply"),
        ({"channels": 13, "max_resolution": 64}, "max_resolution=64 does not apply"),
    ],
)
def test_options_that_would_change_values_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ImageField(**options)


def test_bad_tiffs_and_a_missing_extra_are_named(stored, monkeypatch):
    data, options = interleaved_tiff(SCENE), {"dtype": "uint16", "channels": 13}
    with pytest.raises(StokerError, match="TIFF cannot be read"):
        stored(data[: len(data) // 2], **options)
    with monkeypatch.context() as patch, pytest.raises(StokerError, match="STOKER_MAX_IMAGE_PIXELS"):
        patch.setenv("STOKER_MAX_IMAGE_PIXELS", "1000")
        stored(data, **options)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(StokerError, match=r"stoker\[tiff\]"):
        stored(data, **options)


def test_real_satellite_tiles_load_exactly(tmp_path, real_data):
    paths = sorted((real_data / "eurosat").rglob("*.tif"))
    path = write(tmp_path / "a.stoker", {"image": ImageField(dtype="uint16", channels=13)}, paths)
    expected = [pytest.importorskip("tifffile").imread(each) for each in paths]
    assert np.array_equal(load(path, [SimpleRGBImageDecoder()]), expected)


@pytest.mark.parametrize("count", [0, 1])
def test_a_reader_without_the_feature_bit_refuses_the_file(tmp_path, monkeypatch, count):
    path = write(tmp_path / "a.stoker", {"image": ImageField(dtype="uint16", channels=13)}, [(SCENE,)] * count)
    monkeypatch.setattr(layout, "KNOWN_FEATURES", layout.TILES)
    with pytest.raises(StokerError, match="feature flags 0x2"):
        Dataset(path)


def frozen_images():
    """The one sample of `frozen/v1-deep.stoker`, which `write_frozen` wrote once. Never write that file again."""
    rows, columns, numbers = np.indices((18, 35, 3))
    floats = (rows * 0.25 - columns * 1.5 + numbers).astype(np.float32)[..., :2]
    floats[0, :4, 0] = np.nan, np.inf, -np.inf, -0.0
    return {
        "uint16": (rows * 3000 + columns * 7 + numbers * rows).astype(np.uint16),
        "float32": floats,
        "many": np.arange(2 * 260).reshape(1, 2, 260).astype(np.uint8),
    }


def write_frozen(path):
    fields = {name: ImageField(dtype=image.dtype, channels=image.shape[2]) for name, image in frozen_images().items()}
    return write(path, fields, [frozen_images()])


def test_the_frozen_file_stays_readable_and_is_what_the_docs_say(tmp_path):
    assert hashlib.sha256(FROZEN.read_bytes()).hexdigest() == FROZEN_SHA256
    assert write_frozen(tmp_path / "again.stoker").read_bytes() == FROZEN.read_bytes()
    (by_the_docs,), (batch,) = read_file(FROZEN.read_bytes())[1], Loader(FROZEN)
    for number, (name, image) in enumerate(frozen_images().items()):
        for found in (Dataset(FROZEN)[0][number], by_the_docs[name], batch[number][0].numpy()):
            assert (found.dtype, found.shape, found.tobytes()) == (image.dtype, image.shape, image.tobytes())
