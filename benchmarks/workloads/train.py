"""ImageNet training from JPEGs stored at FFCV's published setting."""

from ..image_sets import RESIZED
from ..workload import Recipe, Workload

WORKLOAD = Workload(
    "train",
    "JPEG, at most 512 px; random-resized crop to 224, flip, normalise",
    RESIZED,
    Recipe.RANDOM_CROP,
    position=1,
)
