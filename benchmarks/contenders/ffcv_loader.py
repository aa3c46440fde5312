"""FFCV."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from ffcv import transforms
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.fields.rgb_image import IMAGE_MODES
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter
from PIL import Image

from ..workload import Epochs, Job, Settings, Workload
from .ffcv_api import image_pipeline

_DEFAULT_PAGE_BYTES = 1 << 23


def settings(workload: Workload) -> list[Settings]:
    store = {"store": "raw pixels"} if workload.images.is_png else {}  # FFCV cannot read PNGs.
    return [{"batches_ahead": 3, **store}, {"batches_ahead": 1, **store}]


def file_name(workload: Workload) -> str:
    return "data.beton"


def write(job: Job, target: Path) -> None:
    """Store the corpus's own bytes, so that FFCV decodes what the others do."""
    field = RGBImageField("raw")
    if job.workload.images.is_png:
        field = _decoding(field)
    elif not job.workload.images.is_raw:
        field.encode = _store_jpeg  # A subclass would be recorded in the file as a custom type.
    _write(job, target, field)


def write_reencoded(job: Job, target: Path) -> None:
    """FFCV's stock way to store JPEGs, which takes pixels."""
    _write(job, target, _decoding(RGBImageField("jpg", jpeg_quality=90)))


def _decoding(field: RGBImageField) -> RGBImageField:
    """The field, made to take a file's bytes in place of pixels."""
    encode_pixels = field.encode

    def encode(destination: Any, data: bytes, malloc: Callable[[int], Any]) -> None:
        encode_pixels(destination, cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB), malloc)

    field.encode = encode
    return field


def build(job: Job) -> Epochs:
    pipelines = {
        "image": image_pipeline(job, decoders, transforms),
        "label": [decoders.IntDecoder(), transforms.ToTensor()],
    }
    loader = Loader(
        str(job.file),
        job.workload.batch_size,
        job.workers,
        os_cache=True,
        order=OrderOption.RANDOM,
        seed=0,
        drop_last=False,
        pipelines=pipelines,
        batches_ahead=job.settings["batches_ahead"],
    )

    # FFCV allocates its buffers anew each epoch. That is nothing in a real epoch, but much in one this short.
    loader.graph.allocate_memory = functools.cache(loader.graph.allocate_memory)

    def epoch() -> Iterator[tuple[Any, Any]]:
        for images, labels in loader:
            yield images[: len(labels)], labels  # NormalizeImage returns its whole buffer for a short batch.

    return epoch


def _store_jpeg(destination: Any, jpeg: bytes, malloc: Callable[[int], Any]) -> None:
    destination["mode"] = IMAGE_MODES["jpg"]
    destination["width"], destination["height"] = Image.open(io.BytesIO(jpeg)).size
    destination["data_ptr"], storage = malloc(len(jpeg))
    storage[:] = np.frombuffer(jpeg, np.uint8)


def _write(job: Job, target: Path, field: RGBImageField) -> None:
    largest = max(path.stat().st_size for path in job.corpus.files)
    if job.workload.images.is_png:
        largest = max(3 * math.prod(job.corpus.size(index)) for index in range(len(job.corpus.files)))
    page_size = max(_DEFAULT_PAGE_BYTES, 2 << largest.bit_length())  # A sample must fit a page.
    writer = DatasetWriter(str(target), {"image": field, "label": IntField()}, page_size, job.workers)
    writer.from_indexed_dataset(job.corpus)
