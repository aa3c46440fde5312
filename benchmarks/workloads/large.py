"""Training from camera-sized files."""

from ..image_sets import MOSAICS
from ..workload import Recipe, Workload

WORKLOAD = Workload(
    "large",
    "12-megapixel JPEGs; random-resized crop to 224, flip, normalise",
    MOSAICS,
    Recipe.RANDOM_CROP,
    batch_size=16,  # FFCV keeps a full-size image for each sample of five batches: 23 GB at 128.
    position=7,
)
