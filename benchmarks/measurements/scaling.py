"""`train` from one thread to all cores."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..race import Entrant, race
from ..ratios import Races, rate_cell, ratio_cell, table
from ..roster import STOKER
from ..workloads.train import WORKLOAD

TITLE = "Scaling"


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    counts = sorted({bench.cores, *(2**power for power in range(bench.cores.bit_length()))})
    return race(bench, WORKLOAD, {str(count): Entrant(STOKER, count) for count in counts})


def describe(data: dict[str, Any]) -> str:
    rows = [[count, rate_cell(outcome), ratio_cell(outcome, data["1"])] for count, outcome in data.items()]
    return table(["Stoker's workers on `train`", "Images/s", "Against one worker"], rows)
