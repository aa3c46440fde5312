"""How fast all cores can merely fill batches, which no loader can beat by much."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bench import Bench
from ..ratios import Races, median_rate, table
from ..roster import STOKER
from ..workloads import all_workloads

TITLE = "Distance from the memory-bandwidth limit"

_BATCHES_IN_FLIGHT = 3
_TRIAL_SECONDS = 0.15

Fill = Callable[[NDArray[np.float32]], object]
# Ordinary stores read each line before they write it; the C library's memset avoids that on large blocks.
_FILLS: list[Fill] = [lambda block: block.fill(1.5), lambda block: ctypes.memset(block.ctypes.data, 1, block.nbytes)]


def measure(bench: Bench, races: Races) -> dict[str, Any]:
    workloads, limits = all_workloads(), {}
    for name in races or ["train"]:
        if (sample_bytes := workloads[name].bytes_per_sample) is None:
            continue
        bandwidth = _bytes_per_second(sample_bytes * workloads[name].batch_size * _BATCHES_IN_FLIGHT, bench.cores)
        rate = median_rate(races[name][STOKER]) if name in races else 0
        limits[name] = {"bytes_per_second": bandwidth, "limit": bandwidth / sample_bytes, "stoker": rate}
    return limits


def describe(data: dict[str, Any]) -> str:
    rows = []
    for name, fill in data.items():
        share = f"{fill['stoker'] / fill['limit']:.0%}" if fill["stoker"] else ""
        rows.append([f"`{name}`", f"{fill['bytes_per_second'] / 1e9:.1f}", f"{fill['limit']:,.0f}", share])
    return table(["Workload", "Filling its batches, GB/s", "Limit, images/s", "Stoker / limit"], rows)


def _bytes_per_second(size: int, threads: int) -> float:
    """The best of several trials, since this is a ceiling."""
    blocks = np.array_split(np.ones(size // 4, np.float32), threads)

    def keep_filling(block: NDArray[np.float32], fill: Fill, deadline: float) -> int:
        filled = 0
        while not filled or time.perf_counter() < deadline:
            fill(block)
            filled += block.nbytes
        return filled

    def trial(fill: Fill) -> float:
        start = time.perf_counter()
        filled = sum(pool.map(lambda block: keep_filling(block, fill, start + _TRIAL_SECONDS), blocks))
        return filled / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return max(trial(fill) for fill in _FILLS * 3)
