"""A thread's scratch memory follows the image in hand, not the tallest and the widest of a file together."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import encode, picture, write_images

from stoker import Loader
from stoker.fields.decoders import ResizeRGBImageDecoder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory from /proc")


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def test_a_wide_and_a_tall_image_do_not_reserve_scratch_for_a_square_of_both(tmp_path):
    def loader_of(path):  # With "nearest" every pixel is decoded, so the planes are as large as they can be.
        return Loader(path, 2, 8, pipelines={"image": [ResizeRGBImageDecoder(32, interpolation="nearest")]})

    flat = [np.full((*size, 1), level, np.uint8) for size, level in (((3000, 16000), 40), ((16000, 1170), 200))]
    path = write_images(tmp_path / "a.stoker", [encode(pixels, quality=100) for pixels in flat])
    list(
        loader_of(write_images(tmp_path / "small.stoker", [encode(picture(99, 99))] * 2))
    )  # Compiles, and starts threads.
    before, loader = megabytes("VmSize"), loader_of(path)
    ((images, _),) = loader
    assert (np.asarray(images[0]) == 40).all() and (np.asarray(images[1]) == 200).all()
    assert megabytes("VmSize") - before < 8 * 16000 * 3000 * 3 * 2 >> 20  # Twice the larger image for each thread.
