"""Checks of users' arguments that name the argument, the rule and the value."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

from .errors import UsageError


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
    """A size given as (height, width) or as the side of a square."""
    try:
        height, width = (value, value) if isinstance(value, numbers.Number) else value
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
