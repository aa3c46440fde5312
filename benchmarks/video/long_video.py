"""What a clip of a ten-minute video costs: the bytes that are read for it, and the memory of writing and loading.

    python -m benchmarks.video.long_video VIDEO.mp4 [--codec auto tiled-jpeg]

The video is repeated to that length. This needs Linux and PyAV, and for the S3 row the `weed` program.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import mmap
import multiprocessing
import os
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np

from stoker import Dataset, DatasetWriter, Loader
from stoker.fields import VideoField
from stoker.fields import decoders as D

from .. import REPOSITORY
from ..s3_proxy import proxy
from ..s3_server import BUCKET, CLIENT_ENVIRONMENT, find_weed, s3_server, storage_options

SECONDS, CLIPS, EPOCHS = 600, 8, 20


def repeat_video(source: Path, target: Path, seconds: float) -> None:
    """Copy the packets of a video end to end until they last this long."""
    with av.open(str(target), "w") as out:
        stream, shift, time_base = None, 0, 1
        while shift * time_base < seconds:
            with av.open(str(source)) as file:
                given = file.streams.video[0]
                stream, time_base = stream or out.add_stream_from_template(given), given.time_base
                for packet in (packet for packet in file.demux(given) if packet.dts is not None):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    out.mux(packet)
                shift += given.duration


def write(video: Path, target: Path, codec: str) -> float:
    """Returns by how many megabytes writing raised this process's peak memory."""
    field = VideoField(codec)
    field.prepare_to_write()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    DatasetWriter(target, {"video": field}, num_workers=1, progress=False).from_iterable([video])
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def clip_loader(source: Any, **options: Any) -> Loader:
    clip = D.ClipDecoder(D.RandomResizedCropRGBImageDecoder(224), 16, stride=4)
    pipelines = {"video": [clip], "numbers": [D.FrameNumberDecoder()]}
    return Loader(source, 2, indices=[0] * CLIPS, seed=0, pipelines=pipelines, **options)


def needed_bytes(path: Path, clips: list[Any]) -> int:
    """The bytes of the tiles of these clips' frames, or of their packets from the keyframe on, without headers."""
    with Dataset(path) as dataset:
        runs = (run for numbers in clips for run in dataset[0][0]._stored.runs(np.unique(numbers)))
        return sum(len(data) for run in runs for _, data in run.values)


def own_megabytes() -> float:
    """The process's memory, without the pages of files, which the system takes back when it needs them."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def cached_bytes(path: Path) -> int:
    """How much of a file the system has in memory."""
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages.ctypes):
        raise SystemExit(f"mincore fails on {path}")
    return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE


@contextlib.contextmanager
def on_disk(path: Path, os_cache: bool) -> Iterator[tuple[Loader, Callable[[], int]]]:
    """The count is of what the disk delivers, with all that the system reads ahead. It starts from a fresh copy."""
    copy = Path(shutil.copy(path, path.with_suffix(".copy")))
    with copy.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(copy):
        raise SystemExit(f"{copy} stays in memory. Give --work a folder on a real disk")
    with clip_loader(copy, os_cache=os_cache) as loader:
        yield loader, lambda: cached_bytes(copy)
    copy.unlink()


@contextlib.contextmanager
def in_s3(path: Path, weed: str) -> Iterator[tuple[Loader, Callable[[], int]]]:
    """The count is of all that the server sends, with its headers."""
    import s3fs

    sizes: list[int] = []
    os.environ.update(CLIENT_ENVIRONMENT)
    with s3_server(weed, path.parent / "s3") as server:
        s3fs.S3FileSystem(**storage_options(server.port)).put_file(str(path), f"{BUCKET}/{path.name}")
        with proxy(server.port, spoil=lambda head, data: (sizes.append(len(data)), data)[1]) as port:
            options = {"storage_options": storage_options(port), "cache_dir": path.parent / "cache"}
            with clip_loader(f"s3://{BUCKET}/{path.name}", **options) as loader:
                yield loader, lambda: sum(sizes)
    shutil.rmtree(path.parent / "s3")


def measure(name: str, path: Path, opened: Any) -> None:
    with opened as (loader, bytes_read):
        before = bytes_read()
        clips = [clip for _, numbers in loader for clip in numbers]
        read, memory = bytes_read() - before, []
        for _ in range(EPOCHS):
            for _ in loader:
                pass
            memory.append(own_megabytes())
    needed = needed_bytes(path, clips)
    print(
        f"  {name}: {read / CLIPS / 1000:.0f} kB a clip, {read / needed:.2f} times what it must decode; "
        f"MB after each of {EPOCHS} epochs: {' '.join(f'{each:.0f}' for each in memory)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.video.long_video", description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--codec", nargs="+", default=["auto", "tiled-jpeg"])
    parser.add_argument("--work", type=Path, default=REPOSITORY / "build", help="it must be on a real disk")
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        repeat_video(options.video, long := Path(folder, "long.mp4"), SECONDS)
        for codec in options.codec:
            path = Path(folder, f"{codec}.stoker")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                growth = process.submit(write, long, path, codec).result()
            with Dataset(path) as dataset:
                print(f"{codec}: {dataset[0][0]}, {path.stat().st_size / 1e6:.1f} MB; writing took {growth:.0f} MB")
            measure("mapped", path, on_disk(path, os_cache=True))
            measure("os_cache=False", path, on_disk(path, os_cache=False))
            if weed := find_weed():
                measure("S3", path, in_s3(path, weed))


if __name__ == "__main__":
    main()
