"""The colour transforms. They take uint8 images, gray or RGB, and give what torchvision gives on PIL images."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from ...dataset_format.arguments import probability, real_number, whole_number
from ...dataset_format.errors import UsageError
from ..imaging.adjust import (
    AUTOCONTRAST,
    BRIGHTNESS,
    CONTRAST,
    EQUALIZE,
    HUE,
    POSTERIZE,
    SATURATION,
    SHARPNESS,
    SOLARIZE,
)
from .adjusting import Adjusting, Change

Jitter: TypeAlias = float | Sequence[float] | None

#: Far beyond any use, and small enough that levels times a factor stay finite in float32.
_LARGEST_FACTOR = 1e30


class ColorJitter(Adjusting):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: A range (low, high) of factors, or a number `x` for the range `max(0, 1 - x)` to `1 + x`.
        contrast: Likewise.
        saturation: Likewise.
        hue: A range of turns of the colour wheel, within -0.5 to 0.5, or a number `x` for `-x` to `x`.
    """

    def __init__(
        self, brightness: Jitter = None, contrast: Jitter = None, saturation: Jitter = None, hue: Jitter = None
    ) -> None:
        self.brightness, self.contrast, self.saturation, self.hue = brightness, contrast, saturation, hue
        self._changes()

    def _changes(self) -> list[Change]:
        return [
            *_jitter(BRIGHTNESS, "brightness", self.brightness),
            *_jitter(CONTRAST, "contrast", self.contrast),
            *_jitter(SATURATION, "saturation", self.saturation),
            *_jitter(HUE, "hue", self.hue),
        ]


def _jitter(kind: int, name: str, value: Any) -> list[Change]:
    centre, least, most = (0, -0.5, 0.5) if kind == HUE else (1, 0, None)
    if value is None or isinstance(value, numbers.Number):
        reach = real_number(name, value or 0, 0, most)
        low, high = max(centre - reach, least), centre + reach
    else:
        try:
            low, high = value
        except (TypeError, ValueError):
            raise UsageError(f"{name} must be a number or a pair (low, high), not {value!r}") from None
        if real_number(name, low, least, most) > real_number(name, high, least, most):
            raise UsageError(f"{name} must be a pair with low <= high, not {value!r}")
    return [] if low == high == centre else [Change(kind, min(low, _LARGEST_FACTOR), min(high, _LARGEST_FACTOR))]


class Occasional(Adjusting):
    """One fixed change, made with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability("p", p)
        self._changes()


class RandomGrayscale(Occasional):
    """Turns each image gray with probability `p`. It keeps its number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _changes(self) -> list[Change]:
        return [Change(SATURATION)]


class RandomSolarize(Occasional):
    """With probability `p`, inverts the levels of at least `threshold`, which runs from 0 to 256."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = threshold
        super().__init__(p)

    def _changes(self) -> list[Change]:
        threshold = real_number("threshold", self.threshold, 0, 256)
        if 0 < threshold < 1:
            raise UsageError(
                f"threshold={threshold} looks like one for pixels from 0 to 1, but these run from 0 to 255. "
                f"Give {threshold * 255:g}"
            )
        return [Change(SOLARIZE, threshold, threshold)]


class RandomPosterize(Occasional):
    """With probability `p`, keeps only the highest `bits` of each level, from 0 to 8."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = bits
        super().__init__(p)

    def _changes(self) -> list[Change]:
        bits = whole_number("bits", self.bits, 0, 8)
        return [Change(POSTERIZE, bits, bits)]


class RandomInvert(Occasional):
    """Turns each image into its negative with probability `p`."""

    def _changes(self) -> list[Change]:
        return [Change(SOLARIZE)]


class RandomAutocontrast(Occasional):
    """With probability `p`, stretches each channel so that its levels run from 0 to 255."""

    def _changes(self) -> list[Change]:
        return [Change(AUTOCONTRAST)]


class RandomEqualize(Occasional):
    """With probability `p`, flattens the histogram of each channel."""

    def _changes(self) -> list[Change]:
        return [Change(EQUALIZE)]


class RandomAdjustSharpness(Occasional):
    """With probability `p`, changes the sharpness: a factor of 0 blurs, 1 changes nothing, and 2 sharpens."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = sharpness_factor
        super().__init__(p)

    def _changes(self) -> list[Change]:
        factor = min(real_number("sharpness_factor", self.sharpness_factor, 0), _LARGEST_FACTOR)
        return [Change(SHARPNESS, factor, factor)]
