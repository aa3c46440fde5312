"""Training with no decoding."""

from ..image_sets import RAW
from ..workload import Recipe, Workload

WORKLOAD = Workload(
    "raw",
    "pixels, at most 256 px; random-resized crop to 224, flip, normalise",
    RAW,
    Recipe.RANDOM_CROP,
    position=5,
)
