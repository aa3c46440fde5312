"""The wait for the first batch of `train`, in a fresh process that has imported torch."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from ..bench import Bench
from ..ratios import Races, Spread, finished_peers, table
from ..roster import CONTENDERS, STOKER
from ..workloads.train import WORKLOAD

TITLE = "First batch"


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    with bench.start(STOKER, WORKLOAD):
        pass  # Writing the file compiles kernels, which must not reach the cold cache.
    with tempfile.TemporaryDirectory(dir=bench.work) as cache:
        cold, *warm = (_start(bench, Path(cache)) for _ in range(1 + bench.rounds))
    starts = {"Stoker, warm compile cache": warm, "Stoker, cold": [cold]}
    for name, outcome in finished_peers(races.get(WORKLOAD.name, {})).items():
        starts[CONTENDERS[name].title] = [[outcome["import_seconds"], outcome["first_batch_seconds"]]]
    return starts


def describe(data: dict[str, Any]) -> str:
    rows = []
    for name, starts in data.items():
        imports, waits = zip(*starts, strict=True)
        rows.append([name, *(Spread.of(seconds).text() for seconds in (waits, imports, list(map(sum, starts))))])
    return table(["`train`", "From building the loader, s", "Importing its modules, s", "Both, s"], rows)


def _start(bench: Bench, cache: Path) -> list[float]:
    with bench.start(STOKER, WORKLOAD, compile_cache=cache) as (process, loaded):
        return [loaded["import_seconds"], process.call("first_batch")["first_batch_seconds"]]
