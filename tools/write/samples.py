"""Passing a source's samples to the writer, in order or shuffled, and saying what to do about a bad one."""

from __future__ import annotations

import contextlib
import pickle
import shlex
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ...dataset_format.common.account import Account, ConversionWarning, Recorder
from ...dataset_format.common.errors import BadSampleError, StokerError, UsageError, describe_exception
from ...dataset_format.common.progress import progress_bar
from ...dataset_format.write.encoder import Keyed, SampleEncoder
from ...dataset_format.write.writer import DatasetWriter
from ...fields.image.formats import ARRAY_ADVICE
from ..sources.base import IndexedSource, Source, SourceError, SourceOptions, StreamSource, Unreadable
from ..sources.tables.columns import column_flag
from ..spool import Spool
from .arrays import store_as_arrays
from .deep import store_as_deep, with_deep_flags
from .destination import Destination
from .json_columns import JsonColumns

#: After a bad sample, this many are tried to see whether leaving out the bad ones would leave any.
_SAMPLES_TRIED = 1000
#: The fields' advice is written for Python. This is the same advice for the command.
_FLAG_ADVICE = {
    ARRAY_ADVICE: "--column <field>=array keeps every value, in an array field",
    "Use codec='tiled' or codec='tiled-jpeg'": "Pass --codec tiled or --codec tiled-jpeg",
    "Use MaskField('uint16')": "Pass --mask-dtype uint16",
}


class Conversion:
    """One run of a source through the writer. A bad sample ends it, or with `--skip-bad` is added to `skipped`."""

    def __init__(self, source: Source, options: SourceOptions) -> None:
        self.source, self.options = source, options
        self.skipped: list[Unreadable] = []
        #: After `write`, everything that the source or the fields did not keep.
        self.account = Account()
        #: Why the source stopped, which the writer would otherwise report as its own failure.
        self._failure: Exception | Unreadable | None = None
        self._repeated: list[int] = []
        self._json_columns: list[JsonColumns] = []
        for name in options.json_columns:
            added = JsonColumns(source, name, options)
            added.survey(source.scan(added.field) or self._scan(added.position))
            self._json_columns.append(added)
        if options.deep_columns:
            store_as_deep(source, self._values(0), options)
        if options.array_columns:
            self._repeated = store_as_arrays(source, self._values(None), options)

    def write(self, destination: Destination, workers: int, seed: int | None) -> list[str]:
        """Return the paths of the files written. `seed` is that of the shuffle, or None to keep the source's order."""
        self.skipped += self.source.unreadable
        writer = destination.writer(self.source, workers, self.options.skip_bad, self.options.progress)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConversionWarning)  # The summary gives them, with flags as the cures.
                self._feed(writer, seed)
        except StokerError as error:
            raise self._explained(error, writer) from error.__cause__
        self.skipped += map(_as_unreadable, writer.skipped)
        self.account.merge(self.source.account)
        self.account.merge(writer._account)
        return writer.paths

    def _feed(self, writer: DatasetWriter, seed: int | None) -> None:
        source = self.source
        assert isinstance(source, IndexedSource | StreamSource)
        if isinstance(source, IndexedSource) and source.is_shareable and not (self._repeated or self._json_columns):
            writer.from_indexed_dataset(source, shuffle_indices=seed is not None, seed=seed or 0, keys=source.keys)
        elif isinstance(source, IndexedSource):
            writer.from_iterable(self._good(self._samples(seed, self.account)), total=len(source))
        elif seed is None:
            writer.from_iterable(self._good(self._samples(None)), total=source.total)
        else:
            with contextlib.closing(Spool(self.options.scratch)) as spool:
                with progress_bar("reading", source.total, self.options.progress) as bar:
                    for sample in self._good(self._samples(None)):
                        spool.append(pickle.dumps(sample, pickle.HIGHEST_PROTOCOL))
                        bar.update()
                shuffled = (pickle.loads(spool[index]) for index in _order(len(spool), seed))
                writer.from_iterable(shuffled, total=len(spool))

    def _samples(self, seed: int | None, account: Account | None = None) -> Iterator[Any]:
        """One pass over the source in this process.

        Only an indexed source can be shuffled here. What it reports of its samples goes to `account`.
        """
        source = self.source
        assert isinstance(source, IndexedSource | StreamSource)
        samples = source if isinstance(source, StreamSource) else _fetched(source, _order(len(source), seed), account)
        for number, sample in enumerate(samples):
            adds_values = (self._repeated or self._json_columns) and not isinstance(sample, Unreadable)
            yield self._extended(sample, number) if adds_values else sample

    def _extended(self, sample: Any, number: int) -> Any:
        """The sample with the values of the fields that `--column` has added."""
        key, values = sample if isinstance(sample, Keyed) else (None, sample)
        try:
            for added in self._json_columns:
                values = (*values, *added.values(values))
        except UsageError as error:
            return Unreadable(key or f"sample {number}", str(error))
        values = (*values, *(values[position] for position in self._repeated))
        return values if key is None else Keyed(key, values)

    def _scan(self, position: int) -> Iterator[tuple[str, Any]]:
        for number, sample in enumerate(self._samples(None)):
            if not isinstance(sample, Unreadable):
                key, values = sample if isinstance(sample, Keyed) else (f"sample {number}", sample)
                yield key, values[position]

    def _values(self, seed: int | None) -> Iterator[Any]:
        """The values of each sample that can be read, for looking at them before they are written."""
        good = (sample for sample in self._samples(seed) if not isinstance(sample, Unreadable))
        return (sample.values if isinstance(sample, Keyed) else sample for sample in good)

    def _good(self, samples: Iterable[Any]) -> Iterator[Any]:
        num_good = 0
        try:
            for sample in samples:
                if not isinstance(sample, Unreadable):
                    num_good += 1
                    yield sample
                elif self.options.skip_bad:
                    self.skipped.append(sample)
                else:
                    self._failure = sample
                    raise sample.as_error(False)
            if self.skipped and not num_good:
                self._failure = self.skipped[0]
                raise self._failure.as_error(False)
        except Exception as error:
            self._failure = self._failure or error
            raise

    def _explained(self, error: StokerError, writer: DatasetWriter) -> StokerError:
        """The error that the command reports, with advice that works on this source."""
        if isinstance(self._failure, StokerError):  # The source as a whole failed, and not one sample.
            return self._failure
        if isinstance(self._failure, Unreadable):
            bad = self._failure
        elif isinstance(error, BadSampleError) and error.key is not None:
            bad = _as_unreadable(error)
        else:
            field = writer.skipped[0].field if writer.skipped else getattr(error, "field", None)
            text = _with_flags(str(error), field).replace("num_workers=1", "--workers 1")
            return error if text == str(error) else SourceError(text)
        num_bad = self._count_if_all_are_bad()
        if not num_bad:
            return bad.as_error(not self.options.skip_bad)
        text = str(bad) + (f". All {num_bad:,} samples that were tried fail" if num_bad > 1 else "")
        if (
            bad.field not in ("image", "video")
            and len(self.source.fields) > 1
            and (column := self.source.columns.get(bad.field or ""))
        ):
            text += f". {column_flag(column, 'drop')} leaves that column out"
        return SourceError(text)

    def _count_if_all_are_bad(self) -> int:
        """Try the first samples. Return 0 as soon as one can be stored, and otherwise how many were tried."""
        encoder, count = SampleEncoder(self.source.fields), 0
        with contextlib.suppress(StokerError):
            for sample in islice(self._samples(0), _SAMPLES_TRIED):
                count += 1
                if not isinstance(sample, Unreadable):
                    with contextlib.suppress(BadSampleError):
                        encoder.encode(0, sample, [0, 0])
                        return 0
        return max(count, 1)


def _order(length: int, seed: int | None) -> Iterable[int]:
    """The same permutation as the writer's shuffle, so that a folder and an archive of it give identical files."""
    return range(length) if seed is None else map(int, np.random.RandomState(seed).permutation(length))


def _fetched(source: IndexedSource, indices: Iterable[int], account: Account | None) -> Iterator[Any]:
    for index in indices:
        key = None if source.keys is None else source.keys[index]
        try:
            with Recorder([], (-1, -1)) as recorder:
                values = source[index]
        except (UsageError, SourceError) as error:
            yield Unreadable(key or f"sample {index}", describe_exception(error))
            continue
        if account is not None:
            recorder.end_sample(index, key, is_stored=True)
            account.merge(recorder.account)
        yield values if key is None else Keyed(key, values)


def _as_unreadable(error: BadSampleError) -> Unreadable:
    field = "" if error.field in (None, "image", "video") else f"field {error.field!r}: "
    return Unreadable(error.key or f"sample {error.index}", field + _with_flags(error.cause, error.field), error.field)


def _with_flags(text: str, field: str | None) -> str:
    for advice, flag in _FLAG_ADVICE.items():
        text = text.replace(advice, flag)
    return with_deep_flags(text).replace("<field>", shlex.quote(field or "image"))
