"""What a workload is, and what a contender is given to run one."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .corpus import Corpus
from .image_sets import ImageSet

MEAN = np.array([0.485, 0.456, 0.406]) * 255
STD = np.array([0.229, 0.224, 0.225]) * 255
CENTRE_RATIO = 224 / 256
TRANSLATE_PIXELS = 2
CUTOUT_PIXELS = 4
FILL = (124, 116, 104)

#: Each call runs one epoch. A batch is a torch tensor for each of the workload's outputs, then the labels.
Epochs = Callable[[], Iterable[Sequence[Any]]]
Settings = Mapping[str, Any]


class UnsupportedError(Exception):
    """The contender has no way to run this workload."""


class Recipe(enum.Enum):
    """The pipelines that the modules in `contenders/` know."""

    RANDOM_CROP = "random-resized crop, flip"
    PLAIN_CROP = "random crop without resizing, flip"
    CENTRE_CROP = "centre crop"
    TRANSLATE_CUTOUT = "flip, translate, cutout"


class Output(NamedTuple):
    """One sample's share of a tensor in the batch. Any strides will do. A first output of floats is normalised.

    An axis of -1 is the height or the width of the batch, which varies.
    """

    shape: tuple[int, ...] = (3, 224, 224)
    dtype: str = "float32"


@dataclass(frozen=True)
class Workload:
    """One row of the results.

    `recipe` is a `Recipe`, or a function for each contender that can run the workload. Such a function
    runs in the contender's environment, so it imports its library in its body.
    `faithful` says that the first output keeps its picture's colours and that labels are not mixed.
    Where sizes vary, `allows_size` tells which heights and widths an image may have. If the batch `is_padded`, its
    second output is the pixel mask.
    """

    name: str
    description: str
    images: ImageSet
    recipe: Recipe | Mapping[str, Callable[[Job], Epochs]]
    outputs: tuple[Output, ...] = (Output(),)
    batch_size: int = 128
    faithful: bool = True
    position: int = 100
    allows_size: Callable[[int, int], bool] | None = None
    is_padded: bool = False
    #: For a contender whose file must hold more than images and labels, the function that writes it.
    writers: Mapping[str, Callable[[Job, Path], None]] = field(default_factory=dict)

    @property
    def side(self) -> int:
        return self.outputs[0].shape[-1]

    @property
    def normalised(self) -> bool:
        return self.outputs[0].dtype != "uint8"

    @property
    def bytes_per_sample(self) -> int | None:
        """None if the size varies from batch to batch."""
        if any(-1 in output.shape for output in self.outputs):
            return None
        return sum(math.prod(output.shape) * np.dtype(output.dtype).itemsize for output in self.outputs)


@dataclass(frozen=True)
class Job:
    """`file` is the corpus in the contender's own format, if it has one."""

    workload: Workload
    corpus: Corpus
    file: Path
    workers: int
    settings: Settings
