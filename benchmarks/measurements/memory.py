"""Private memory on `train`, and whether it grows."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..process import ContenderError
from ..ratios import Races, finished_peers, table
from ..roster import CONTENDERS, STOKER
from ..workloads.train import WORKLOAD

TITLE = "Private memory"

_EPOCHS = 20


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    with bench.start(STOKER, WORKLOAD) as (process, _):
        process.call("first_batch")  # Fills the compile cache. The compiler's own memory is paid only once.
    with bench.start(STOKER, WORKLOAD) as (process, _):
        megabytes = {STOKER: [process.call("survey")["megabytes"] for _ in range(_EPOCHS)]}
    if None in megabytes[STOKER]:
        raise ContenderError("unsupported", "this system has no /proc/PID/smaps_rollup with Pss_Anon")
    return megabytes | {
        name: [peer["megabytes"]] for name, peer in finished_peers(races.get(WORKLOAD.name, {})).items()
    }


def describe(data: dict[str, Any]) -> str:
    rows = []
    for name, epochs in data.items():
        later = [f"{value:,.0f}" for value in (epochs[1], epochs[-1], max(epochs))] if len(epochs) > 1 else [""] * 3
        rows.append([CONTENDERS[name].title, f"{epochs[0]:,.0f}", *later])
    return table(["MB on `train`, torch included", "Epoch 1", "Epoch 2", f"Epoch {_EPOCHS}", "Highest"], rows)
