"""The recipes in Python, for the loaders that only schedule the user's code: torch, SPDL and dataloader-rs."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..workload import CUTOUT_PIXELS, FILL, MEAN, STD, TRANSLATE_PIXELS, Job, Recipe, Settings, Workload
from .crop_decoders import Pixels, centre_box, crop_decoder, installed_decoders, plain_box, random_box


def decoder_settings(workload: Workload) -> list[Settings]:
    return [{}] if workload.recipe is Recipe.TRANSLATE_CUTOUT else [{"decoder": name} for name in installed_decoders()]


class Normaliser:
    """Writes HWC pixels as floats. It works on whole rows, since NumPy is slow along an axis of three."""

    def __init__(self, side: int) -> None:
        self._scale = np.tile(1 / STD, side).astype(np.float32)
        self._offset = np.tile(-MEAN / STD, side).astype(np.float32)

    def __call__(self, pixels: Pixels, out: NDArray[Any]) -> None:
        rows = out.reshape(-1, len(self._scale))
        rows[:] = pixels.reshape(rows.shape)
        rows *= self._scale
        rows += self._offset


class BatchMaker:
    """Makes a whole batch in one call, writing each sample straight into it, so that nothing is collated."""

    def __init__(self, job: Job, normalise: bool) -> None:
        self._recipe, self._side, self._corpus = job.workload.recipe, job.workload.side, job.corpus
        self._normalise = Normaliser(self._side) if normalise else None
        self._decode = crop_decoder(job.settings.get("decoder", "pillow"))
        # Held in memory, as the page cache holds the others' files.
        self._raw = [np.load(path) for path in job.corpus.files] if job.workload.images.is_raw else []
        self._sizes = [job.corpus.size(index) for index in range(len(job.corpus.files))]
        if self._recipe is Recipe.TRANSLATE_CUTOUT:
            self._padded = _padded(np.stack(self._raw))

    def __call__(self, indices: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        labels = self._corpus.labels[indices]
        images = self._allocate((len(labels), self._side, self._side, 3), np.float32 if self._normalise else np.uint8)
        out = images.numpy()
        if self._recipe is Recipe.TRANSLATE_CUTOUT:
            self.store(self._translate_cutout(labels), out)
        else:
            for row, label in enumerate(labels):
                stored = self._raw[label] if self._raw else self._corpus.files[label].read_bytes()
                self.store(self.crop(stored, label), out[row])
        return images.permute(0, 3, 1, 2), torch.from_numpy(labels)

    def _allocate(self, shape: tuple[int, ...], dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.empty(shape, dtype))

    def store(self, pixels: Pixels, out: NDArray[Any]) -> None:
        if self._normalise:
            self._normalise(pixels, out)
        else:
            out[:] = pixels

    def crop(self, stored: Any, label: int) -> Pixels:
        """The workload's crop of a file's bytes, or of pixels."""
        size, side = self._sizes[label], self._side
        if self._recipe is Recipe.CENTRE_CROP:
            return self._decode(stored, centre_box(*size), side)
        box = plain_box(*size, side) if self._recipe is Recipe.PLAIN_CROP else random_box(*size)
        pixels = self._decode(stored, box, side)
        return _flip(pixels) if random.random() < 0.5 else pixels

    def _translate_cutout(self, labels: NDArray[np.int64]) -> Pixels:
        draws, count = np.random.default_rng(), len(labels)
        windows = np.lib.stride_tricks.sliding_window_view(self._padded, (self._side, self._side, 3), axis=(1, 2, 3))
        top, left = draws.integers(2 * TRANSLATE_PIXELS + 1, size=(2, count))
        images = _flip_some(windows[labels, top, left, 0], draws.random(count) < 0.5)
        rows, columns = draws.integers(self._side - CUTOUT_PIXELS + 1, size=(2, count, 1)) + np.arange(CUTOUT_PIXELS)
        images[np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]] = FILL
        return images


def _padded(images: Pixels) -> Pixels:
    count, height, width, _ = images.shape
    margin = TRANSLATE_PIXELS
    padded = np.full((count, height + 2 * margin, width + 2 * margin, 3), FILL, np.uint8)
    padded[:, margin:-margin, margin:-margin] = images
    return padded


def _flip(pixels: Pixels) -> Pixels:
    """Mirror the columns. A gather along whole rows is several times faster than NumPy's reversed copy."""
    width = pixels.shape[-2]
    order = np.arange(width * 3).reshape(width, 3)[::-1].reshape(-1)
    return pixels.reshape(-1, width * 3).take(order, axis=1).reshape(pixels.shape)


def _flip_some(images: Pixels, chosen: NDArray[np.bool_]) -> Pixels:
    images[chosen] = _flip(images[chosen])
    return images
