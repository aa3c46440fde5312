"""Crops of large lossless files at their own resolution, as in segmentation of street scenes."""

from ..image_sets import LARGE_PNGS
from ..workload import Output, Recipe, Workload

WORKLOAD = Workload(
    "png-large",
    "2048×1024 PNGs; random 768×768 crop without resizing, flip, normalise",
    LARGE_PNGS,
    Recipe.PLAIN_CROP,
    outputs=(Output((3, 768, 768)),),
    batch_size=16,
    position=9,
)
