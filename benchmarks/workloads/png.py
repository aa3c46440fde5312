"""Training from lossless files."""

from ..image_sets import PNGS
from ..workload import Recipe, Workload

WORKLOAD = Workload(
    "png",
    "as train, from PNGs",
    PNGS,
    Recipe.RANDOM_CROP,
    position=8,
)
