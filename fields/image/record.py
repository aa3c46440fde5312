"""The fixed-size record that describes each image in a dataset's index."""

from __future__ import annotations

import numpy as np

from ...dataset_format.common.memory import Array

#: The values of a record's `codec`: pixels in HWC order; a JPEG with its index; any other file that Pillow reads;
#: a JPEG's coefficients in tiles; pixels in tiles.
RAW, INDEXED_JPEG, ENCODED, COEFFICIENT_TILES, SAMPLE_TILES = range(5)
STORAGE_KINDS = ("raw", "indexed JPEG", "decoded by Pillow", "coefficient tiles", "sample tiles")

#: Height and width are those of the upright image. Raw pixels are stored upright.
IMAGE_RECORD = np.dtype(
    [
        ("data_ptr", "<u8"),
        ("index_ptr", "<u8"),
        ("height", "<u4"),
        ("width", "<u4"),
        ("codec", "u1"),
        ("channels", "u1"),
        ("bit_depth", "u1"),
        ("orientation", "u1"),  # The turn or mirroring that the decoder must apply, as in EXIF: 1 to 8.
    ]
)

CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}

#: The types that an image's values can have. An image is *deep* unless it is uint8 and has one of the modes above.
DTYPES = ("uint8", "uint16", "float32")
#: An image has at most as many bands as a TIFF can. Its record, which has one byte for them, counts only up to 255.
MOST_CHANNELS, MOST_RECORDED_CHANNELS = 65535, 255


def count_kinds(records: Array) -> dict[str, int]:
    """How many of these images are stored in each way that occurs."""
    counts = np.bincount(records["codec"], minlength=len(STORAGE_KINDS)).tolist()
    return {kind: count for kind, count in zip(STORAGE_KINDS, counts, strict=False) if count}
