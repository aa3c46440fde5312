"""Private memory on `train`, and whether it grows."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..process import ContenderError
from ..ratios import Races, finished_peers, table
from ..roster import CONTENDERS, STOKER
from ..workload import Workload
from ..workloads.train import WORKLOAD

TITLE = "Private memory"

_EPOCHS = 20


def survey_epochs(bench: Bench, workload: Workload, epochs: int) -> list[dict[str, Any]]:
    """What a fresh process of Stoker's reports of each epoch, with its private memory under "megabytes"."""
    with bench.start(STOKER, workload) as (process, _):
        process.call("first_batch")  # Fills the compile cache. The compiler's own memory is paid only once.
    with bench.start(STOKER, workload) as (process, _):
        surveys = [process.call("survey") for _ in range(epochs)]
    if any(survey["megabytes"] is None for survey in surveys):
        raise ContenderError("unsupported", "this system has no /proc/PID/smaps_rollup with Pss_Anon")
    return surveys


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    megabytes = {STOKER: [survey["megabytes"] for survey in survey_epochs(bench, WORKLOAD, _EPOCHS)]}
    return megabytes | {
        name: [peer["megabytes"]] for name, peer in finished_peers(races.get(WORKLOAD.name, {})).items()
    }


def describe(data: dict[str, Any]) -> str:
    rows = []
    for name, epochs in data.items():
        later = [f"{value:,.0f}" for value in (epochs[1], epochs[-1], max(epochs))] if len(epochs) > 1 else [""] * 3
        rows.append([CONTENDERS[name].title, f"{epochs[0]:,.0f}", *later])
    return table(["MB on `train`, torch included", "Epoch 1", "Epoch 2", f"Epoch {_EPOCHS}", "Highest"], rows)
