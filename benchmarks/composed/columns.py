"""How the time of `Dataset.column` grows with the number of samples, and that of a loader that is filtered by it.

    python -m benchmarks.composed.columns [--samples 10000000 100000000] [--work FOLDER]

Each file has an image, a label and a score, and a sound checksum in every index row. So that it is quick to make, all
rows point at one stored image, which `column` does not read. A file takes 72 bytes a sample, and is read from the
page cache if that can hold it.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from stoker import Dataset, DatasetWriter, Loader
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.layout import Trailer, record_name, row_checksum
from stoker.fields import FloatField, ImageField, IntField

from ..ratios import table

_REPEATS, _FILTERS = 5, 3
#: The scores of each block of samples. Its length is a power of two.
_SCORES = np.random.default_rng(0).uniform(0, 10, 1 << 16)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.composed.columns", description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, nargs="+", default=[10**7, 10**8])
    parser.add_argument("--work", type=Path, help="where each file goes for a while")
    arguments = parser.parse_args(argv)
    results, filtering = [], []
    for samples in arguments.samples:
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            path = _write_file(Path(folder, "scores.stoker"), samples)
            results.append([_seconds_for(path, samples) for _ in range(_REPEATS)])
            filtering.append(statistics.median(_seconds_to_filter(path) for _ in range(_FILTERS)))
    medians = list(map(statistics.median, results))
    rows = [
        [f"{samples:,}", f"{median:.2f}", f"{max(seconds):.2f}", f"{median / medians[0]:.1f}", f"{filtered:.2f}"]
        for samples, median, seconds, filtered in zip(arguments.samples, medians, results, filtering, strict=True)
    ]
    header = ["Samples", f"Opening and `column`, median s of {_REPEATS}", "Slowest s", "Times the first"]
    print(table([*header, "Then keeping half, up to the first shuffled batch, s"], rows))


def _seconds_for(path: Path, samples: int) -> float:
    start = time.perf_counter()
    with Dataset(path) as dataset:
        column = dataset.column("score")
    seconds = time.perf_counter() - start
    blocks = (column[first : first + len(_SCORES)] for first in range(0, samples, len(_SCORES)))
    if len(column) != samples or not all(np.array_equal(block, _SCORES[: len(block)]) for block in blocks):
        raise SystemExit("the column does not hold what was written")
    return seconds


def _seconds_to_filter(path: Path) -> float:
    with Dataset(path) as dataset:
        column = dataset.column("score")
    start = time.perf_counter()
    with Loader(path, 256, order="random", indices=np.flatnonzero(column > 5), pipelines={"image": None}) as loader:
        _, scores = next(iter(loader))
        seconds = time.perf_counter() - start
    if not (scores > 5).all():
        raise SystemExit("the loader delivered samples that were filtered out")
    return seconds


def _write_file(path: Path, samples: int) -> Path:
    fields = {"image": ImageField("raw"), "label": IntField(), "score": FloatField()}
    DatasetWriter(path, fields, num_workers=1, progress=False).from_iterable([(np.zeros((8, 8, 3), np.uint8), 0, 0)])
    storage = open_storage(path, os_cache=False)
    description, index_offset = replace(storage.description, num_samples=samples), storage.shards[0].index_offset
    rows = np.tile(storage.sample(0).row.view(np.uint8), (len(_SCORES), 1))
    members = rows.view(description.row_type)[:, 0]
    members[record_name(2)] = _SCORES
    checksums = np.array([row_checksum(row.data, position) for position, row in enumerate(rows)], np.uint32)
    blank = bytes(description.row_type.itemsize)
    storage.close()
    with path.open("r+b") as file:
        file.seek(index_offset)
        for first in range(0, samples, len(rows)):
            # A CRC is linear, so moving a block changes all its checksums by the same bits.
            members["checksum"] = checksums ^ np.uint32(row_checksum(blank, first) ^ row_checksum(blank, 0))
            file.write(rows[: samples - first].data)
        text = description.to_bytes()
        file.write(text + Trailer(index_offset, file.tell(), zlib.crc32(text)).pack())
        file.truncate()
        os.fsync(file.fileno())  # Otherwise the system writes the file out while it is timed.
    return path


if __name__ == "__main__":
    main()
