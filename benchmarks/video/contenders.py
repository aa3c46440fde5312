"""The process of one contender of `random_access`. It answers commands, which come and go as lines of JSON.

A peer has a process on each core. Each decodes whole samples on one thread, and resizes their crops with OpenCV,
without antialiasing, straight into shared memory.
"""

from __future__ import annotations

import functools
import json
import math
import mmap
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

SIDE = 224
_SLOTS, _MOST_FRAMES = 32, 16

#: Gives the RGB pixels of the frames with these numbers, which ascend.
Reader = Callable[[list[int]], Any]


def open_torchcodec(video: dict[str, Any], seek_mode: str = "approximate", threads: int = 1) -> Reader:
    from torchcodec.decoders import VideoDecoder

    options = {"dimension_order": "NHWC", "seek_mode": seek_mode, "num_ffmpeg_threads": threads}
    decoder = VideoDecoder(video["path"], **options)
    last = len(decoder) - 1  # Without a scan of the file it may count a frame too few, which is forgiven.
    return lambda numbers: decoder.get_frames_at([min(number, last) for number in numbers]).data.numpy()


def open_decord(video: dict[str, Any], threads: int = 1) -> Reader:
    import decord

    reader = decord.VideoReader(video["path"], num_threads=threads)
    return lambda numbers: reader.get_batch(numbers).asnumpy()


def open_pyav(video: dict[str, Any], skips: bool = False, threads: int = 1) -> Reader:
    """It is given each frame's timestamp. With `skips` it also leaves out the frames that Stoker does."""
    import av

    container = av.open(video["path"])
    stream = container.streams.video[0]
    context = stream.codec_context
    context.thread_count, context.thread_type = threads, "AUTO"

    def read(numbers: list[int]) -> Iterator[Any]:
        stamps = {video["stamps"][number] for number in numbers}
        container.seek(min(stamps), stream=stream)
        for packet in container.demux(stream):
            if skips:
                context.skip_frame = "DEFAULT" if packet.pts in stamps else "NONREF"
            for frame in packet.decode():
                if frame.pts in stamps:
                    stamps.remove(frame.pts)
                    yield frame.to_ndarray(format="rgb24", threads=1)
            if not stamps:
                return

    return read


_OPENERS: dict[str, Callable[..., Reader]] = {"torchcodec": open_torchcodec, "decord": open_decord, "av": open_pyav}


def random_box(height: int, width: int) -> tuple[int, int, int, int]:
    """As `RandomResizedCrop` draws it."""
    for _ in range(10):
        area, aspect = height * width * random.uniform(0.08, 1), 0.75 * (16 / 9) ** random.random()
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if rows <= height and columns <= width:
            return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width / 0.75)), min(width, round(height / 0.75))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


class Peer:
    def __init__(self, videos: list[Any], library: str, stays_open: bool = False, **settings: Any) -> None:
        import cv2

        global _peer
        cv2.setNumThreads(1)
        __import__(library)
        _peer, self._resize = self, cv2.resize
        self._open = functools.lru_cache(None if stays_open else 0)(lambda n: _OPENERS[library](videos[n], **settings))
        memory = mmap.mmap(-1, _SLOTS * _MOST_FRAMES * SIDE * SIDE * 3)
        self._out = np.frombuffer(memory, np.uint8).reshape(_SLOTS, _MOST_FRAMES, SIDE, SIDE, 3)
        self._pool = multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)))

    def load(self, slot: int, video: int, numbers: list[int], is_whole: bool) -> None:
        distinct, box = sorted(set(numbers)), None
        for number, pixels in zip(distinct, self._open(video)(distinct), strict=True):
            top, left, rows, columns = box = box or (
                (0, 0, *pixels.shape[:2]) if is_whole else random_box(*pixels.shape[:2])
            )
            for place in (place for place, own in enumerate(numbers) if own == number):
                self._resize(pixels[top : top + rows, left : left + columns], (SIDE, SIDE), self._out[slot, place])

    def epoch(self, workload: dict[str, Any], epoch: int, clips: list[Any]) -> int:
        tasks = [(slot % _SLOTS, video, numbers, False) for slot, (video, numbers) in enumerate(clips)]
        return sum(1 for _ in self._pool.imap(_load, tasks))

    def whole_frames(self, workload: dict[str, Any], clips: list[Any]) -> Any:
        return np.stack(
            [self._pool.apply(_load, [(0, *clip, True)]) or self._out[0, : len(clip[1])].copy() for clip in clips]
        )


_peer: Peer


def _load(task: tuple[Any, ...]) -> None:
    _peer.load(*task)


def stoker_loader(path: str, workload: dict[str, Any], num_videos: int, is_whole: bool = False) -> Any:
    from stoker import Loader
    from stoker.fields import decoders as D

    image = D.ResizeRGBImageDecoder(SIDE) if is_whole else D.RandomResizedCropRGBImageDecoder(SIDE)
    clip = D.ClipDecoder(image, workload["frames"], stride=workload["stride"])
    pipelines = {"video": [clip], "numbers": [D.FrameNumberDecoder()]}
    indices = np.arange(workload["samples"]) % num_videos
    return Loader(path, workload["batch"], order="random", seed=0, indices=indices, pipelines=pipelines, as_dict=True)


class Stoker:
    """It draws the same clips that the peers are given, since they come from a loader with the same seed."""

    def __init__(self, videos: list[Any], path: str) -> None:
        self._loader = functools.cache(lambda text, *more: stoker_loader(path, json.loads(text), len(videos), *more))

    def epoch(self, workload: dict[str, Any], epoch: int, clips: list[Any]) -> int:
        loader = self._loader(json.dumps(workload))
        loader.set_epoch(epoch)
        return sum(len(batch["video"]) for batch in loader)

    def whole_frames(self, workload: dict[str, Any], clips: list[Any]) -> Any:
        with self._loader(json.dumps(workload), True) as loader:
            return np.concatenate([batch["video"] for batch in loader])[: len(clips)]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a library prints goes to the log.
    contender: Peer | Stoker
    for command, given in map(json.loads, sys.stdin):
        reply = {}
        if command == "start":
            contender = (Peer if "library" in given else Stoker)(**given)
        elif command == "check":
            np.save(given["target"], contender.whole_frames(given["workload"], given["clips"]))
        else:
            start, epochs = time.perf_counter(), 0
            while not epochs or time.perf_counter() - start < given["seconds"]:
                count = contender.epoch(given["workload"], given["epoch"] + 100 * epochs, given["clips"])
                assert count == len(given["clips"])
                epochs += 1
            reply["rate"] = epochs * count / (time.perf_counter() - start)
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
