"""The example of 13-band segmentation learns, which it could not if the masks did not follow their images."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support.augmenting import one_torch_thread  # noqa: F401
from support.deep import bands, interleaved_tiff
from support.sources import put

pytestmark = pytest.mark.integration


def train(folder, work):
    pytest.importorskip("tifffile")
    return runpy.run_path(str(Path(__file__).parents[3] / "examples" / "multispectral.py"))["main"](folder, work)


def test_it_learns_classes_that_differ_only_in_the_last_bands(tmp_path):
    tiles = {
        number: bands(32, 32, number) // 16 + np.uint16(9000) * (np.arange(13) == number) for number in (10, 11, 12)
    }
    folder = put(tmp_path / "in", {f"{number}/a.tif": interleaved_tiff(tile) for number, tile in tiles.items()})
    assert train(folder, tmp_path) > 0.95


def test_it_learns_real_tiles(tmp_path, real_data):
    assert train(real_data / "eurosat", tmp_path) > 0.9
