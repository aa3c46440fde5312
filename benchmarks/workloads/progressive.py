"""Training from progressive JPEGs, which are common in data gathered from the web."""

from ..image_sets import PROGRESSIVE
from ..workload import Recipe, Workload

WORKLOAD = Workload(
    "progressive",
    "as train, from progressive JPEGs",
    PROGRESSIVE,
    Recipe.RANDOM_CROP,
    position=7,
)
