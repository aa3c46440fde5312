"""Checking and converting the `interpolation` and `fill` arguments, in the forms that torchvision accepts."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from ...dataset_format.common.arguments import real_number
from ...dataset_format.common.errors import UsageError
from .filters import BICUBIC, BILINEAR, NEAREST

Fill: TypeAlias = float | Sequence[float] | None

#: In place of an interpolation's code, this stands for bilinear or bicubic, drawn each time with equal chances.
EITHER = -1

# On PIL images, torchvision's two nearest modes give the same result.
_INTERPOLATIONS = {"nearest": NEAREST, "nearest-exact": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
# The values of Pillow's `Resampling`.
_PILLOW_NAMES = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def interpolation_code(interpolation: Any) -> int:
    """Return NEAREST, BILINEAR or BICUBIC for a name, torchvision's `InterpolationMode` or Pillow's `Resampling`."""
    name = getattr(interpolation, "value", interpolation)
    name = _PILLOW_NAMES.get(name) if isinstance(name, int) else name
    if not isinstance(name, str) or name not in _INTERPOLATIONS:
        raise UsageError(f"interpolation must be 'nearest', 'bilinear' or 'bicubic', not {interpolation!r}")
    return _INTERPOLATIONS[name]


def fill_values(fill: Fill) -> list[float]:
    """Return `fill` as a list of one number, or of one for each channel. For floats, they need not be finite."""
    if isinstance(fill, dict):
        raise UsageError(f"fill is the image's colour, not {fill!r}. A mask's label is set by MaskDecoder(fill=...)")
    levels: Any = [fill or 0] if isinstance(fill, numbers.Real | str | None) else fill
    if not hasattr(levels, "__len__") or not len(levels):
        raise UsageError(f"fill must be one level, or one for each channel, not {fill!r}")
    return [float(level) if isinstance(level, numbers.Real) else real_number("fill", level) for level in levels]


def fill_levels(fill: Fill) -> list[int]:
    """Like `fill_values`, for an 8-bit image: the numbers are integers from 0 to 255."""
    return [int(real_number("fill", level, 0, 255)) for level in fill_values(fill)]


def packed_fill(fill: Fill, channels: int) -> int:
    """Return `fill` as one integer, in which byte `n` is the level of channel `n`."""
    levels = fill_levels(fill)
    if len(levels) not in (1, channels):
        raise UsageError(f"fill has {len(levels)} levels, {fill!r}, but the image has {channels} channels")
    return int.from_bytes(bytes(levels * (channels // len(levels)))[:4], "little")
