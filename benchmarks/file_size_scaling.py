"""How writing and opening grow with the number of samples.

python -m benchmarks.file_size_scaling [--samples 200000 2000000] [--workers N] [--work FOLDER]
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import REPOSITORY
from .machine import private_megabytes
from .ratios import table

_OPENINGS = 21
_MEMORY_PERIOD = 0.25


class SmallSamples:
    """8x8 images with a label, made on demand so that the source takes no memory."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return np.full((8, 8, 3), index % 251, np.uint8), index

    def stream(self) -> Iterator[tuple[Any, int]]:
        return map(self.__getitem__, range(self._length))


def measure(path: Path, samples: int, workers: int, method: str) -> dict[str, Any]:
    """Run this in a process group of its own, since memory is summed over the group."""
    from stoker import Dataset, DatasetWriter
    from stoker.fields import ImageField, IntField

    writer = DatasetWriter(path, {"image": ImageField("raw"), "label": IntField()}, num_workers=workers, progress=False)
    source, done, readings = SmallSamples(samples), threading.Event(), [private_megabytes()]

    def watch() -> None:
        while not done.wait(_MEMORY_PERIOD):
            readings.append(private_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    if method == "from_iterable":
        writer.from_iterable(source.stream())
    else:
        writer.from_indexed_dataset(source)
    seconds = time.perf_counter() - start
    done.set()
    openings = []
    for _ in range(_OPENINGS):
        start = time.perf_counter()
        dataset = Dataset(path)
        openings.append(time.perf_counter() - start)
    if len(dataset) != samples or dataset[-1][1] != samples - 1:
        raise RuntimeError(f"{path} does not hold what was written")
    return {"seconds": seconds, "megabytes": max(filter(None, readings), default=None), "openings": openings}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="How writing and opening grow with the number of samples.")
    parser.add_argument("--samples", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--workers", type=int, default=-1)
    parser.add_argument("--work", type=Path, help="where the files go for a while; about 300 bytes a sample")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if arguments.measure:
        path, method = arguments.measure
        print(json.dumps(measure(Path(path), arguments.samples[0], arguments.workers, method)))
        return
    rows = []
    for method in ("from_indexed_dataset", "from_iterable"):
        results = [_in_own_process(arguments, samples, method) for samples in arguments.samples]
        for samples, result in zip(arguments.samples, results, strict=True):
            writing = [f"{result['seconds']:.2f}", f"{result['seconds'] / results[0]['seconds']:.1f}"]
            memory = "unknown" if result["megabytes"] is None else f"{result['megabytes']:.0f}"
            opening = [f"{1000 * pick(result['openings']):.2f}" for pick in (statistics.median, max)]
            rows.append([f"`{method}`", f"{samples:,}", *writing, memory, *opening])
    columns = ["Writing, s", "Times the first", "Private memory, MB", "Opening, median ms", "Opening, slowest ms"]
    print(table(["Method", "Samples", *columns], rows))


def _in_own_process(arguments: argparse.Namespace, samples: int, method: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        options = [f"--samples={samples}", f"--workers={arguments.workers}", "--measure", f"{folder}/a.stoker", method]
        command = [sys.executable, "-m", "benchmarks.file_size_scaling", *options]
        return json.loads(subprocess.check_output(command, cwd=REPOSITORY, process_group=0))


if __name__ == "__main__":
    main()
