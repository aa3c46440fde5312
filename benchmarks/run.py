"""Benchmark Stoker beside other loaders, on any folder of images."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.dataset_format.common.threads import available_cores

from . import REPOSITORY, tables
from .bench import Bench, say
from .corpus import CorpusError, find_photos
from .machine import describe_machine
from .measurements import MEASUREMENTS
from .process import ContenderError
from .publish import publish, save
from .race import race_contenders
from .roster import PEERS, STOKER, default_peers_folder
from .workload import Workload
from .workloads import all_workloads


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.images is None:
        parser.error("name a folder of images with --images, or set STOKER_TEST_DATA")
    if not (photos := find_photos(options.images)):
        parser.error(f"found no images under {options.images}")
    if options.cores and options.cores > available_cores():
        parser.error(f"--cores is {options.cores}, but only {available_cores()} are available")
    if options.cores and hasattr(os, "sched_setaffinity"):  # Some loaders size their own pools.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    cores = options.cores or available_cores()
    bench = Bench(
        photos=photos,
        work=options.work.absolute(),
        peers_folder=options.peers_folder.absolute(),
        peers=options.peers,
        cores=cores,
        rounds=options.rounds,
        scale=options.scale or max(1, cores // 4),  # A loader that gives each worker whole batches needs several each.
        turn_seconds=options.turn_seconds,
        tune=options.tune,
    )
    _forget_last_run(bench.work)
    start = time.monotonic()
    results = collect(bench, options.only)
    output = options.output or bench.work
    save(results, output)
    print(tables.render(results), end="")
    say(f"Took {time.monotonic() - start:.0f} s. Results and chart: {output}. Logs: {bench.work / 'logs'}")
    if options.publish:
        publish(results)
    stoker_ran = all(outcomes[STOKER]["rates"] for outcomes in results["races"].values())
    return 0 if stoker_ran else 1


def collect(bench: Bench, chosen: list[str]) -> dict[str, Any]:
    """Run the chosen workloads, then the chosen measurements."""
    machine, races, workloads, measured = describe_machine(bench.cores), {}, {}, {}
    for name, workload in all_workloads().items():
        if name in chosen:
            say(name)
            races[name], workloads[name] = race_contenders(bench, workload), _describe(bench, workload)
    for name, measurement in MEASUREMENTS.items():
        if name in chosen:
            say(name)
            try:
                measured[name] = {"data": measurement.measure(bench, races)}
            except (ContenderError, CorpusError) as error:
                measured[name] = {"error": str(error)}
    return {
        "date": datetime.date.today().isoformat(),
        "machine": machine,
        "versions": bench.versions,
        "photos": len(bench.photos),
        "rounds": bench.rounds,
        "workloads": workloads,
        "races": races,
        "measurements": measured,
    }


def _describe(bench: Bench, workload: Workload) -> dict[str, Any]:
    description = {"description": workload.description, "batch_size": workload.batch_size}
    with contextlib.suppress(CorpusError):  # Each contender's outcome gives the reason.
        corpus = bench.corpus(workload)
        description |= {"samples": len(corpus), "bytes": corpus.total_bytes()}
    return description


def _forget_last_run(work: Path) -> None:
    """The peers' files are kept. Stoker's are written afresh, since its writer may be what has changed."""
    shutil.rmtree(work / "logs", ignore_errors=True)
    for file in work.glob("data/*/*.stoker"):
        file.unlink()


def _positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
        return value

    return positive_number


def _parser() -> argparse.ArgumentParser:
    test_data, names = os.environ.get("STOKER_TEST_DATA"), [*all_workloads(), *MEASUREMENTS]
    work = Path(os.environ.get("STOKER_BENCHMARK_WORK") or REPOSITORY / "build" / "benchmark")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    images = Path(test_data, "imagenet") if test_data else None
    add("--images", type=Path, default=images, help="an ImageFolder; default: $STOKER_TEST_DATA/imagenet")
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=f"some of: {', '.join(names)}")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all; with no names, Stoker runs alone")
    add("--rounds", type=_positive(int), default=3, help="default: 3")
    add("--turn-seconds", type=_positive(float), default=1.0, help="a turn is whole epochs, for at least this long")
    add("--scale", type=_positive(float), help="multiplies the samples; default: 1 for every four cores, at least 1")
    add("--cores", type=_positive(int), help="confine every contender to this many; default: all")
    add("--tune", action="store_true", help="first race each peer's settings against each other, and use the best")
    add("--peers-folder", type=Path, default=default_peers_folder(), help="default: $STOKER_PEERS, or build/peers")
    add(
        "--work", type=Path, default=work, help="for prepared data; default: $STOKER_BENCHMARK_WORK, or build/benchmark"
    )
    add("--output", type=Path, help="the folder for results.json and chart.svg; default: the work folder")
    add("--publish", action="store_true", help="also rewrite docs/benchmarks.md's results and benchmarks/results/")
    return parser


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding is what ends the contenders' processes.
    sys.exit(main())
