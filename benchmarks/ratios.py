"""Medians, spreads and ratios of a race's outcomes."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .roster import STOKER

#: An entrant's result as the JSON holds it: `status`, `rates` (one a round, or none), and a `reason` unless "ok".
Outcome = dict[str, Any]
#: The outcomes by workload, then by contender.
Races = Mapping[str, Mapping[str, Outcome]]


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
    return {name: outcome for name, outcome in outcomes.items() if name != STOKER and outcome["rates"]}


def fastest_peer(outcomes: Mapping[str, Outcome]) -> str | None:
    return max(finished_peers(outcomes), key=lambda name: median_rate(outcomes[name]), default=None)
