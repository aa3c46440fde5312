"""Tiles stay readable, are what the docs say, and are written with the same bytes on every CPU.

`frozen/v1-tiles.stoker` was written once by `write_tiles`. Never write it again: a new layout gets a new file.
"""

import hashlib
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from spec_reader import read_file
from support import encode, load, write

from stoker import Dataset
from stoker.fields import BytesField, ImageField
from stoker.fields.decoders import SimpleRGBImageDecoder

FROZEN = Path(__file__).parents[1] / "frozen" / "v1-tiles.stoker"
FROZEN_SHA256 = "e6c9de712b48c9c4823e89d5b45b9cf0d97f4862a4daebf61bfea3b0c744c31c"
HEIGHT, WIDTH = 72, 80
FIELDS = {"image": ImageField("tiled"), "source": BytesField()}


def write_tiles(path):
    """Each image beside the file that it was made from: four JPEGs, then a PNG."""
    rows, columns = np.indices((HEIGHT, WIDTH))
    pixels = np.dstack([3 * columns, 3 * rows, 100 + (rows // 5 + columns // 7) % 3 * 20]).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    sources = [
        encode(pixels, quality=90),
        encode(pixels, progressive=True, subsampling="4:4:4"),
        encode(pixels[..., :1]),
        encode(np.rot90(pixels), subsampling="4:2:2", exif=exif),
        encode(pixels, "PNG"),
    ]
    return write(path, FIELDS, [(source, source) for source in sources])


@pytest.fixture(scope="module")
def sources():
    return [bytes(source) for _, source in Dataset(FROZEN)]


@pytest.fixture(scope="module")
def expected(sources):
    return np.stack([ImageOps.exif_transpose(Image.open(io.BytesIO(source))).convert("RGB") for source in sources])


def assert_like_pillows(images, expected):
    """Another inverse DCT rounds a JPEG differently. The PNG is exact."""
    errors = np.abs(np.asarray(images, np.int16) - expected)
    assert errors.max() <= 4 and errors.mean(axis=(1, 2, 3)).max() < 0.6 and not errors[-1].any()


def test_the_file_is_unchanged():
    assert hashlib.sha256(FROZEN.read_bytes()).hexdigest() == FROZEN_SHA256


def test_a_dataset_gives_pillows_pixels(expected):
    np.testing.assert_array_equal([image for image, _ in Dataset(FROZEN)], expected)


def test_a_loader_reads_it(expected):
    assert_like_pillows(load(FROZEN, [SimpleRGBImageDecoder()]), expected)


def test_the_reader_that_was_written_from_the_docs_reads_it(expected):
    description, samples = read_file(FROZEN.read_bytes())
    assert description["fields"][0]["ranges"]["codec"] == [3, 4]
    assert_like_pillows([sample["image"] for sample in samples], expected)


def test_its_sources_are_tiled_to_the_same_bytes_today(tmp_path, sources):
    again = write(tmp_path / "again.stoker", FIELDS, [(source, source) for source in sources])
    assert again.read_bytes() == FROZEN.read_bytes()
