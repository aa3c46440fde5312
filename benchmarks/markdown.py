"""Markdown tables and their cells."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .ratios import Outcome, Spread, ratio


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def rate_cell(outcome: Outcome) -> str:
    return Spread.of(outcome["rates"]).text(",.0f") if outcome["rates"] else f"{outcome['status']}: {outcome['reason']}"


def ratio_cell(outcome: Outcome, baseline: Outcome, style: str = ".2f") -> str:
    spread = ratio(outcome, baseline)
    return spread.text(style) if spread else ""
