"""Training for a loop that normalises on the GPU."""

from ..image_sets import RESIZED
from ..workload import Output, Recipe, Workload

WORKLOAD = Workload(
    "train-uint8",
    "as train, with uint8 output",
    RESIZED,
    Recipe.RANDOM_CROP,
    outputs=(Output(dtype="uint8"),),
    position=2,
)
