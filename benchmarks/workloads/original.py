"""Training from the JPEGs as they came."""

from ..image_sets import ORIGINAL
from ..workload import Recipe, Workload

WORKLOAD = Workload(
    "original",
    "untouched JPEGs; random-resized crop to 224, flip, normalise",
    ORIGINAL,
    Recipe.RANDOM_CROP,
    position=3,
)
