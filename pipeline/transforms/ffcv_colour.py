"""FFCV's colour transforms: each is one of `ColorJitter`'s changes, made with a probability."""

from __future__ import annotations

from typing import ClassVar

from ...dataset_format.arguments import real_number
from ..imaging.adjust import BRIGHTNESS, CONTRAST, SATURATION
from .adjusting import Change
from .colour import Occasional, _jitter


class _RandomFactor(Occasional):
    _kind: ClassVar[int]

    def __init__(self, magnitude: float, p: float = 0.5) -> None:
        self.magnitude = magnitude
        super().__init__(p)

    def _changes(self) -> list[Change]:
        return _jitter(self._kind, "magnitude", real_number("magnitude", self.magnitude, 0))


class RandomBrightness(_RandomFactor):
    """With probability `p`, scales the brightness by a factor from `max(0, 1 - magnitude)` to `1 + magnitude`."""

    _kind = BRIGHTNESS


class RandomContrast(_RandomFactor):
    """With probability `p`, scales the contrast by a factor from `max(0, 1 - magnitude)` to `1 + magnitude`."""

    _kind = CONTRAST


class RandomSaturation(_RandomFactor):
    """With probability `p`, scales the saturation by a factor from `max(0, 1 - magnitude)` to `1 + magnitude`."""

    _kind = SATURATION
