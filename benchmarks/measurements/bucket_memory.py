"""Whether memory grows when batches come in 40 sizes."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..process import ContenderError
from ..ratios import Races, table
from ..roster import STOKER
from ..workloads.buckets import FORTY_BUCKETS

TITLE = "Private memory with 40 bucket sizes"

_EPOCHS = 20


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    with bench.start(STOKER, FORTY_BUCKETS) as (process, _):
        process.call("first_batch")  # Fills the compile cache. The compiler's own memory is paid only once.
    with bench.start(STOKER, FORTY_BUCKETS) as (process, _):
        surveys = [process.call("survey") for _ in range(_EPOCHS)]
    if any(survey["megabytes"] is None for survey in surveys):
        raise ContenderError("unsupported", "this system has no /proc/PID/smaps_rollup with Pss_Anon")
    return {"megabytes": [survey["megabytes"] for survey in surveys], "sizes": surveys[-1]["sizes"]}


def describe(data: dict[str, Any]) -> str:
    epochs = data["megabytes"]
    row = [str(data["sizes"]), *(f"{value:,.0f}" for value in (epochs[0], epochs[1], epochs[-1], max(epochs)))]
    return table(["Sizes met", "MB in epoch 1, torch included", "Epoch 2", f"Epoch {_EPOCHS}", "Highest"], [row])
