"""Writing untouched JPEGs: the rate against FFCV's writer, and the file's size against its sources."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..race import Entrant, race
from ..ratios import Races, rate_cell, ratio_cell, table
from ..roster import STOKER, STOKER_AUTO
from ..workloads.original import WORKLOAD

TITLE = "Writing and file size"

_WRITERS = {
    "Stoker": (STOKER, "write"),
    "Stoker, auto": (STOKER_AUTO, "write"),
    "FFCV, its own `jpg` mode": ("ffcv", "write_reencoded"),
    "FFCV, with a pass-through field": ("ffcv", "write"),
}


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    entrants = {
        name: Entrant(contender, command="time_writing", options={"writer": writer})
        for name, (contender, writer) in _WRITERS.items()
        if contender in (STOKER, *bench.peers)
    }
    return {"source_bytes": bench.corpus(WORKLOAD).total_bytes(), "writers": race(bench, WORKLOAD, entrants)}


def describe(data: dict[str, Any]) -> str:
    rows = []
    for name, outcome in data["writers"].items():
        ratio = "" if name == "Stoker" else ratio_cell(data["writers"]["Stoker"], outcome)
        size = f"{outcome['warm_up']['bytes'] / data['source_bytes']:.3f}" if outcome["rates"] else ""
        rows.append([name, rate_cell(outcome), ratio, size])
    return table(["Writer", "Images/s", "Stoker / this", "File / sources"], rows)
