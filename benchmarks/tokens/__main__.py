"""Shuffled rows of 2,048 tokens from local files: `TokenRows` beside LitData and Mosaic Streaming.

    python -m benchmarks.setup_peers --peers litdata mosaicml-streaming
    python -m benchmarks.tokens

Stoker reads documents, cuts the rows as it goes, and draws them in a fully random order. It gets a new loader for each
epoch, so that it verifies every checksum, as in a run of one epoch. One more contender keeps its loader, as the peers
do. The contenders take turns, an epoch each.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker import Dataset, DatasetWriter, Loader, TokenRows
from stoker.dataset_format.common.threads import available_cores
from stoker.fields import NDArrayField

from .. import REPOSITORY
from ..ratios import Spread, table
from ..roster import MAIN_ENVIRONMENT, default_peers_folder, environment_python
from .workload import LENGTH, SEPARATOR, SPREADS, checksum, cut_rows, document_lengths, documents, tokens_a_second

_PEERS = {"LitData": "litdata", "Mosaic Streaming": "mosaicml-streaming"}
_VARIANTS: dict[str, dict[str, Any]] = {
    "Stoker": {"drop_last": True},
    "Stoker, with positions and offsets": {"positions": True, "offsets": True},
    "Stoker, whole documents": {"whole_documents": True},
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
_PADDING_DOCUMENTS, _PADDING_LENGTHS = 20_000, (1024, 2048, 8192, 32768)


def speed(options: argparse.Namespace) -> str:
    path = _written(options.work / f"documents-{options.documents}.stoker", partial(documents, options.documents))
    expected, rows = checksum([cut_rows(options.documents)]), []
    for batch_size in options.batch_sizes:
        epochs = {name: partial(_stoker_epoch, path, batch_size, own) for name, own in _VARIANTS.items()}
        if _stoker_epoch(path, batch_size, _VARIANTS["Stoker"], checksum) != expected:
            raise SystemExit("Stoker delivered the wrong rows")
        with contextlib.ExitStack() as stack:
            kept = stack.enter_context(_stoker_loader(path, batch_size, _VARIANTS["Stoker"]))
            epochs["Stoker, keeping its loader"] = partial(_epoch_of, kept)
            for epoch in epochs.values():
                epoch()
            peers: dict[str, Callable[[], float]] = {}
            for title, name in _PEERS.items():
                settings, run = stack.enter_context(_peer(name, options, batch_size, expected))
                peers[f"{title} {settings}"] = run
            rounds = [{name: run() for name, run in {**epochs, **peers}.items()} for _ in range(options.rounds)]
        for name in rounds[0]:
            rate = Spread.of([rates[name] / 1e6 for rates in rounds])
            ratio = Spread.of([rates[name] / max(rates[peer] for peer in peers) for rates in rounds])
            rows.append([str(batch_size), name, rate.text(",.0f"), ratio.text()])
    return table(["Rows in a batch", "Loader", "Million tokens a second", "Times the faster peer"], rows)


def padding(options: argparse.Namespace) -> str:
    """Counts the padding in the rows that a loader delivers."""
    rows = []
    for spread, (median, sigma) in SPREADS.items():
        lengths = document_lengths(_PADDING_DOCUMENTS, spread)
        path = _written(options.work / f"lengths-{spread}.stoker", partial(_ones, lengths))
        rows.append([f"{spread}: median {median}, sigma {sigma}"])
        for length in _PADDING_LENGTHS:
            source = TokenRows(path, "tokens", length, separator=2, whole_documents=True, pad_value=0)
            counts = [(np.count_nonzero(batch.numpy()), batch.numel()) for (batch,) in Loader(source, 64)]
            tokens, places = np.sum(counts, axis=0)
            if tokens != lengths.sum() + len(lengths):
                raise SystemExit("the rows do not hold all tokens")
            rows[-1].append(f"{1 - tokens / places:.2%}")
    return table(["Log-normal lengths", *(f"Padding in rows of {length:,}" for length in _PADDING_LENGTHS)], rows)


def opening(options: argparse.Namespace) -> str:
    """Opens a set of shards that repeats one file, so that very many documents take little disk space."""
    path = _written(options.work / f"documents-{options.documents}.stoker", partial(documents, options.documents))
    copies, rows = -(-options.many_documents // options.documents), []
    for whole in (False, True):
        Dataset(TokenRows(path, "tokens", LENGTH, whole_documents=whole))[0]  # This loads the kernels.
        source = TokenRows([path] * copies, "tokens", LENGTH, separator=SEPARATOR, whole_documents=whole)
        with tempfile.TemporaryDirectory(dir=options.work) as cache:
            seconds = [_seconds_to_open(source, cache) for _ in range(2)]
            size = sum(entry.stat().st_size for entry in Path(cache).glob("*.block"))
            tracemalloc.start()  # NumPy reports its arrays to it. It slows Python down, so the times are taken apart.
            _seconds_to_open(source, cache)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        figures = [*(f"{each:.2f}" for each in seconds), f"{size / 1e6:.0f}", f"{peak / 1e6:.1f}"]
        rows.append([f"{copies * options.documents:,}", "whole documents" if whole else "end to end", *figures])
    columns = ["First opening, s", "Later openings, s", "Map on disk, MB", "Memory of a later opening, MB"]
    return table(["Documents", "Rows", *columns], rows)


def _seconds_to_open(source: TokenRows, cache: str) -> float:
    started = time.perf_counter()
    with Dataset(source, cache_dir=cache) as dataset:
        dataset[-1]
        return time.perf_counter() - started


def _ones(lengths: Any) -> Iterator[Any]:
    return (np.ones(length, np.uint16) for length in lengths)


def _written(path: Path, make: Callable[[], Any]) -> Path:
    if not path.exists():
        writer = DatasetWriter(path, {"tokens": NDArrayField(np.uint16, (None,))}, num_workers=1, progress=False)
        writer.from_iterable((document,) for document in make())
    return path


def _stoker_epoch(
    path: Path, batch_size: int, variant: dict[str, Any], measure: Callable[[Any], float] = tokens_a_second
) -> float:
    with _stoker_loader(path, batch_size, variant) as loader:
        return _epoch_of(loader, measure)


def _stoker_loader(path: Path, batch_size: int, variant: dict[str, Any]) -> Loader:
    return Loader(TokenRows(path, "tokens", LENGTH, separator=SEPARATOR, **variant), batch_size, order="random")


def _epoch_of(loader: Loader, measure: Callable[[Any], float] = tokens_a_second) -> float:
    return measure(batch[0] for batch in loader)


@contextlib.contextmanager
def _peer(
    name: str, options: argparse.Namespace, batch_size: int, expected: int
) -> Iterator[tuple[str, Callable[[], float]]]:
    """Start a peer. Gives the settings that it chose, and a function that times one epoch."""
    python = environment_python(options.peers_folder, MAIN_ENVIRONMENT)
    advice = f"Install it with: python -m benchmarks.setup_peers --peers {name}"
    if not python.exists():
        raise SystemExit(f"{name} is missing. {advice}")
    arguments = name, options.work, options.documents, batch_size, available_cores()
    command = [str(python), "-m", f"{__package__}.peers", *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd=REPOSITORY, env=os.environ | _OFFLINE
    ) as peer:

        def answer() -> Any:
            assert peer.stdout is not None
            if not (line := peer.stdout.readline()):
                raise SystemExit(f"{name} failed with the error above. {advice}")
            return json.loads(line)

        def run() -> float:
            print(file=peer.stdin, flush=True)
            return float(answer())

        chosen = answer()
        if chosen["checksum"] != expected:
            raise SystemExit(f"{name} delivered the wrong rows")
        yield chosen["settings"], run


def main() -> None:
    parts = {"speed": speed, "padding": padding, "opening": opening}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tokens", description=__doc__.splitlines()[0])
    work = Path(os.environ.get("STOKER_BENCHMARK_WORK") or REPOSITORY / "build" / "benchmark", "tokens")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts), help="default: all")
    parser.add_argument("--documents", type=int, default=200_000)
    parser.add_argument("--many-documents", type=int, default=50_000_000, help="for `opening`")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=work, help="for prepared data")
    parser.add_argument("--peers-folder", type=Path, default=default_peers_folder())
    options = parser.parse_args()
    options.work, options.peers_folder = options.work.absolute(), options.peers_folder.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        print(parts[name](options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
