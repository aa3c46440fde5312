"""Semantic segmentation: an image and its mask take the same random crop and flip."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..corpus import Corpus
from ..image_sets import RESIZED, ImageSet
from ..workload import MEAN, STD, Epochs, Job, Output, Workload

SIDE, SCALE, CLASSES = 512, (0.25, 1.0), 8


def _mask_path(image: Path) -> Path:
    return image.with_suffix(".png")


def _write_pair(photos: Sequence[Path], number: int, target: Path) -> None:
    """The mask is the photo's coarse brightness in bands, which gives a few dozen regions with curved edges."""
    RESIZED.write(photos, number, target)
    with Image.open(target) as image:
        smooth = image.convert("L").resize((8, 8), Image.Resampling.BOX).resize(image.size, Image.Resampling.BICUBIC)
    Image.fromarray(np.asarray(smooth) // (256 // CLASSES)).save(_mask_path(target))


class _Samples:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        path = self._corpus.path(index)
        return path, _mask_path(path), int(self._corpus.labels[index])


def with_stoker(job: Job) -> Epochs:
    from dataclasses import replace

    from stoker import DatasetWriter
    from stoker.fields import ImageField, IntField, MaskField
    from stoker.fields.decoders import MaskDecoder, RandomResizedCropRGBImageDecoder
    from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    from ..contenders.stoker_loader import open_loader

    file = job.file.with_name(f"masks-{job.file.name}")
    if not file.exists():
        fields = {"image": ImageField(job.settings["codec"]), "mask": MaskField(), "label": IntField()}
        DatasetWriter(file, fields, num_workers=job.workers, progress=False).from_indexed_dataset(_Samples(job.corpus))
    augment = [RandomResizedCropRGBImageDecoder(SIDE, SCALE), RandomHorizontalFlip()]
    image = [*augment, NormalizeImage(MEAN, STD), ToTensor(), ToTorchImage()]
    return open_loader(replace(job, file=file), {"image": image, "mask": [MaskDecoder(), ToTensor()]})


class _TorchSamples(_Samples):
    """As torchvision advises for speed: its own decoders, and uint8 tensors until the last step."""

    def __init__(self, corpus: Corpus) -> None:
        from torchvision.transforms import v2

        super().__init__(corpus)
        self._augment = v2.Compose([v2.RandomResizedCrop(SIDE, SCALE), v2.RandomHorizontalFlip()])
        self._normalise = v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True)

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        from torchvision import io, tv_tensors

        image, mask, label = super().__getitem__(index)
        image, mask = tv_tensors.Image(io.decode_image(image, "RGB")), tv_tensors.Mask(io.decode_image(mask))
        image, mask = self._augment(image, mask)
        return self._normalise(image.float()), mask[0], label


def with_torch(job: Job) -> Epochs:
    from ..contenders.torch_loader import open_loader

    return open_loader(job, _TorchSamples(job.corpus))


def with_dali(job: Job) -> Epochs:
    import torch
    from nvidia.dali import Pipeline, fn, types

    count, batch_size = len(job.corpus), job.workload.batch_size
    images, masks, labels = zip(*map(_Samples(job.corpus).__getitem__, range(count)), strict=True)
    reading = {"labels": list(labels), "shuffle_after_epoch": True, "pad_last_batch": True}  # Both shuffle alike.
    pipeline = Pipeline(batch_size, job.workers, device_id=None, seed=0, exec_dynamic=True)
    with pipeline:
        jpeg, label = fn.readers.file(files=list(map(str, images)), **reading)
        png, _ = fn.readers.file(files=list(map(str, masks)), **reading)
        corner, extent = fn.random_crop_generator(fn.peek_image_shape(jpeg)[:2], random_area=list(SCALE))
        crop, mirror = {"start": corner, "shape": extent, "axes": [0, 1], "device": "cpu"}, fn.random.coin_flip()
        image = fn.resize(fn.decoders.image_slice(jpeg, **crop), size=[SIDE, SIDE])
        image = fn.crop_mirror_normalize(image, mirror=mirror, mean=MEAN.tolist(), std=STD.tolist())
        mask = fn.decoders.image_slice(png, output_type=types.GRAY, **crop)
        mask = fn.resize(mask, size=[SIDE, SIDE], interp_type=types.INTERP_NN, antialias=False)
        pipeline.set_outputs(image, fn.squeeze(fn.flip(mask, horizontal=mirror), axes=[2]), label)
    pipeline.build()

    def epoch() -> Iterator[list[Any]]:
        for step in range(math.ceil(count / batch_size)):
            yield [torch.from_dlpack(output.as_tensor())[: count - step * batch_size] for output in pipeline.run()]

    return epoch


WORKLOAD = Workload(
    "segmentation",
    "JPEG and mask, at most 512 px; the same random-resized crop to 512 and flip, normalise",
    ImageSet("segmented", 1024, ".jpg", _write_pair, distinct=1024),
    {"stoker": with_stoker, "torch": with_torch, "dali": with_dali},
    (Output((3, SIDE, SIDE)), Output((SIDE, SIDE), "uint8")),
    batch_size=16,
    position=22,
)
