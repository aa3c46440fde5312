"""DINO's multi-crop recipe: two large and eight small views of each photo."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any, NamedTuple

from ..image_sets import RESIZED
from ..workload import MEAN, STD, Epochs, Job, Output, Workload
from .deit import TorchvisionSamples, normalising


class View(NamedTuple):
    side: int
    scale: tuple[float, float]
    blur: float
    solarize: float = 0.0


VIEWS = (View(224, (0.4, 1.0), 1.0), View(224, (0.4, 1.0), 0.1, 0.2), *[View(96, (0.05, 0.4), 0.5)] * 8)
JITTER, JITTER_CHANCE, GRAY_CHANCE = (0.4, 0.4, 0.2, 0.1), 0.8, 0.2
SIGMA = (0.1, 2.0)
#: Three of the largest deviations on each side.
KERNEL_SIZE = 13


def with_stoker(job: Job) -> Epochs:
    from stoker import PipelineSpec
    from stoker import transforms as ops
    from stoker.fields.decoders import RandomResizedCropRGBImageDecoder

    from ..contenders.stoker_loader import open_loader

    def spec(view: View) -> PipelineSpec:
        steps = [
            ops.RandomHorizontalFlip(),
            ops.RandomApply([ops.ColorJitter(*JITTER)], JITTER_CHANCE),
            ops.RandomGrayscale(GRAY_CHANCE),
            ops.RandomApply([ops.GaussianBlur(KERNEL_SIZE, SIGMA)], view.blur),
            ops.RandomSolarize(128, view.solarize),
            ops.NormalizeImage(MEAN, STD),
            ops.ToTensor(),
            ops.ToTorchImage(),
        ]
        decoder = RandomResizedCropRGBImageDecoder(view.side, view.scale, interpolation="bicubic")
        return PipelineSpec("image", decoder, steps)

    views = {f"view {number}": spec(view) for number, view in enumerate(VIEWS)}
    return open_loader(job, {"image": None, "label": None, **views, "labels": PipelineSpec("label")})


def _pillow_blur(image: Any) -> Any:
    """As DINO's authors blur. It is faster than torchvision's `GaussianBlur`."""
    from PIL import ImageFilter

    return image.filter(ImageFilter.GaussianBlur(random.uniform(*SIGMA)))


class _Views(TorchvisionSamples):
    def __init__(self, job: Job, transforms: list[Any]) -> None:
        super().__init__(job, self._all)
        self._transforms = transforms

    def _all(self, image: Any) -> list[Any]:
        return [transform(image) for transform in self._transforms]

    def __getitem__(self, index: int) -> Any:
        views, label = super().__getitem__(index)
        return *views, label


def with_torch(job: Job) -> Epochs:
    from torchvision.transforms import v2

    from ..contenders.torch_loader import open_loader

    def transform(view: View) -> Any:
        steps = [
            v2.RandomResizedCrop(view.side, view.scale, interpolation=v2.InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*JITTER)], JITTER_CHANCE),
            v2.RandomGrayscale(GRAY_CHANCE),
            v2.RandomApply([_pillow_blur], view.blur),
            *([v2.RandomSolarize(128, view.solarize)] if view.solarize else []),
        ]
        return v2.Compose([*steps, *normalising()])

    return open_loader(job, _Views(job, [transform(view) for view in VIEWS]))


def with_dali(job: Job) -> Epochs:
    """DALI's jitter is one linear map, in a fixed order."""
    import torch
    from nvidia.dali import fn, pipeline_def, types

    from ..contenders.dali_loader import read, split_into_epochs

    brightness, contrast, saturation, hue = JITTER

    def around(centre: float, reach: float) -> Any:
        return fn.random.uniform(range=(centre - reach, centre + reach))

    @pipeline_def(enable_conditionals=True)
    def recipe() -> tuple[Any, ...]:
        stored, labels = read(job)
        whole, outputs = fn.decoders.image(stored, use_fast_idct=True, adjust_orientation=False), []
        for view in VIEWS:
            size = [view.side, view.side]
            images = fn.random_resized_crop(whole, size=size, random_area=view.scale, interp_type=types.INTERP_CUBIC)
            if fn.random.coin_flip(probability=JITTER_CHANCE):
                images = fn.color_twist(
                    images,
                    brightness=around(1, brightness),
                    contrast=around(1, contrast),
                    saturation=around(1, saturation),
                    hue=around(0, 360 * hue),
                )
            if fn.random.coin_flip(probability=GRAY_CHANCE):
                images = fn.saturation(images, saturation=0)
            if fn.random.coin_flip(probability=view.blur):
                images = fn.gaussian_blur(images, sigma=fn.random.uniform(range=SIGMA))
            if view.solarize:  # noqa: SIM102  (DALI cannot join a Python condition to one of its own.)
                if fn.random.coin_flip(probability=view.solarize):
                    images = fn.lookup_table(
                        images, keys=list(range(256)), values=[min(n, 255 - n) for n in range(256)], dtype=types.UINT8
                    )
            mirror = fn.random.coin_flip()
            outputs.append(fn.crop_mirror_normalize(images, mirror=mirror, mean=MEAN.tolist(), std=STD.tolist()))
        return (*outputs, labels)

    options = {"batch_size": job.workload.batch_size, "num_threads": job.workers, "device_id": None, "seed": 0}
    pipeline = recipe(**options, exec_dynamic=True)
    pipeline.build()
    return split_into_epochs(job, lambda: [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()])


WORKLOAD = Workload(
    "dino",
    "DINO: 2×224 + 8×96 bicubic crops, each with flip, jitter, gray, blur, normalise",
    replace(RESIZED, samples=1024),
    {"stoker": with_stoker, "torch": with_torch, "dali": with_dali},
    outputs=tuple(Output((3, view.side, view.side)) for view in VIEWS),
    batch_size=64,
    faithful=False,
    position=11,
)
