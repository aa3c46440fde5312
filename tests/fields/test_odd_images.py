"""Awkward real files give what Pillow gives, through the compiled loader."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import load, write_images

from stoker import Dataset
from stoker.dataset_format.access.opening import open_storage
from stoker.fields.decoders import CenterCropRGBImageDecoder, SimpleRGBImageDecoder
from stoker.fields.image.record import INDEXED_JPEG

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


@pytest.fixture(scope="module")
def odd_paths(real_data):
    paths = sorted((real_data / "odd").glob("*/*"))
    assert len(paths) == 125
    return paths


def by_pillow(path, mode):
    with Image.open(path) as image:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow's result is not the right one: it clips 16-bit gray, so that nearly all is white.
        levels = np.asarray(image).astype(int)
        alpha = 255 * (levels != image.info.get("transparency", -1))
        image = Image.fromarray(np.dstack([np.rint(levels / 257), alpha]).astype(np.uint8))
    return (image.convert("RGB") if image.mode == "LAB" else image).convert(mode)


def assert_accurate(differences):
    errors = {name: np.abs(difference).mean() for name, difference in differences.items()}
    assert np.mean(list(errors.values())) <= 0.75
    assert {name: error for name, error in errors.items() if error > 4} == {}
    assert sum(error > 2 for error in errors.values()) <= len(errors) // 100
    assert abs(np.mean([difference.mean() for difference in differences.values()])) <= 0.1


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_crops_of_odd_files_match_pillow(tmp_path, odd_paths, mode):
    path = write_images(tmp_path / "odd.stoker", odd_paths, mode=mode)
    dataset, crops, differences = Dataset(path), load(path, [CenterCropRGBImageDecoder(64, 1.0)]), {}
    for index, source in enumerate(odd_paths):
        image = by_pillow(source, mode)
        np.testing.assert_array_equal(dataset[index][0], np.atleast_3d(np.asarray(image)), source.name)
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        # Band by band, since Pillow would weigh colour by alpha, and to a loader alpha is one more channel.
        bands = image.crop((left, top, left + side, top + side)).split()
        expected = np.dstack([band.resize((64, 64), Image.Resampling.BILINEAR) for band in bands])
        differences[source.name] = crops[index].astype(int) - expected
    assert_accurate(differences)


def test_whole_odd_files_match_pillow_and_only_indexed_jpegs_differ_at_all(tmp_path, odd_paths):
    differences, fast = {}, set()
    for source in odd_paths:
        path = write_images(tmp_path / f"{source.name}.stoker", [source])
        difference = load(path, [SimpleRGBImageDecoder()])[0].astype(int) - np.asarray(by_pillow(source, "RGB"))
        differences[source.name] = difference
        if open_storage(path).records(0)["codec"][0] == INDEXED_JPEG:
            fast.add(source.name)
        else:
            assert not difference.any(), source.name
    assert_accurate(differences)
    assert fast >= {f"landscape_orientation_{number}.jpg" for number in range(9)}
