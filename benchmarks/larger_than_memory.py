"""Stream `train` from a file ten times the cache's size: private memory, bytes read and rate. Needs Linux."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from stoker.dataset_format.common.arguments import format_size, parse_size

from .ratios import table
from .storage_common import parser_for, train_loader, write_train_file

_EPOCHS = 2


def main() -> None:
    parser = parser_for("larger_than_memory", __doc__)
    parser.add_argument("--cache-size", default="300MB", help="default: 300MB")
    options = parser.parse_args()
    cache_size = parse_size("--cache-size", options.cache_size)
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        path = Path(folder, "train.stoker")
        _, count = write_train_file(options, path, 10 * cache_size)
        next(iter(train_loader(path)))  # Fills the compile cache. The compiler's own memory is paid only once.
        print(f"{count:,} samples, {format_size(path.stat().st_size)}; cache_size={format_size(cache_size)}\n")
        rows = []
        for title, settings in (("os_cache=False", {"os_cache": False, "cache_size": cache_size}), ("mapped", {})):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append([title, *process.submit(_measure, path, count, settings).result()])
    heads = ["Page cache dropped", "Images/s", "Peak private MB", "Of which imports", "Read / size", "From disk / size"]
    print(table(heads, rows))


def _measure(path: Path, count: int, settings: dict[str, Any]) -> list[str]:
    imported = _private_megabytes()
    loader, size, peak, seconds = train_loader(path, **settings), path.stat().st_size, 0.0, 0.0
    before = _counters("io")
    for _ in range(_EPOCHS):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Pages that are mapped stay.
        start, delivered = time.perf_counter(), 0
        for _, labels in loader:
            delivered, peak = delivered + len(labels), max(peak, _private_megabytes())
        seconds += time.perf_counter() - start
        if delivered != count:
            raise RuntimeError(f"an epoch has {delivered} samples, not {count}")
    shares = [(_counters("io")[name] - before[name]) / (size * _EPOCHS) for name in ("rchar", "read_bytes")]
    figures = [f"{figure:,.0f}" for figure in (count * _EPOCHS / seconds, peak, imported)]
    return figures + [f"{share:.3f}" for share in shares]


def _private_megabytes() -> float:
    status = _counters("status")
    return (status["RssAnon"] + status["RssShmem"]) * 1024 / 1e6


def _counters(name: str) -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self", name).read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


if __name__ == "__main__":
    main()
