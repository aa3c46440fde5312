"""`train` on AVX2 alone, on a CPU that also has AVX-512."""

from __future__ import annotations

from typing import Any

from ..bench import Bench
from ..race import Entrant, race
from ..ratios import Races, rate_cell, ratio_cell, table
from ..roster import STOKER
from ..workloads.train import WORKLOAD

TITLE = "Vector width"

_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+pclmul,+popcnt,+sse3,+sse4.1,+sse4.2,+ssse3",
}


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    from llvmlite.binding import get_host_cpu_features  # The peers' environments may lack it.

    if not get_host_cpu_features().get("avx512bw"):
        return {}
    return race(bench, WORKLOAD, {"AVX-512": Entrant(STOKER), "AVX2": Entrant(STOKER, environment=_AVX2)})


def describe(data: dict[str, Any]) -> str:
    if not data:
        return "This CPU has no AVX-512."
    rows = [[name, rate_cell(outcome), ratio_cell(outcome, data["AVX-512"])] for name, outcome in data.items()]
    return table(["Stoker on `train`, compiled for", "Images/s", "Against AVX-512"], rows)
