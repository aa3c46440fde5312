"""One rank of 1,024 resumes an epoch of a billion samples: its memory, and the time to its first batch.

    python -m benchmarks.resume_at_scale

The loader is the real one. The dataset is a sparse file of labels, each its sample's index, in which only
the rows that this rank will read are written. It needs a file system that has sparse files.
"""

from __future__ import annotations

import argparse
import itertools
import json
import tempfile
import time
import tracemalloc
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker import DatasetWriter, Loader, OrderOption
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.layout import HEADER, Trailer, pack_header, record_name, row_checksum
from stoker.fields import IntField

from .ratios import table

_BATCH_SIZE, _STEPS = 256, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10**9)
    parser.add_argument("--ranks", type=int, default=1024)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (path,) = sparse_files(Path(folder), [arguments.samples])
        rows = [_measure(path, order, arguments.samples, arguments.ranks) for order in OrderOption]
    print(f"The last of {arguments.ranks:,} ranks, 70% into an epoch of {arguments.samples:,} samples\n")
    memory = ["Order and batches at their peak, MB", "Bits that mark checked samples, MB at most (calculated)"]
    print(table(["Order", "From building the loader to its first batch, s", *memory, "State, bytes"], rows))


def _measure(path: Path, order: OrderOption, samples: int, ranks: int) -> list[str]:
    def build() -> Loader:
        return Loader(path, _BATCH_SIZE, order=order, seed=0, rank=ranks - 1, world_size=ranks)

    def resume() -> tuple[Loader, Any]:
        loader = build()
        loader.load_state_dict(state)
        return loader, iter(loader)

    planner = build()
    state = planner.state_dict() | {"epoch": 3, "position": samples * 7 // 10}
    remaining = planner._schedule.remaining(0, state["epoch"], state["position"], planner._rank_slice())
    expected = [share.indices.tolist() for share in itertools.islice(remaining.batches, _STEPS + planner.batches_ahead)]
    write_rows(path, [index for batch in expected for index in batch])

    tracemalloc.start()  # NumPy reports its arrays to it. It slows Python down, so the time is taken apart.
    storage = open_storage(path)
    opened = tracemalloc.get_traced_memory()[0]
    del storage
    tracemalloc.reset_peak()
    loader, batches = resume()
    delivered = [labels.tolist() for (labels,) in itertools.islice(batches, _STEPS)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if delivered != expected[:_STEPS]:
        raise SystemExit(f"{order} delivered the wrong samples")

    started = time.perf_counter()
    next(resume()[1])
    seconds = time.perf_counter() - started
    megabytes = (f"{size / 1e6:.1f}" for size in (peak - opened, samples / 8))
    return [order.name, f"{seconds:.3f}", *megabytes, str(len(json.dumps(loader.state_dict())))]


def sparse_files(folder: Path, lengths: list[int]) -> list[Path]:
    """Files of labels in which no row is written yet. Each has a digest of its own."""
    small, paths = folder / "small.stoker", [folder / f"sparse-{number}.stoker" for number in range(len(lengths))]
    DatasetWriter(small, {"label": IntField()}, num_workers=1, progress=False).from_iterable([(0,)])
    list(Loader(small, order=OrderOption.RANDOM))  # Loading the kernels is start-up, which `first-batch` measures.
    model = open_storage(small).description
    for number, (path, samples) in enumerate(zip(paths, lengths, strict=True)):
        description = replace(model, num_samples=samples, digest=f"{number:0{len(model.digest)}x}")
        text, end_of_index = description.to_bytes(), HEADER.size + samples * description.row_type.itemsize
        with path.open("wb") as file:
            file.write(pack_header())
            file.seek(end_of_index)
            file.write(text + Trailer(HEADER.size, end_of_index, zlib.crc32(text)).pack())
    return paths


def write_rows(path: Path, indices: list[int]) -> None:
    row = np.zeros(1, open_storage(path).description.row_type)
    with path.open("r+b") as file:
        for index in indices:
            row["offset"], row[record_name(0)] = HEADER.size, index
            row["checksum"] = row_checksum(row.tobytes(), index)
            file.seek(HEADER.size + index * row.itemsize)
            file.write(row.tobytes())


if __name__ == "__main__":
    main()
