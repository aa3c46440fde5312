"""`train` from a local S3 server with a delay added to each request, beside the local file and LitData. Needs Linux.

The server and the proxy run on the loader's cores. "Of the cores left" takes their CPU time out of the comparison.
The local rate is that of a later epoch. A cold epoch is also its loader's first, which allocates the batches and checks
every sample, so the first local epoch is shown too.
`python -m benchmarks.setup_peers --peers litdata` installs LitData.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.dataset_format.common.arguments import format_size, parse_size
from stoker.dataset_format.common.threads import available_cores

from . import REPOSITORY
from .ratios import table
from .roster import MAIN_ENVIRONMENT, default_peers_folder, environment_python
from .s3_server import BUCKET, CLIENT_ENVIRONMENT, find_weed, s3_server, storage_options
from .storage_common import parser_for, train_loader, write_train_file

#: Runs one epoch and returns its number of samples.
Epoch = Callable[[], int]


class Timing(NamedTuple):
    rate: float
    cores_left: float  # As a share of all.


def main() -> None:
    parser = parser_for("object_storage", __doc__)
    parser.add_argument("--size", default="1GB", help="of the dataset; default: 1GB")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3; LitData runs one")
    parser.add_argument("--delay", type=float, default=30, help="milliseconds; default: 30")
    parser.add_argument("--peers-folder", type=Path, default=default_peers_folder(), help="of `setup_peers`")
    options = parser.parse_args()
    if (weed := find_weed()) is None:
        parser.error("put SeaweedFS's `weed` on PATH, or name it in STOKER_WEED")
    os.environ.update(CLIENT_ENVIRONMENT)
    options.work.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.work))).absolute()
        photos, count = write_train_file(options, folder / "train.stoker", parse_size("--size", options.size))
        server = stack.enter_context(s3_server(weed, folder / "server"))
        proxy = stack.enter_context(_talk_to(sys.executable, "s3_proxy", server.port, options.delay))
        port = _answer(proxy)

        def timed(epoch: Epoch) -> Timing:
            return _time(epoch, count, [server.process_id, proxy.pid])

        _upload(folder / "train.stoker", server.port)
        rows = _rows("Stoker", _stoker_rounds(folder, port, options.rounds, timed))
        python = environment_python(options.peers_folder.absolute(), MAIN_ENVIRONMENT)
        if _has_litdata(python):
            arguments = photos.folder, count, folder, port, available_cores()
            try:
                with _talk_to(python, "contenders.litdata_loader", *arguments) as peer:
                    _answer(peer)
                    _upload(folder / "litdata", server.port)
                    rows += _rows("LitData", [_litdata_round(peer, timed)])
            except RuntimeError as error:
                rows.append([f"LitData: failed: {error}", "", "", "", ""])
        else:
            rows.append(["LitData: missing; run `python -m benchmarks.setup_peers`", "", "", "", ""])
        size = format_size((folder / "train.stoker").stat().st_size)
    print(f"{count:,} samples, {size}, {options.delay:g} ms a request, {available_cores()} cores\n")
    print(table(["Epoch", "Images/s", "Of the local rate", "Cores left", "Of the local rate on the cores left"], rows))


def _stoker_rounds(folder: Path, port: int, rounds: int, timed: Callable[[Epoch], Timing]) -> list[dict[str, Timing]]:
    def epoch_of(loader: Any) -> Epoch:
        return lambda: sum(len(labels) for _, labels in loader)

    results = []
    for _ in range(1 + rounds):  # The first loads the kernels and the client, and is left out.
        settings = {"cache_dir": folder / "cache", "storage_options": storage_options(port)}
        remote = epoch_of(train_loader(f"s3://{BUCKET}/train.stoker", **settings))
        local = epoch_of(train_loader(folder / "train.stoker"))
        epochs = {"local, a loader's first": local, "cold": remote, "local": local, "cached": remote}
        results.append({name: timed(epoch) for name, epoch in epochs.items()})
        del local, remote, epochs
        shutil.rmtree(folder / "cache")
    return results[1:]


def _has_litdata(python: Path) -> bool:
    probe = "import importlib.util, sys; sys.exit(importlib.util.find_spec('litdata') is None)"
    return python.exists() and subprocess.run([python, "-c", probe]).returncode == 0


def _litdata_round(peer: subprocess.Popen[str], timed: Callable[[Epoch], Timing]) -> dict[str, Timing]:
    def epoch_of(place: str) -> Epoch:
        return lambda: int(_answer(peer, place))

    return {"local": timed(epoch_of("local")), "cold": timed(epoch_of("remote")), "cached": timed(epoch_of("remote"))}


def _time(epoch: Epoch, count: int, others: list[int]) -> Timing:
    os.sync()  # Otherwise the kernel writes earlier data back during this epoch.
    taken, start = -_cpu_seconds(others), time.perf_counter()
    delivered = epoch()
    seconds, taken = time.perf_counter() - start, taken + _cpu_seconds(others)
    if delivered != count:
        raise RuntimeError(f"an epoch has {delivered} samples, not {count}")
    return Timing(count / seconds, 1 - taken / (seconds * available_cores()))


def _cpu_seconds(process_ids: list[int]) -> float:
    columns = [Path(f"/proc/{number}/stat").read_text().rpartition(")")[2].split() for number in process_ids]
    return sum(int(row[11]) + int(row[12]) for row in columns) / os.sysconf("SC_CLK_TCK")


def _rows(loader: str, rounds: list[dict[str, Timing]]) -> list[list[str]]:
    rows = []
    for name in rounds[0]:
        shares = [timings[name].rate / timings["local"].rate for timings in rounds]
        left = [timings[name].cores_left for timings in rounds]
        fair = [share * t["local"].cores_left / t[name].cores_left for share, t in zip(shares, rounds, strict=True)]
        rate = statistics.median(timings[name].rate for timings in rounds)
        figures = [f"{rate:,.0f}", f"{statistics.median(shares):.0%}", f"{statistics.median(left):.0%}"]
        rows.append([f"{loader}, {name}", *figures, f"{statistics.median(fair):.0%} ({min(fair):.0%}–{max(fair):.0%})"])
    return rows


def _upload(path: Path, port: int) -> None:
    import s3fs

    s3fs.S3FileSystem(**storage_options(port)).put(str(path), f"{BUCKET}/{path.name}", recursive=path.is_dir())


@contextlib.contextmanager
def _talk_to(python: str | Path, module: str, *arguments: Any) -> Iterator[subprocess.Popen[str]]:
    """A process that ends when its input closes."""
    command = [str(python), "-m", f"{__package__}.{module}", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY) as process:
        yield process


def _answer(process: subprocess.Popen[str], question: str | None = None) -> Any:
    assert process.stdin is not None and process.stdout is not None
    if question is not None:
        print(question, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"{process.args!r} ended with code {process.wait()}")
    return json.loads(line)


if __name__ == "__main__":
    main()
