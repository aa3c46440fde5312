"""ImageNet validation."""

from ..image_sets import RESIZED
from ..workload import Recipe, Workload

WORKLOAD = Workload(
    "validate",
    "JPEG, at most 512 px; centre crop 224/256, normalise",
    RESIZED,
    Recipe.CENTRE_CROP,
    position=4,
)
