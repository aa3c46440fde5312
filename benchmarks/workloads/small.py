"""CIFAR-style training, where the cost of each sample's bookkeeping shows."""

from ..image_sets import THUMBNAILS
from ..workload import Output, Recipe, Workload

WORKLOAD = Workload(
    "small",
    "32×32 pixels; flip, translate 2, cutout 4, normalise",
    THUMBNAILS,
    Recipe.TRANSLATE_CUTOUT,
    outputs=(Output((3, 32, 32)),),
    batch_size=512,
    position=6,
)
