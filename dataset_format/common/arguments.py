"""Checking and converting users' arguments. Each error names the argument, the rule that it breaks and its value."""

from __future__ import annotations

import math
import numbers
import operator
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from .errors import UsageError
from .memory import Array


def whole_number(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r}") from None
    _check_range(name, number, least, most)
    return number


def real_number(name: str, value: Any, least: float | None = None, most: float | None = None) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise UsageError(f"{name} must be a finite number, not {value!r}")
    _check_range(name, float(value), least, most)
    return float(value)


def probability(name: str, value: Any) -> float:
    return real_number(name, value, 0, 1)


def positive_range(name: str, value: Any) -> tuple[float, float]:
    try:
        low, high = value
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a pair (low, high), not {value!r}") from None
    if not 0 < real_number(name, low) <= real_number(name, high):
        raise UsageError(f"{name} must be a pair with 0 < low <= high, not {value!r}")
    return float(low), float(high)


def image_size(name: str, value: Any) -> tuple[int, int]:
    """A size given as (height, width) or as the side of a square, which torchvision also takes in a list."""
    try:
        sides = [value] if isinstance(value, numbers.Number) else list(value)
        height, width = sides * 2 if len(sides) == 1 else sides
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be (height, width) or one number, not {value!r}") from None
    return whole_number(name, height, 1), whole_number(name, width, 1)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def _check_range(name: str, number: float, least: float | None, most: float | None) -> None:
    if (least is not None and number < least) or (most is not None and number > most):
        rule = (
            f"at least {least}" if most is None else f"at most {most}" if least is None else f"from {least} to {most}"
        )
        raise UsageError(f"{name} must be {rule}, not {number}")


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


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def parse_size(name: str, value: int | float | str) -> int:
    """The bytes that an argument names: a number, or text such as "500MB" or "1.5 GiB"."""
    size = 0.0
    if isinstance(value, str):
        if match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", value.strip().lower()):
            size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < 2**63:
        raise UsageError(f'{name} must be a positive number of bytes, or text such as "500MB", not {value!r}')
    return round(size)
