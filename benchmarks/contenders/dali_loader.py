"""NVIDIA DALI. It runs on the CPU unless the setting `device` says otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from nvidia.dali import Pipeline, fn, types

from ..workload import (
    CENTRE_RATIO,
    CUTOUT_PIXELS,
    FILL,
    MEAN,
    STD,
    TRANSLATE_PIXELS,
    Epochs,
    Job,
    Recipe,
    Settings,
    Workload,
)

_CROP = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3], "num_attempts": 10}


def settings(workload: Workload) -> list[Settings]:
    if workload.recipe is Recipe.TRANSLATE_CUTOUT:
        return [{"layout": "CHW"}, {"layout": "HWC"}]
    first = {"layout": "CHW", "antialias": False}
    if not workload.images.is_raw:
        first |= {"fused_crop": True, "fast_idct": True}
    changes = [{"layout": "HWC"}]
    changes += [{name: not value} for name, value in first.items() if isinstance(value, bool)]
    return [first, *(first | change for change in changes)]


def build(job: Job) -> Epochs:
    device_id = 0 if _is_on_gpu(job) else None
    pipeline = Pipeline(job.workload.batch_size, job.workers, device_id=device_id, seed=0, exec_dynamic=True)
    with pipeline:
        stored, labels = read(job)
        pipeline.set_outputs(_finish(job, _GEOMETRY[job.workload.recipe](job, stored)), labels)
    pipeline.build()

    def next_batch() -> list[Any]:
        images, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
        return [images.permute(0, 3, 1, 2) if job.settings["layout"] == "HWC" else images, labels]

    return split_into_epochs(job, next_batch)


def split_into_epochs(job: Job, next_batch: Callable[[], list[Any]]) -> Epochs:
    left_over: list[Any] = []

    def epoch() -> Iterator[list[Any]]:
        # DALI's stream has no ends. Splitting the batch that spans two epochs wastes none of its work.
        remaining = len(job.corpus)
        while remaining:
            batch = left_over.pop() if left_over else next_batch()
            if len(batch[-1]) > remaining:
                left_over.append([tensor[remaining:] for tensor in batch])
                batch = [tensor[:remaining] for tensor in batch]
            remaining -= len(batch[-1])
            yield batch

    return epoch


def read(job: Job) -> tuple[Any, Any]:
    files = [str(job.corpus.path(index)) for index in range(len(job.corpus))]
    stored, labels = fn.readers.file(files=files, labels=job.corpus.labels.tolist(), shuffle_after_epoch=True)
    if job.workload.images.is_raw:
        stored = fn.reshape(fn.decoders.numpy(stored), layout="HWC")
    return stored, labels


def _is_on_gpu(job: Job) -> bool:
    return job.settings.get("device") == "cuda"


def _decoding(job: Job) -> dict[str, Any]:
    return {
        "device": "mixed" if _is_on_gpu(job) else "cpu",
        "use_fast_idct": job.settings["fast_idct"],
        "adjust_orientation": False,
    }


def _resizing(job: Job) -> dict[str, Any]:
    return {"size": [job.workload.side] * 2, "antialias": job.settings["antialias"]}


def _random_crop(job: Job, stored: Any) -> Any:
    if job.settings.get("fused_crop"):
        return fn.resize(fn.decoders.image_random_crop(stored, **_CROP, **_decoding(job)), **_resizing(job))
    images = stored if job.workload.images.is_raw else fn.decoders.image(stored, **_decoding(job))
    return fn.random_resized_crop(images, **_CROP, **_resizing(job))


def _centre_crop(job: Job, stored: Any) -> Any:
    shape = fn.peek_image_shape(stored, adjust_orientation=False)
    side = fn.cast(fn.reductions.min(shape[:2]) * CENTRE_RATIO, dtype=types.FLOAT)
    if job.settings["fused_crop"]:
        crop = fn.decoders.image_crop(stored, crop_h=side, crop_w=side, **_decoding(job))
    else:
        crop = fn.crop(fn.decoders.image(stored, **_decoding(job)), crop_h=side, crop_w=side)
    return fn.resize(crop, **_resizing(job))


def _plain_crop(job: Job, stored: Any) -> Any:
    place = {name: fn.random.uniform(range=(0, 1)) for name in ("crop_pos_x", "crop_pos_y")}
    size = [job.workload.side] * 2
    if job.settings["fused_crop"]:
        return fn.decoders.image_crop(stored, crop=size, **place, **_decoding(job))
    return fn.crop(fn.decoders.image(stored, **_decoding(job)), crop=size, **place)


def _translate_cutout(job: Job, stored: Any) -> Any:
    side, fill = job.workload.side, [float(level) for level in FILL]
    shift = fn.random.uniform(values=list(range(-TRANSLATE_PIXELS, TRANSLATE_PIXELS + 1)), shape=[2], dtype=types.INT32)
    images = fn.slice(
        stored, start=shift, shape=[side, side], axes=[0, 1], out_of_bounds_policy="pad", fill_values=fill
    )
    corner = fn.random.uniform(values=list(range(side - CUTOUT_PIXELS + 1)), shape=[2])
    return fn.erase(images, anchor=corner, shape=[CUTOUT_PIXELS] * 2, axis_names="HW", fill_value=fill)


def _finish(job: Job, images: Any) -> Any:
    mirror = 0 if job.workload.recipe is Recipe.CENTRE_CROP else fn.random.coin_flip()
    values = {"mean": MEAN.tolist(), "std": STD.tolist()} if job.workload.normalised else {"dtype": types.UINT8}
    return fn.crop_mirror_normalize(images, mirror=mirror, output_layout=job.settings["layout"], **values)


_GEOMETRY = {
    Recipe.RANDOM_CROP: _random_crop,
    Recipe.PLAIN_CROP: _plain_crop,
    Recipe.CENTRE_CROP: _centre_crop,
    Recipe.TRANSLATE_CUTOUT: _translate_cutout,
}
