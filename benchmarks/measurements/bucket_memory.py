"""Whether memory grows when batches come in 40 sizes."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..ratios import Races, table
from ..workloads.buckets import FORTY_BUCKETS
from .memory import survey_epochs

TITLE = "Private memory with 40 bucket sizes"

_EPOCHS = 20


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    surveys = survey_epochs(bench, FORTY_BUCKETS, _EPOCHS)
    return {"megabytes": [survey["megabytes"] for survey in surveys], "sizes": surveys[-1]["sizes"]}


def describe(data: dict[str, Any]) -> str:
    epochs = data["megabytes"]
    row = [str(data["sizes"]), *(f"{value:,.0f}" for value in (epochs[0], epochs[1], epochs[-1], max(epochs)))]
    return table(["Sizes met", "MB in epoch 1, torch included", "Epoch 2", f"Epoch {_EPOCHS}", "Highest"], [row])
