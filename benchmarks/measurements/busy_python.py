"""`train` beside a thread that holds the GIL, as a busy training loop does."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..race import Entrant, race
from ..ratios import Races, rate_cell, ratio_cell, table
from ..roster import STOKER
from ..workloads.train import WORKLOAD

TITLE = "Beside a Python thread that holds the GIL"


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    free, busy = max(1, bench.cores - 1), {"beside_python": True}
    entrants = {f"{free}, alone": Entrant(STOKER, free)}
    entrants |= {f"{count}, beside the thread": Entrant(STOKER, count, options=busy) for count in (free, bench.cores)}
    return race(bench, WORKLOAD, entrants)


def describe(data: dict[str, Any]) -> str:
    alone = next(iter(data.values()))
    rows = [[name, rate_cell(outcome), ratio_cell(outcome, alone, ".0%")] for name, outcome in data.items()]
    return table(["Stoker's workers on `train`", "Images/s", "Share of the free cores' rate"], rows)
