"""A thread's scratch memory follows the image in hand, not the tallest and the widest of a file together."""

import re

import numpy as np
from support import encode, write_images

from stoker import Loader
from stoker.fields.decoders import ResizeRGBImageDecoder


def test_a_wide_and_a_tall_image_do_not_reserve_scratch_for_a_square_of_both(tmp_path):
    flat = [np.full((*size, 3), level, np.uint8) for size, level in (((3000, 16000), 40), ((16000, 1170), 200))]
    path = write_images(tmp_path / "a.stoker", [encode(pixels, quality=100) for pixels in flat])
    # With "nearest" every pixel is decoded, so the wide image's planes do not fit the scratch.
    loader = Loader(path, 2, pipelines={"image": [ResizeRGBImageDecoder(32, interpolation="nearest")]})
    number, unit = re.search(r"([\d.]+) ([kMG])B of scratch a thread", str(loader.explain())).groups()
    assert float(number) * {"k": 1e3, "M": 1e6, "G": 1e9}[unit] < flat[0].nbytes
    ((images, _),) = loader
    assert (np.asarray(images[0]) == 40).all() and (np.asarray(images[1]) == 200).all()
