"""Medians, spreads and ratios of a race's outcomes, and the Markdown cells and tables that show them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .roster import STOKER, STOKER_AUTO

#: An entrant's result as the JSON holds it: `status`, `rates` (one a round, or none), and a `reason` unless "ok".
Outcome = dict[str, Any]
#: The outcomes by workload, then by contender.
Races = Mapping[str, Mapping[str, Outcome]]
#: The statuses of contenders that did not enter a race. "not run" occurs where runs with different peers are joined.
LEFT_OUT = ("unsupported", "not run")


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        return cls(statistics.median(values), min(values), max(values))

    def text(self, style: str = ".2f") -> str:
        if self.low == self.high:
            return f"{self.median:{style}}"
        return f"{self.median:{style}} ({self.low:{style}}–{self.high:{style}})"


def median_rate(outcome: Outcome) -> float:
    """Zero for an entrant that gave no figure."""
    return float(statistics.median(outcome["rates"] or [0]))


def ratio(outcome: Outcome, baseline: Outcome) -> Spread | None:
    """The ratios within each round, or None unless both ran."""
    if not (outcome["rates"] and baseline["rates"]):
        return None
    return Spread.of([ours / theirs for ours, theirs in zip(outcome["rates"], baseline["rates"], strict=True)])


def finished_peers(outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    return {
        name: outcome for name, outcome in outcomes.items() if name not in (STOKER, STOKER_AUTO) and outcome["rates"]
    }


def fastest_peer(outcomes: Mapping[str, Outcome]) -> str | None:
    """Among those that read the workload's files on the CPU. Others have the setting `store` or `device`."""
    alike = [
        name
        for name, peer in finished_peers(outcomes).items()
        if not {"store", "device"} & set(peer.get("settings", ()))
    ]
    return max(alike, key=lambda name: median_rate(outcomes[name]), default=None)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def rate_cell(outcome: Outcome) -> str:
    return Spread.of(outcome["rates"]).text(",.0f") if outcome["rates"] else f"{outcome['status']}: {outcome['reason']}"


def ratio_cell(outcome: Outcome, baseline: Outcome, style: str = ".2f") -> str:
    spread = ratio(outcome, baseline)
    return spread.text(style) if spread else ""
