"""Laying reports out for a terminal."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..console import printable


def columns(rows: Sequence[Sequence[object]], indent: str = "  ") -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def brief(value: Any, length: int = 200) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= length else f"{text[:length]}... ({len(text):,} characters)"


def span(low: object, high: object) -> str:
    return str(low) if low == high else f"{low} to {high}"
