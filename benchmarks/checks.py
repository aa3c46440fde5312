"""Whether an epoch delivered what the workload asks for. A fast wrong answer gets no figure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .corpus import Corpus
from .workload import MEAN, STD, Workload

_SAMPLES_INSPECTED = 256


class WrongOutputError(Exception):
    """A contender's batches are not the workload's."""


def _without_padding(images: NDArray[Any], masks: NDArray[Any]) -> list[NDArray[Any]]:
    """Each image at its own size, as a batch of one."""
    sizes = [(int(mask[:, 0].sum()), int(mask[0].sum())) for mask in masks]
    if tuple(np.max(sizes, axis=0)) != images.shape[2:]:
        raise WrongOutputError(f"images of the sizes {sizes} are padded to {images.shape[2:]}")
    for image, mask, (height, width) in zip(images, masks, sizes, strict=True):
        if image[:, height:].any() or image[:, :, width:].any() or np.count_nonzero(mask) != height * width:
            raise WrongOutputError("the padding is not zeros, or is not where the pixel mask says")
    return [image[None, :, :height, :width] for image, (height, width) in zip(images, sizes, strict=True)]


class EpochCheck:
    """Give `add` each batch of one epoch, then call `finish`."""

    def __init__(self, workload: Workload, corpus: Corpus) -> None:
        self._workload, self._corpus = workload, corpus
        self._labels: list[NDArray[Any]] = []
        self._colours: list[NDArray[Any]] = []
        self.count = 0
        #: The heights and widths that batches had.
        self.sizes: set[tuple[int, ...]] = set()

    def add(self, batch: Sequence[Any]) -> None:
        *tensors, labels = (np.asarray(value.cpu() if hasattr(value, "cpu") else value) for value in batch)
        size = tensors[0].shape[-2:]
        shapes = [output.shape[:-2] + size if -1 in output.shape else output.shape for output in self._workload.outputs]
        expected = [
            ((len(labels), *shape), output.dtype) for shape, output in zip(shapes, self._workload.outputs, strict=True)
        ]
        found = [(tensor.shape, tensor.dtype.name) for tensor in tensors]
        if found != expected or len(labels) > self._workload.batch_size:
            raise WrongOutputError(
                f"a batch holds {found}, not {expected} with at most {self._workload.batch_size} rows"
            )
        self.sizes.add(size)
        if self.count < _SAMPLES_INSPECTED:
            for images in _without_padding(*tensors[:2]) if self._workload.is_padded else tensors[:1]:
                self._inspect(images)
        if self._workload.faithful:
            self._labels.append(labels.reshape(-1).astype(np.int64))
        self.count += len(labels)

    def finish(self) -> None:
        if self.count != len(self._corpus):
            raise WrongOutputError(f"an epoch has {self.count} samples, not {len(self._corpus)}")
        if not self._workload.faithful:
            return
        labels = np.concatenate(self._labels)
        if not np.array_equal(np.sort(labels), np.sort(self._corpus.labels)):
            raise WrongOutputError("an epoch repeats some samples and leaves others out")
        if len(self._corpus.files) >= 16 and np.array_equal(labels, self._corpus.labels):
            raise WrongOutputError("the samples are not shuffled")
        colours = np.concatenate(self._colours)
        self._compare_colours(colours, self._corpus.mean_colours[labels[: len(colours)]])

    def _inspect(self, images: NDArray[Any]) -> None:
        if self._workload.allows_size and not self._workload.allows_size(*images.shape[2:]):
            raise WrongOutputError(f"an image has the size {images.shape[2:]}, which the recipe cannot give")
        # A sparse grid, so that the check does not show in the contender's memory.
        step = max(1, images.shape[-1] // 16)
        levels = images[:, :3, ::step, ::step].astype(np.float32).transpose(0, 2, 3, 1)
        if self._workload.normalised:
            levels = levels * STD + MEAN
        low, high = (-1, 256) if self._workload.faithful else (-300, 555)  # Erasing draws from a normal distribution.
        if not low <= levels.min() < levels.max() <= high:
            raise WrongOutputError(f"pixels span {levels.min():.1f} to {levels.max():.1f} in 8-bit levels")
        self._colours.append(levels.mean(axis=(1, 2)))

    @staticmethod
    def _compare_colours(found: NDArray[Any], expected: NDArray[Any]) -> None:
        # A random crop's mean is about 15 levels from its picture's, and the error shrinks as they are averaged.
        if np.abs((found - expected).mean(axis=0)).max() > 8 + 60 / np.sqrt(len(found)):
            raise WrongOutputError(
                f"the mean colour is {found.mean(axis=0).round()}, not {expected.mean(axis=0).round()}"
            )
        pictures_differ = len(found) >= 32 and expected.std(axis=0).min() > 20
        if pictures_differ and np.corrcoef(found.sum(axis=1), expected.sum(axis=1))[0, 1] < 0.5:
            raise WrongOutputError("the images do not belong to their labels")
