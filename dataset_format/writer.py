"""`DatasetWriter`: samples in, one file out."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from .cores import worker_count
from .encoder import BadSampleError, Keyed, SampleEncoder, WritableField
from .errors import StokerError, UsageError
from .indices import checked_indices
from .output import build_file
from .processes import WorkerDiedError, ordered_map
from .progress import progress_bar
from .tasks import Item, TaskEncoder, TaskSizer


class DatasetWriter:
    """Writes samples to a Stoker file. The same samples give the same bytes, whatever the workers.

    A sample is a tuple in the order of `fields`, or a dict with their names. The file appears, or
    replaces an older one, only once it is complete.

    Args:
        fname: The file to write.
        fields: The name and the `Field` of each part of a sample.
        page_size: Ignored, since a value may have any size. FFCV takes it.
        num_workers: Processes that read and encode; -1 is one a core, and 1 works in this process.
        classes: Class names to store. By default those of a dataset that has `.classes`.
        metadata: Anything JSON-able to store; `Dataset.metadata` returns it.
        skip_bad: Leave out samples that cannot be read or encoded, and list them in `.skipped`.
        progress: Whether to show a progress bar.
    """

    def __init__(
        self,
        fname: str | os.PathLike[str],
        fields: Mapping[str, WritableField],
        page_size: int | None = None,
        num_workers: int = -1,
        *,
        classes: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        skip_bad: bool = False,
        progress: bool = True,
    ) -> None:
        self._path = os.fspath(fname)
        self._encoder = SampleEncoder(fields)
        self._num_workers = worker_count(num_workers)
        self._classes = _checked_classes(classes)
        self._metadata = _checked_metadata(metadata)
        self._skip_bad, self._progress = skip_bad, progress
        #: An error for each sample that the last write left out, with `.index`, `.key`, `.field` and `.cause`.
        self.skipped: list[BadSampleError] = []

    def from_indexed_dataset(
        self,
        dataset: Any,
        indices: Sequence[int] | None = None,
        chunksize: int | None = None,
        shuffle_indices: bool = False,
        *,
        seed: int = 0,
        keys: Sequence[str] | None = None,
    ) -> None:
        """Write `dataset[i]` for each index. The workers read the dataset themselves.

        Args:
            dataset: Anything with `__getitem__` and, unless `indices` is given, `__len__`.
            indices: The samples to write, in order. By default all.
            chunksize: The most samples that a worker takes at once. By default it follows their cost.
            shuffle_indices: Write in a random order, which `seed` decides.
            keys: A name for each sample of `dataset`, such as its path.
        """
        if not hasattr(dataset, "__getitem__") or (indices is None and not isinstance(dataset, Sized)):
            raise UsageError(f"a {type(dataset).__name__} has no length or cannot be indexed. Use from_iterable")
        if chunksize is not None and chunksize < 1:
            raise UsageError(f"chunksize must be at least 1, not {chunksize}")
        length = len(dataset) if isinstance(dataset, Sized) else None
        if keys is not None and length is not None and len(keys) != length:
            raise UsageError(f"there are {len(keys)} keys for {length} samples; give one for each")
        order: Any = range(length or 0) if indices is None else checked_indices(indices, length)
        if shuffle_indices:
            order = np.random.RandomState(seed).permutation(np.asarray(order))  # NumPy never changes this stream.
        own_classes = getattr(dataset, "classes", None)
        is_named = isinstance(own_classes, list | tuple) and all(isinstance(name, str) for name in own_classes)
        classes = _checked_classes(own_classes) if self._classes is None and is_named else self._classes
        sizer = TaskSizer(chunksize)
        work = TaskEncoder(self._encoder, self._skip_bad, dataset)
        self._write(work, sizer.cut_indices(order, keys), sizer, len(order), classes)

    def from_iterable(
        self, samples: Iterable[Any], *, keys: Iterable[str] | None = None, total: int | None = None
    ) -> None:
        """Write a stream of any length in one pass. This process draws the samples and the workers encode them.

        Args:
            samples: The samples. With more than one worker they must be picklable.
            keys: A name for each sample, such as its path.
            total: The expected number of samples, for the progress bar.
        """
        if total is None and isinstance(samples, Sized):
            total = len(samples)
        if keys is not None:
            samples = (Keyed(key, sample) for sample, key in zip(samples, keys, strict=True))
        sizer, pickled = TaskSizer(), self._num_workers > 1
        work = TaskEncoder(self._encoder, self._skip_bad, pickled=pickled)
        self._write(work, sizer.cut_stream(samples, pickled), sizer, total, self._classes)

    def _write(
        self,
        work: TaskEncoder,
        tasks: Iterable[list[Item]],
        sizer: TaskSizer,
        total: int | None,
        classes: list[str] | None,
    ) -> None:
        self.skipped = []
        results = ordered_map(work, tasks, self._num_workers)
        with (
            build_file(self._path, self._encoder.schema) as builder,
            progress_bar(os.path.basename(self._path), total, self._progress) as bar,
            contextlib.closing(results),
        ):
            for field in self._encoder.fields.values():
                field.prepare_to_write()
            try:
                for result in results:
                    sizer.observe(result)
                    builder.append(result.chunk)
                    self.skipped += result.skipped
                    bar.update(result.num_items)
            except WorkerDiedError as error:
                raise self._explain_death(error) from None
            builder.finish(classes, self._metadata)

    def _explain_death(self, error: WorkerDiedError) -> StokerError:
        index, field_number = error.progress
        if index < 0:
            return StokerError(
                f"a worker process {error} while it started. Where processes are spawned, the dataset and the "
                "fields must be importable, and the script needs an `if __name__ == '__main__':` guard"
            )
        field = self._encoder.schema.field_names[field_number] if field_number >= 0 else None
        advice = "If memory ran out, use fewer workers; num_workers=1 runs in this process"
        return BadSampleError(index, None, field, f"its worker process {error}. {advice}")


def _checked_classes(classes: Sequence[str] | None) -> list[str] | None:
    if classes is not None and (isinstance(classes, str) or not all(isinstance(name, str) for name in classes)):
        raise UsageError(f"classes must be a list of names, not {classes!r}")
    return None if classes is None else [str(name) for name in classes]


def _checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(metadata or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"metadata must be a dict of plain JSON values: {error}") from None
    return copy
