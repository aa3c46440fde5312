"""Storing an image with every value that it has, for an `ImageField` that is given a `dtype` or `channels`.

Nothing here passes through one of Pillow's modes. A value that the field's dtype cannot hold exactly is refused.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from .arrays import read_values
from .encoding import StoredImage
from .formats import ARRAY_ADVICE
from .record import DTYPES, SAMPLE_TILES


def store_values(value: Any, dtype: np.dtype[Any], channels: int, layout: str, apply_orientation: bool) -> StoredImage:
    from .tiling import pack_samples

    values = read_values(value, layout, apply_orientation)
    if values.shape[2] != channels:
        raise UsageError(_wrong_bands(values.shape, channels, layout))
    if (exact := _exactly_as(values, dtype)) is None:
        raise UsageError(_wrong_values(values, dtype))
    return StoredImage(SAMPLE_TILES, pack_samples(exact), *values.shape[:2])


def _exactly_as(values: Array, dtype: Any) -> Array | None:
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        # The first test misses an int64 that float64 rounds too, and the second a negative number that wraps around.
        are_same = (
            np.array_equal(each, values, equal_nan=True) for each in (converted, converted.astype(values.dtype))
        )
        return converted if all(are_same) else None


def _wrong_bands(shape: tuple[int, ...], channels: int, layout: str) -> str:
    found = f"the image has {shape[2]} band{'s' * (shape[2] != 1)}, but the field has {channels}"
    if shape[0 if layout == "hwc" else 1] == channels:
        other = "chw" if layout == "hwc" else "hwc"
        return f"{found}. For an array with the other order of axes, pass layout={other!r}"
    return f"{found}. All images of a field have one number of bands. If it is {shape[2]}, pass channels={shape[2]}"


def _wrong_values(values: Array, dtype: np.dtype[Any]) -> str:
    finite = values[np.isfinite(values)]
    span = f", from {finite.min():g} to {finite.max():g}," if finite.size else ""
    wider = next((name for name in DTYPES if _exactly_as(values, name) is not None), None)
    rounding = f"Round them to float32 first, with astype, if that is precise enough. {ARRAY_ADVICE}"
    cure = rounding if wider is None else f"Pass dtype={wider!r}"
    return f"the image has {values.dtype.name} values{span} that {dtype.name} cannot hold exactly. {cure}"
