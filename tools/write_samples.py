"""Taking a source's samples to the writer: in order or shuffled, stopping at a bad one or listing it."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..dataset_format.encoder import Keyed
from ..dataset_format.errors import BadSampleError, StokerError, UsageError, describe_exception
from ..dataset_format.progress import progress_bar
from ..dataset_format.writer import DatasetWriter
from .sources.base import IndexedSource, Source, SourceOptions, StreamSource, Unreadable
from .sources.spool import Spool
from .write_destination import Destination


class Conversion:
    def __init__(self, source: Source, options: SourceOptions) -> None:
        self.source, self.options = source, options
        self.skipped: list[Unreadable] = []
        self._failure: Exception | None = None

    def write(self, destination: Destination, workers: int, seed: int | None) -> list[str]:
        """Gives the files written. `seed` is that of the shuffle, or None for the source's own order."""
        for bad in self.source.unreadable:
            self._reject(bad)
        writer = destination.writer(self.source, workers, self.options.skip_bad, self.options.progress)
        try:
            self._feed(writer, seed)
        except BadSampleError as error:
            if isinstance(self._failure, StokerError):  # It is the source that is bad, and not one sample.
                raise self._failure from None
            if error.key is None:
                raise
            raise _as_unreadable(error).as_error() from error
        self.skipped += map(_as_unreadable, writer.skipped)
        return writer.paths

    def _feed(self, writer: DatasetWriter, seed: int | None) -> None:
        source = self.source
        if isinstance(source, IndexedSource):
            if source.is_shareable:
                writer.from_indexed_dataset(source, shuffle_indices=seed is not None, seed=seed or 0, keys=source.keys)
            else:
                samples = (_fetch(source, index) for index in _order(len(source), seed))
                writer.from_iterable(self._good(samples), total=len(source))
            return
        assert isinstance(source, StreamSource)
        if seed is None:
            writer.from_iterable(self._good(source), total=source.total)
            return
        with contextlib.closing(Spool(self.options.scratch)) as spool:
            with progress_bar("reading", source.total, self.options.progress) as bar:
                for sample in self._good(source):
                    spool.append(pickle.dumps(sample, pickle.HIGHEST_PROTOCOL))
                    bar.update()
            writer.from_iterable((pickle.loads(spool[index]) for index in _order(len(spool), seed)), total=len(spool))

    def _good(self, samples: Iterable[Any]) -> Iterator[Any]:
        try:
            for sample in samples:
                if isinstance(sample, Unreadable):
                    self._reject(sample)
                else:
                    yield sample
        except Exception as error:
            self._failure = error
            raise

    def _reject(self, bad: Unreadable) -> None:
        if not self.options.skip_bad:
            raise bad.as_error()
        self.skipped.append(bad)


def _order(length: int, seed: int | None) -> Iterable[int]:
    """The writer's own shuffle, so that a folder and an archive of it give the same file."""
    return range(length) if seed is None else map(int, np.random.RandomState(seed).permutation(length))


def _fetch(source: IndexedSource, index: int) -> Any:
    key = None if source.keys is None else source.keys[index]
    try:
        return source[index] if key is None else Keyed(key, source[index])
    except UsageError as error:
        return Unreadable(key or f"sample {index}", describe_exception(error))


def _as_unreadable(error: BadSampleError) -> Unreadable:
    field = "" if error.field in (None, "image") else f"field {error.field!r}: "
    return Unreadable(error.key or f"sample {error.index}", field + error.cause)
