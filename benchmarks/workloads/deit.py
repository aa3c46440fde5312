"""DeiT's training recipe, with torchvision's RandAugment."""

from __future__ import annotations

import io
from typing import Any

from ..image_sets import RESIZED
from ..workload import FILL, MEAN, STD, Epochs, Job, Workload

SIDE = 224
ERASING = 0.25
MIXUP_ALPHA, CUTMIX_ALPHA = 0.8, 1.0
SMOOTHING = 0.1


def _num_classes(job: Job) -> int:
    return max(1000, len(job.corpus.files))


def with_stoker(job: Job) -> Epochs:
    from stoker import transforms as ops
    from stoker.fields.decoders import RandomResizedCropRGBImageDecoder

    from ..contenders.stoker_loader import open_loader

    labels = {"num_classes": _num_classes(job), "label_smoothing": SMOOTHING}
    steps = [
        RandomResizedCropRGBImageDecoder((SIDE, SIDE), interpolation="bicubic"),
        ops.RandomHorizontalFlip(),
        ops.RandAugment(fill=FILL),
        ops.NormalizeImage(MEAN, STD),
        ops.RandomErasing(ERASING, value="random"),
        ops.RandomChoice([ops.MixUp(alpha=MIXUP_ALPHA, **labels), ops.CutMix(alpha=CUTMIX_ALPHA, **labels)]),
        ops.ToTensor(),
        ops.ToTorchImage(),
    ]
    return open_loader(job, {"image": steps})


class TorchvisionSamples:
    """A map-style dataset of transformed PIL images."""

    def __init__(self, job: Job, transform: Any) -> None:
        self._corpus, self._transform = job.corpus, transform

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image

        data, label = self._corpus[index]
        return self._transform(Image.open(io.BytesIO(data)).convert("RGB")), label


def normalising() -> list[Any]:
    """From PIL to normalised floats, with one pass fewer than scaling to 0..1 first."""
    import torch
    from torchvision.transforms import v2

    return [v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True)]


class _Mixer:
    def __init__(self, job: Job) -> None:
        from torchvision.transforms import v2

        self._count = count = _num_classes(job)
        self._mix = v2.RandomChoice(
            [v2.MixUp(alpha=MIXUP_ALPHA, num_classes=count), v2.CutMix(alpha=CUTMIX_ALPHA, num_classes=count)]
        )

    def mix(self, images: Any, labels: Any) -> list[Any]:
        images, labels = self._mix(images, labels)
        return [images, labels * (1 - SMOOTHING) + SMOOTHING / self._count]

    def collate(self, samples: list[Any]) -> list[Any]:
        import torch

        # Mixing makes a new batch, so `default_collate` would fill shared memory for nothing.
        images, labels = zip(*samples, strict=True)
        return self.mix(torch.stack(images), torch.tensor(labels))


def with_torch(job: Job) -> Epochs:
    from torchvision.transforms import v2

    from ..contenders.torch_loader import open_loader

    steps = [
        v2.RandomResizedCrop(SIDE, interpolation=v2.InterpolationMode.BICUBIC),
        v2.RandomHorizontalFlip(),
        v2.RandAugment(fill=FILL),
        *normalising(),
        v2.RandomErasing(ERASING, value="random", inplace=True),
    ]
    return open_loader(job, TorchvisionSamples(job, v2.Compose(steps)), collate_fn=_Mixer(job).collate)


def with_dali(job: Job) -> Epochs:
    """DALI has no mixing, which torchvision does in the loop, and erases with one colour instead of noise."""
    import torch
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    from ..contenders.dali_loader import read, split_into_epochs

    @pipeline_def(enable_conditionals=True)
    def recipe() -> tuple[Any, Any]:
        stored, labels = read(job)
        images = fn.decoders.image_random_crop(stored, use_fast_idct=True, adjust_orientation=False)
        images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_CUBIC)
        images = rand_augment(images, 2, 9, shape=(SIDE, SIDE), interp_type=types.INTERP_NN)
        if fn.random.coin_flip(probability=ERASING):
            size = fn.random.uniform(range=(0.15, 0.65), shape=[2])
            corner = fn.random.uniform(range=(0, 1), shape=[2]) * (1 - size)
            images = fn.erase(images, anchor=corner, shape=size, normalized=True, fill_value=MEAN.tolist())
        mirror = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, mirror=mirror, mean=MEAN.tolist(), std=STD.tolist()), labels

    options = {"batch_size": job.workload.batch_size, "num_threads": job.workers, "device_id": None, "seed": 0}
    pipeline, mixer = recipe(**options, exec_dynamic=True), _Mixer(job)
    pipeline.build()

    def next_batch() -> list[Any]:
        images, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
        return mixer.mix(images, labels.reshape(-1).long())

    return split_into_epochs(job, next_batch)


WORKLOAD = Workload(
    "deit",
    "DeiT: bicubic crop to 224, flip, RandAugment, normalise, erasing, MixUp or CutMix",
    RESIZED,
    {"stoker": with_stoker, "torch": with_torch, "dali": with_dali},
    faithful=False,
    position=10,
)
