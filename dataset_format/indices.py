"""Validation of sample indices that users give."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .errors import UsageError
from .layout import Array


def checked_indices(indices: Iterable[Any], length: int | None) -> Array:
    """A private int64 copy of `indices`, each within a dataset of `length` samples."""
    array = np.array(list(indices) if not hasattr(indices, "__array__") else np.asarray(indices))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        advice = " For a mask, pass np.flatnonzero(mask)" if array.dtype == bool else ""
        raise UsageError(f"indices must be a flat list of integers, not {array.dtype} of shape {array.shape}.{advice}")
    outside = (array < 0) if length is None else (array < 0) | (array >= length)
    if outside.any():
        extent = "" if length is None else f" of {length} samples"
        raise UsageError(f"indices holds {array[outside][0]}, which is out of range for the dataset{extent}")
    return array.astype(np.int64, copy=False)
