"""Byte counts for people."""

from __future__ import annotations

import numbers
import re

from .errors import UsageError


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
