"""Changed JPEGs through the reader of coefficients, and what it accepts through the packer and back to a JPEG."""

import os

import numpy as np
from support import encode, picture

from stoker import LimitError
from stoker.dataset_format.common.limits import IMAGE_PIXELS
from stoker.fields.jpeg.reading import read_coefficients
from stoker.fields.jpeg.writing import write_jpeg
from stoker.fields.tiles.coefficient_packing import pack_coefficients, unpack_coefficients

from .mutations import mutate_bytes


class CoefficientReaderTarget:
    def __init__(self, folder):
        os.environ[IMAGE_PIXELS.variable] = "1000000"  # A changed size may otherwise take a gigabyte, by right.
        rng, self.jpegs = np.random.default_rng(0), []
        for number in range(96):
            pixels = picture(*rng.integers(5, 40, 2), number, channels=3 if number % 4 else 1)
            if number % 7 == 0:
                pixels = rng.integers(0, 256, pixels.shape, np.uint8)
            options = {"subsampling": max(number % 4 - 1, 0), "quality": int(rng.choice([10, 75, 100]))}
            options |= {"progressive": number % 3 == 0, "restart_marker_blocks": number // 4 % 4}
            self.jpegs.append(encode(pixels, optimize=number % 5 != 0, **options))

    def run(self, rng):
        data = bytearray(rng.choice(self.jpegs))
        mutate_bytes(data, rng, rng.choice([2, data.index(b"\xff\xda")]), resize=True)
        try:
            coefficients = read_coefficients(bytes(data))
        except LimitError:
            coefficients = None
        if coefficients is None:
            return "refused"
        orientation = rng.choice([1, 6])
        # Whatever is stored must also export. That takes as long as the rest, so only some cases try it.
        if rng.random() < 0.2 and (tiles := pack_coefficients(coefficients, orientation)) is not None:
            assert write_jpeg(unpack_coefficients(tiles, orientation)) is not None
        return "read"


TARGETS = (CoefficientReaderTarget,)
