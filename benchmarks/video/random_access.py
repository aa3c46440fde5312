"""Random clips and random frames, cropped to 224, from Stoker's files beside TorchCodec, decord and PyAV.

    python -m benchmarks.setup_peers --peers torchcodec decord pyav
    python -m benchmarks.video.random_access [--videos FOLDER] [--rounds 5]

In a round every contender loads the same clips, in an order that is reversed every other round. Ratios are taken
within a round. This needs Linux.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from stoker import DatasetWriter
from stoker.fields import IntField, VideoField

from .. import REPOSITORY
from ..process import ContenderError, ContenderProcess
from ..ratios import Spread, table
from ..roster import MAIN_ENVIRONMENT, default_peers_folder, environment_python
from .contenders import SIDE, stoker_loader

WORKLOADS = {
    "clips": {"frames": 16, "stride": 1, "samples": 60, "batch": 6},
    "strided": {"frames": 16, "stride": 4, "samples": 60, "batch": 6},
    "frames": {"frames": 1, "stride": 1, "samples": 120, "batch": 30},
}
CODECS = ("auto", "tiled-jpeg", "tiled")
#: A loader opens a file for each sample, unless there are few enough to keep all open. TorchCodec and decord then also
#: go on from the last frame that they decoded, which is seldom near when there are many videos.
PEERS: dict[str, dict[str, Any]] = {
    "TorchCodec": {"library": "torchcodec"},
    "decord": {"library": "decord"},
    "PyAV": {"library": "av"},
    "TorchCodec, kept open": {"library": "torchcodec", "stays_open": True},
    "decord, kept open": {"library": "decord", "stays_open": True},
    "PyAV, kept open": {"library": "av", "stays_open": True},
}
#: These are run only if `--peers` names them.
VARIANTS: dict[str, dict[str, Any]] = {
    "TorchCodec, exact": {"library": "torchcodec", "seek_mode": "exact"},
    "TorchCodec, 2 threads": {"library": "torchcodec", "threads": 2},
    "decord, 2 threads": {"library": "decord", "threads": 2},
    "PyAV, 2 threads": {"library": "av", "threads": 2},
    "PyAV, kept open, skipping": {"library": "av", "stays_open": True, "skips": True},
}
_CHECKED_SAMPLES, _MOST_LEVELS_OFF, _BLOCK = 10, 3, 8


def describe(path: Path) -> dict[str, Any]:
    with av.open(str(path)) as file:
        stamps = sorted(packet.pts for packet in file.demux(video=0) if packet.pts is not None)
    return {"path": str(path), "stamps": stamps}


def thumbnails(frames: Any) -> Any:
    """The means of blocks, which hardly depend on how the frames were resized."""
    blocks = frames.reshape(*frames.shape[:-3], SIDE // _BLOCK, _BLOCK, SIDE // _BLOCK, _BLOCK, 3)
    return blocks.mean((-2, -4), dtype=np.float32)


def prepare(paths: list[Path], folder: Path) -> None:
    """Write a file in each codec, and thumbnails of PyAV's sequential decode."""
    folder.mkdir(parents=True, exist_ok=True)
    for codec in CODECS:
        if not (target := folder / f"{codec}.stoker").exists():
            writer = DatasetWriter(target, {"video": VideoField(codec), "label": IntField()}, progress=False)
            writer.from_iterable((path, number) for number, path in enumerate(paths))
    for number, path in enumerate(paths):
        if not (target := folder / f"{number}.npy").exists():
            with av.open(str(path)) as file:
                images = (Image.fromarray(frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0))
                np.save(
                    target, [np.asarray(image.resize((SIDE // _BLOCK,) * 2, Image.Resampling.BOX)) for image in images]
                )


def drawn_clips(folder: Path, workload: dict[str, Any], num_videos: int, epochs: int) -> list[list[Any]]:
    """For each epoch, the video and the frame numbers of each sample."""
    with stoker_loader(str(folder / "tiled-jpeg.stoker"), workload, num_videos) as loader:
        return [
            [clip for batch in loader for clip in zip(batch["label"].ravel().tolist(), batch["numbers"].tolist())]  # noqa: B905
            for _ in range(epochs)
        ]


def check(process: ContenderProcess, folder: Path, workload: dict[str, Any], clips: list[Any]) -> None:
    """Uncropped, the frames must be near those of the sequential decode, and nearer than to their neighbours."""
    process.call("check", workload=workload, clips=clips, target=str(folder / "checked.npy"))
    given, errors = thumbnails(np.load(folder / "checked.npy")), {}
    for shift in (-1, 0, 1):
        expected = [np.load(folder / f"{video}.npy").take(np.add(own, shift), 0, mode="clip") for video, own in clips]
        errors[shift] = np.abs(given - expected).mean()
    if errors[0] > _MOST_LEVELS_OFF or min(errors, key=errors.__getitem__) != 0:
        raise ContenderError("failed", f"its frames are not the right ones: they are off by {errors} levels")


def race(
    processes: dict[str, ContenderProcess], folder: Path, workload: dict[str, Any], epochs: list[list[Any]]
) -> dict[str, Any]:
    """The rates of each contender. Epoch 0 is for checking and warming up."""
    rates: dict[str, list[float]] = {name: [] for name in processes}
    for name, process in processes.items():
        try:
            check(process, folder, workload, epochs[0][:_CHECKED_SAMPLES])
        except ContenderError as error:
            raise SystemExit(f"{name} {error}. See {folder / 'contenders.log'}") from None
    for epoch, clips in enumerate(epochs):
        for name in list(processes)[:: -1 if epoch % 2 else 1]:
            reply = processes[name].call("turn", workload=workload, epoch=epoch, clips=clips, seconds=0.5 * bool(epoch))
            rates[name].append(reply["rate"])
    return {name: np.array(own[1:]) for name, own in rates.items()}


def rates_table(rates: dict[str, Any], peers: dict[str, Any]) -> str:
    groups = [[name for name in peers if not peers[name].get("stays_open")], list(peers)]
    fastest = dict.fromkeys(max(group, key=lambda name: np.median(rates[name])) for group in groups if group)
    rows = [
        [name, Spread.of(own).text(",.1f"), *(Spread.of(own / rates[peer]).text() for peer in fastest)]
        for name, own in rates.items()
    ]
    return table(["Contender", "Samples/s", *(f"Ratio to {peer}" for peer in fastest)], rows)


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.video.random_access", description=__doc__)
    videos = Path(data, "video") if (data := os.environ.get("STOKER_TEST_DATA")) else None
    work = os.environ.get("STOKER_BENCHMARK_WORK") or REPOSITORY / "build" / "benchmark"
    parser.add_argument("--videos", type=Path, default=videos, required=not videos, help="MP4 and Matroska files")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=CODECS)
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, *VARIANTS], default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path(work))
    parser.add_argument("--peers-folder", type=Path, default=default_peers_folder())
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    paths = sorted(path for path in options.videos.absolute().rglob("*") if path.suffix in (".mp4", ".mkv", ".webm"))
    sizes = {str(path): path.stat().st_size for path in paths}
    folder = options.work.absolute() / "video" / hashlib.sha256(repr(sizes).encode()).hexdigest()[:12]
    prepare(paths, folder)
    stored = {codec: (folder / f"{codec}.stoker").stat().st_size for codec in CODECS}
    listed = {"The source files": (source := sum(sizes.values())), **stored}.items()
    print(
        table(["Stored as", "Bytes", "Ratio"], [[name, f"{size:,}", f"{size / source:.2f}"] for name, size in listed])
    )
    peers = {name: (PEERS | VARIANTS)[name] for name in options.peers}
    entrants = {f"Stoker, {codec}": {"path": str(folder / f"{codec}.stoker")} for codec in options.codecs} | peers
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
    videos, processes = [describe(path) for path in paths], {}
    peers_python = environment_python(options.peers_folder, MAIN_ENVIRONMENT)
    if peers and not peers_python.exists():
        raise SystemExit("The peers are missing. Run: python -m benchmarks.setup_peers --peers torchcodec decord pyav")
    with contextlib.ExitStack() as stack:
        for name, settings in entrants.items():
            python = peers_python if name in peers else Path(sys.executable)
            processes[name] = ContenderProcess(python, environment, folder / "contenders.log", "video.contenders")
            stack.callback(processes[name].close)
            try:
                processes[name].call("start", videos=videos, **settings)
            except ContenderError as error:
                raise SystemExit(f"{name} {error}. See {folder / 'contenders.log'}") from None
        for name in options.only:
            epochs = drawn_clips(folder, WORKLOADS[name], len(paths), options.rounds + 1)
            print(f"\n{name}\n\n{rates_table(race(processes, folder, WORKLOADS[name], epochs), peers)}", flush=True)


if __name__ == "__main__":
    main()
