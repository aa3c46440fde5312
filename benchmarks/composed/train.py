"""The `train` workload through composed sources, as a share of its rate from one file with the same samples.

    python -m benchmarks.composed.train [--images FOLDER] [--rounds 15] [--workers N]

In each round every source runs one epoch, in an order that rotates. Shares are taken within a round. Those by CPU
time vary less on a busy machine, but leave out any time that the workers wait.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker import Dataset, DatasetWriter, Join, Loader, Mix, transforms
from stoker.fields import ImageField, IntField, decoders

from .. import corpus
from ..contenders.ffcv_api import image_pipeline
from ..ratios import Spread, table
from ..storage_common import parser_for
from ..workload import Job
from ..workloads.train import WORKLOAD


def copy_fields(whole: Path, target: Path, names: Sequence[str], indices: Sequence[int]) -> Path:
    """A file with some fields of some samples, and their keys."""
    dataset = Dataset(whole)
    samples = ([dataset.encoded(name, index) for name in names] for index in indices)
    writer = DatasetWriter(target, {name: dataset.fields[name] for name in names}, num_workers=1, progress=False)
    writer.from_iterable(samples, keys=dataset[list(indices)].keys)
    return target


def _join(whole: Path, folder: Path) -> Join:
    indices = range(len(Dataset(whole)))
    return Join(*(copy_fields(whole, folder / f"{name}.stoker", [name], indices) for name in ("image", "label")))


def _join_by_key(whole: Path, folder: Path) -> Join:
    count = len(Dataset(whole))
    labels = copy_fields(whole, folder / "label.stoker", ["label"], np.random.default_rng(0).permutation(count))
    return Join(copy_fields(whole, folder / "image.stoker", ["image"], range(count)), labels, on="key")


def _mix(whole: Path, folder: Path) -> Mix:
    """Each weight is its file's length, so that an epoch has every sample once, as with the other sources."""
    count = len(Dataset(whole))
    pieces = np.split(np.arange(count), [count * tenths // 10 for tenths in (4, 7, 9)])
    files = (copy_fields(whole, folder / f"{n}.stoker", ["image", "label"], own) for n, own in enumerate(pieces))
    return Mix(zip(files, map(len, pieces), strict=True))


#: Each makes a source with all samples of the whole file, from files that it writes into an empty folder.
SOURCES: dict[str, Callable[[Path, Path], Any]] = {
    "One file": lambda whole, folder: whole,
    "`Join` of images and labels, with keys": _join,
    '`Join` with `on="key"`, the labels shuffled': _join_by_key,
    "`Mix` of four files": _mix,
}


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("composed.train", __doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--workers", type=int, default=-1)
    parser.add_argument("--samples", type=int, default=WORKLOAD.images.samples)
    options = parser.parse_args(argv)
    photos = corpus.prepare(WORKLOAD.images, corpus.find_photos(options.images), options.samples, options.work / "data")
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        whole = Path(folder, "whole.stoker")
        writer = DatasetWriter(whole, {"image": ImageField("tiled"), "label": IntField()}, progress=False)
        writer.from_indexed_dataset(photos, keys=[f"{index}.jpg" for index in range(len(photos))])
        job = Job(WORKLOAD, photos, whole, options.workers, {})
        loaders = [_loader(make(whole, Path(tempfile.mkdtemp(dir=folder))), job) for make in SOURCES.values()]
        labels = np.sort(Dataset(whole).column("label"))
        for loader in loaders:  # The first epoch also verifies checksums.
            _rate(loader, labels)
        rates = np.zeros((len(loaders), options.rounds, 2))
        for turn in range(options.rounds):
            for number in np.roll(range(len(loaders)), turn):
                rates[number, turn] = _rate(loaders[number], labels)
        for loader in loaders:
            loader.close()
    rows = [
        [name, _quartiles(own[:, 0]).text(",.0f"), *(_quartiles(shares).text(".3f") for shares in (own / rates[0]).T)]
        for name, own in zip(SOURCES, rates, strict=True)
    ]
    print(f"Medians of {options.rounds} rounds, and their quartiles\n")
    print(table(["Source", "Images/s", "Share of one file's rate", "By CPU time"], rows))


def _quartiles(values: Any) -> Spread:
    return Spread(*np.quantile(values, [0.5, 0.25, 0.75]).tolist())


def _loader(source: Any, job: Job) -> Loader:
    pipelines = {"image": image_pipeline(job, decoders, transforms)}
    return Loader(source, WORKLOAD.batch_size, job.workers, order="random", seed=0, pipelines=pipelines)


def _rate(loader: Loader, labels: Any) -> Any:
    """Samples a second, by the clock and by the CPU time of all threads."""
    start = time.perf_counter(), time.process_time()
    delivered = [batch[1].numpy().copy() for batch in loader]
    seconds = np.subtract((time.perf_counter(), time.process_time()), start)
    if not np.array_equal(np.sort(np.concatenate(delivered)), labels):
        raise SystemExit(f"{loader} did not deliver each sample once")
    return len(labels) / seconds


if __name__ == "__main__":
    main()
