"""The records of a video. Its one value is laid out like a small dataset of images: samples, and then index rows."""

from __future__ import annotations

import numpy as np

from ...dataset_format.common.lazy import import_extra
from ...dataset_format.common.limits import VIDEO_FRAMES, check_image_size
from ...dataset_format.description import Description, FieldEntry
from ...dataset_format.layout import record_name
from ..image.record import COEFFICIENT_TILES, ENCODED, IMAGE_RECORD, SAMPLE_TILES

#: A frame's `codec` is that of an image. Kept packets have the one that tells the image kernel to ask Python.
PACKETS = ENCODED
STORAGE_KINDS = {PACKETS: "kept packets", COEFFICIENT_TILES: "coefficient tiles", SAMPLE_TILES: "sample tiles"}

#: Height and width are those of the upright frames.
VIDEO_RECORD = np.dtype(
    [
        ("data_ptr", "<u8"),
        ("rows_offset", "<u8"),  # Where the frames' rows start within the value.
        ("duration", "<f8"),  # In seconds, until the last frame ends.
        ("frames", "<u4"),
        ("height", "<u4"),
        ("width", "<u4"),
        ("seed", "<u4"),  # The checksum of a frame's row starts from this plus the frame's number.
        ("codec", "u1"),  # The least and the greatest of the frames' codecs.
        ("last_codec", "u1"),
        ("is_regular", "u1"),  # Whether the mean rate tells each frame's time to within a quarter of a frame.
    ]
)

#: `time` is in seconds from the first frame. `stamp` counts the frame's values before the packet that begins it.
TIMING_RECORD = np.dtype([("time", "<f8"), ("stamp", "<i8")])

FRAME_SCHEMA = Description(
    (FieldEntry("image", "image", {"mode": "RGB"}, IMAGE_RECORD), FieldEntry("timing", "custom", {}, TIMING_RECORD))
)
#: A frame's row is an ordinary index row, with its two records under these names.
FRAME_ROW = FRAME_SCHEMA.row_type
IMAGE, TIMING = record_name(0), record_name(1)

#: Some containers round times to milliseconds, so a frame that starts this much early is taken to be on time.
TIME_TOLERANCE = 0.001


def require_pyav(purpose: str) -> None:
    """Call this before importing a module that imports PyAV."""
    import_extra("av", "video", purpose)


def check_video_size(frames: int, height: int, width: int) -> None:
    VIDEO_FRAMES.check(frames, "the video has at least")
    check_image_size(height, width, "a frame")
