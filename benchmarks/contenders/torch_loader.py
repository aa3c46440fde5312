"""torch's DataLoader. It needs only Pillow, and uses a faster decoder where one is installed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..workload import Epochs, Job, Settings, Workload
from .python_batches import BatchMaker, Normaliser, decoder_settings


def settings(workload: Workload) -> list[Settings]:
    if not workload.normalised:
        return decoder_settings(workload)
    return [
        {**decoder, "normalise_in": place} for decoder in decoder_settings(workload) for place in ("loop", "workers")
    ]


def build(job: Job) -> Epochs:
    place = job.settings.get("normalise_in")
    epochs = open_loader(job, _Batches(job, normalise=place == "workers"), collate_fn=tuple)
    return _normalising(job, epochs) if place == "loop" else epochs


def open_loader(job: Job, dataset: Any, **options: Any) -> Epochs:
    """A shuffling DataLoader whose workers outlive each epoch."""
    loader = DataLoader(
        dataset, job.workload.batch_size, shuffle=True, num_workers=job.workers, persistent_workers=True, **options
    )
    return loader.__iter__


class _Batches(BatchMaker, Dataset[Any]):
    def __len__(self) -> int:
        return len(self._corpus)

    def __getitems__(self, indices: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        return self(indices)

    def _allocate(self, shape: tuple[int, ...], dtype: type) -> torch.Tensor:
        """In shared memory, as `default_collate` does, so that sending the batch copies nothing."""
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * np.dtype(dtype).itemsize)
        return torch.from_numpy(np.empty(0, dtype)).set_(storage).view(shape)


def _normalising(job: Job, epochs: Epochs) -> Epochs:
    """Only uint8 crosses between processes, and the floats go to a buffer whose pages are already mapped."""
    side = job.workload.side
    normalise, buffer = Normaliser(side), np.empty((job.workload.batch_size, side, side, 3), np.float32)
    step = max(1, (224 // side) ** 2)  # As many images as stay in cache between the normaliser's passes.

    def epoch() -> Iterator[tuple[Any, Any]]:
        for images, labels in epochs():
            pixels, out = images.permute(0, 2, 3, 1).numpy(), buffer[: len(labels)]
            for start in range(0, len(labels), step):
                normalise(pixels[start : start + step], out[start : start + step])
            yield torch.from_numpy(out).permute(0, 3, 1, 2), labels

    return epoch
