"""DETR's multi-scale training: each image gets its own size, and a batch is padded to its largest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..corpus import Corpus
from ..image_sets import COCO_SIZED
from ..workload import MEAN, STD, Epochs, Job, Output, Workload

SCALES, LONGEST, BOXES = tuple(range(480, 801, 32)), 1333, 8


def _is_scaled(height: int, width: int) -> bool:
    """torchvision rounds down, so its sides may be a pixel short."""
    return not {min(height, width), min(height, width) + 1}.isdisjoint(SCALES) or abs(max(height, width) - LONGEST) <= 1


class _Samples:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._corners = np.sort(np.random.default_rng(0).random((len(corpus), BOXES, 2, 2), np.float32), axis=2)

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        boxes = {"boxes": self._boxes(index, *self._corpus.size(index)), "labels": [0] * BOXES}
        return self._corpus.path(index), boxes, int(self._corpus.labels[index])

    def _boxes(self, index: int, width: int, height: int) -> Any:
        return (self._corners[index] * np.array([width, height], np.float32)).reshape(BOXES, 4)


def with_stoker(job: Job) -> Epochs:
    from stoker import DatasetWriter, Loader
    from stoker.fields import BoxField, ImageField, IntField
    from stoker.fields.decoders import BoxDecoder, PixelMaskDecoder, ShortestSideRGBImageDecoder
    from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    file: Path = job.file.with_name(f"boxes-{job.file.name}")
    if not file.exists():
        fields = {"image": ImageField(job.settings["codec"]), "boxes": BoxField(), "label": IntField()}
        DatasetWriter(file, fields, num_workers=job.workers, progress=False).from_indexed_dataset(_Samples(job.corpus))
    augment = [ShortestSideRGBImageDecoder(SCALES, LONGEST), RandomHorizontalFlip()]
    pipelines: dict[str, Any] = {
        "image": [*augment, NormalizeImage(MEAN, STD), ToTensor(), ToTorchImage()],
        "boxes": [BoxDecoder(), ToTensor()],
        "pixel_mask": [PixelMaskDecoder(), ToTensor()],
    }
    loader = Loader(file, job.workload.batch_size, job.workers, order="random", seed=0, pipelines=pipelines)
    return lambda: ((images, mask, boxes, labels) for images, boxes, labels, mask in loader)


class _TorchSamples(_Samples):
    """As torchvision advises for speed: its own decoder, and uint8 tensors until the last step."""

    def __init__(self, corpus: Corpus) -> None:
        from torchvision.transforms import v2

        super().__init__(corpus)
        self._augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomShortestSize(list(SCALES), LONGEST)])
        self._normalise = v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True)

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        from torchvision import io, tv_tensors

        image = tv_tensors.Image(io.decode_image(self._corpus.path(index), "RGB"))
        height, width = image.shape[1:]
        boxes = tv_tensors.BoundingBoxes(self._boxes(index, width, height), format="xyxy", canvas_size=(height, width))
        image, boxes = self._augment(image, boxes)
        # The decoder gives channels-last memory, which is the fastest to resize but ten times slower to normalise.
        return self._normalise(image.contiguous().float()), boxes, int(self._corpus.labels[index])


def _pad(samples: Sequence[tuple[Any, Any, int]]) -> tuple[Any, ...]:
    """Pads straight into shared memory, as `default_collate` stacks, so that sending the batch copies nothing."""
    import torch

    def shared_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)  # New pages hold zeros.
        return torch.empty(0, dtype=dtype).set_(storage).view(shape)

    images, boxes, labels = zip(*samples, strict=True)
    size = [max(image.shape[axis] for image in images) for axis in (1, 2)]
    batch = shared_zeros((len(images), 3, *size), torch.float32)
    mask = shared_zeros((len(images), *size), torch.bool)
    for number, image in enumerate(images):
        batch[number, :, : image.shape[1], : image.shape[2]] = image
        mask[number, : image.shape[1], : image.shape[2]] = True
    return batch, mask, torch.stack(boxes), torch.tensor(labels)


def with_torch(job: Job) -> Epochs:
    from ..contenders.torch_loader import open_loader

    return open_loader(job, _TorchSamples(job.corpus), collate_fn=_pad)


WORKLOAD = Workload(
    "detr",
    "JPEG of at most 640 px and boxes; shorter side to 480–800, flip, normalise, pad, pixel mask",
    COCO_SIZED,
    {"stoker": with_stoker, "torch": with_torch},
    (Output((3, -1, -1)), Output((-1, -1), "bool"), Output((BOXES, 4))),
    batch_size=4,
    position=23,
    allows_size=_is_scaled,
    is_padded=True,
)
