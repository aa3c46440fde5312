"""One rank resumes a mixture of 1,000 sources and a billion samples: its memory, and the time to its first batch.

    python -m benchmarks.composed.resume [--sources 1000] [--samples 1000000000] [--ranks 1024]

The loader is the real one, and the time includes opening every file. The sources are sparse files of labels, as in
`resume_at_scale`. Each case runs in a process of its own, whose peak memory is read from Linux's `/proc`. That
counts the pages of the files that have been mapped, which belong to the system's cache, so those are also shown apart.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from stoker import Loader, Mix, OrderOption
from stoker.loader.order.progress import EpochPosition

from ..ratios import table
from ..resume_at_scale import sparse_files, write_rows

_BATCH_SIZE, _STEPS, _TIMED_STEPS = 256, 4, 64


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sources", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=10**9)
    parser.add_argument("--ranks", type=int, default=1024)
    options = parser.parse_args(argv)
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 1, options.sources)
    lengths = rng.multinomial(options.samples, sizes / sizes.sum()).tolist()
    old, new = (np.sqrt(sizes) * rng.uniform(0.5, 2, options.sources) for _ in range(2))
    # A forked child would reuse the memory that this process has freed, and seem to need none.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stoker.loader.loader"])
    rows = []
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        paths = sparse_files(Path(folder), lengths)
        for order in OrderOption:
            state = _state_far_into_a_run(_loader(paths, old, order, options.ranks))
            for name, weights, ranks in (
                ("The same", old, options.ranks),
                ("Others", new, options.ranks * 3 // 4 or 1),
            ):
                expected = _prepare_rows(loader := _loader(paths, weights, order, ranks), state, paths)
                times, memory, labels = pool.submit(_resume, paths, weights, order, ranks, state).result()
                if labels != expected[: len(labels)]:
                    raise SystemExit(f"{order} delivered the wrong samples")
                sizes_shown = *memory, len(json.dumps(state)) // 1000
                figures = *(f"{seconds:.2f}" for seconds in times), *(f"{size:.0f}" for size in sizes_shown)
                rows.append([order.name, name, *figures, f"{_seconds_a_sample(loader) * 1e6:.1f}"])
    print(f"The last of {options.ranks:,} ranks, on {options.samples:,} samples in {options.sources:,} files\n")
    header = [
        "Order",
        "Weights and ranks",
        "To the first batch, s",
        "Of which opening",
        "Peak memory added, MB",
        "Mapped files, MB",
        "State, kB",
    ]
    print(table([*header, "Computing the order, µs a sample"], rows))


def _loader(paths: list[Path], weights: Any, order: OrderOption, ranks: int) -> Loader:
    mix = Mix(zip(paths, weights, strict=True))
    return Loader(mix, _BATCH_SIZE, order=order, seed=0, rank=ranks - 1, world_size=ranks)


def _state_far_into_a_run(loader: Loader) -> dict[str, Any]:
    """The state that the loader would give 70% into its fourth epoch."""
    loader._progress.reached = EpochPosition(3, len(loader) * 7 // 10 * _BATCH_SIZE * loader.world_size)
    return loader.state_dict()


def _prepare_rows(loader: Any, state: dict[str, Any], paths: list[Path]) -> list[int]:
    """Write the rows that the resumed loader will read, and return their labels."""
    loader.load_state_dict(state)
    # Small batches are made ahead in groups, which grow by one with each step.
    count = _STEPS * (loader.batches_ahead + 3)
    batches = itertools.islice(loader._progress.prepare(loader._rank_slice())[1].batches, count)
    sources, samples = loader._schedule.mixture.in_parts(np.concatenate([batch.indices for batch in batches]))
    for source in np.unique(sources):
        write_rows(paths[source], samples[sources == source].tolist())
    return samples.tolist()


def _seconds_a_sample(loader: Any) -> float:
    """The order alone. Its positions are computed many batches at a time, so enough are taken to average that out."""
    started = time.perf_counter()
    batches = loader._progress.prepare(loader._rank_slice())[1].batches
    count = sum(len(batch.indices) for batch in itertools.islice(batches, _TIMED_STEPS))
    return (time.perf_counter() - started) / count


def _resume(
    paths: list[Path], weights: Any, order: OrderOption, ranks: int, state: dict[str, Any]
) -> tuple[tuple[float, float], tuple[float, float], list[int]]:
    small = paths[0].with_name("small.stoker")
    with Loader(Mix([(small, 1), (small, 2)]), order=order) as warm:  # Loading the kernels is start-up.
        warm.load_state_dict(warm.state_dict())
        list(warm)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, mapped, started = _megabytes("VmRSS"), _megabytes("RssFile"), time.perf_counter()
    loader = _loader(paths, weights, order, ranks)
    opening = time.perf_counter() - started
    loader.load_state_dict(state)
    batches = iter(loader)
    delivered = [next(batches)]
    seconds = time.perf_counter() - started
    delivered += itertools.islice(batches, _STEPS - 1)
    loader.state_dict()
    labels = [label for (batch,) in delivered for label in batch.tolist()]
    return (seconds, opening), (_megabytes("VmHWM") - before, _megabytes("RssFile") - mapped), labels


def _megabytes(entry: str) -> float:
    (kilobytes,) = re.findall(rf"{entry}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


if __name__ == "__main__":
    main()
