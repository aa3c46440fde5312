"""Passing a source's samples to the writer, in order or shuffled, and printing the summary at the end."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import format_size
from ...dataset_format.common.errors import BadSampleError, StokerError, UsageError, describe_exception
from ...dataset_format.common.progress import progress_bar
from ...dataset_format.read.storage import Storage
from ...dataset_format.write.encoder import Keyed
from ...dataset_format.write.writer import DatasetWriter
from ...fields.image.field import ImageField
from ...fields.image.record import ENCODED, count_kinds
from ..console import counted, say, warn
from ..sources.base import IndexedSource, Source, SourceOptions, StreamSource, Unreadable
from ..sources.spool import Spool
from .destination import Destination

#: The share of pixels decoded by Pillow from which the summary advises another codec. Pillow takes several times as
#: long as Stoker's JPEG decoder, so even this share slows an epoch.
_SLOW_SHARE = 0.05


class Conversion:
    """One run of a source through the writer. A bad sample ends it, or with `--skip-bad` is added to `skipped`."""

    def __init__(self, source: Source, options: SourceOptions) -> None:
        self.source, self.options = source, options
        self.skipped: list[Unreadable] = []
        self._failure: Exception | None = None

    def write(self, destination: Destination, workers: int, seed: int | None) -> list[str]:
        """Return the paths of the files written. `seed` is that of the shuffle, or None to keep the source's order."""
        for bad in self.source.unreadable:
            self._reject(bad)
        writer = destination.writer(self.source, workers, self.options.skip_bad, self.options.progress)
        try:
            self._feed(writer, seed)
        except BadSampleError as error:
            # The source as a whole failed, so `--skip-bad` must not be advised.
            if isinstance(self._failure, StokerError):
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
    """The same permutation as the writer's shuffle, so that a folder and an archive of it give identical files."""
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


def print_summary(
    destination: Destination, paths: list[str], conversion: Conversion | None, seconds: float, is_quiet: bool
) -> None:
    """Print the warnings, the skipped samples and what was written. `conversion` is None if files were merged."""
    if conversion is not None:
        for warning in conversion.source.warnings:
            warn(warning)
        for bad in conversion.skipped:
            say(f"skipped {bad.key}: {bad.cause}", sys.stderr)
    storage = destination.open(paths)
    if not len(storage):
        warn(f"{destination.name} holds no samples")
    if is_quiet:
        return
    size = format_size(sum(shard.file_size for shard in storage.shards))
    shards = f" in {counted(len(storage.shards), 'shard')}" if destination.shard_size or destination.ray else ""
    say(f"Wrote {destination.name}: {counted(len(storage), 'sample')}, {size}{shards}, {seconds:.1f} s")
    classes = storage.description.classes
    lines = [("fields", ", ".join(f"{entry.name} ({entry.type})" for entry in storage.description.fields))]
    lines.append(("classes", "none" if classes is None else f"{len(classes):,}"))
    advice = _describe_images(storage, lines)
    if conversion is not None:
        lines += [("ignored", f"{what}: {count:,}") for what, count in sorted((+conversion.source.ignored).items())]
        if conversion.skipped:
            lines.append(("skipped", f"{counted(len(conversion.skipped), 'bad sample')}, listed above"))
    width = max(len(title) for title, _ in lines)
    for title, text in lines:
        say(f"  {title:{width}}  {text}")
    if advice and conversion is not None:
        say(advice)


def _describe_images(storage: Storage, lines: list[tuple[str, str]]) -> str | None:
    """Add a line to `lines` for each image field. Return advice if another codec would load faster."""
    advice = None
    for number, entry in enumerate(storage.description.fields):
        if entry.type != ImageField.type_name or not len(storage):
            continue
        records = storage.records(number)
        lines.append((entry.name, ", ".join(f"{count:,} {kind}" for kind, count in count_kinds(records).items())))
        pixels = records["height"].astype(np.float64) * records["width"]
        share = pixels[records["codec"] == ENCODED].sum() / pixels.sum()
        if share >= _SLOW_SHARE and entry.parameters.get("mode") != "RGBA":
            advice = (
                f"Pillow decodes {share:.0%} of the pixels, which is the slow way. "
                "--codec jpeg would load faster, at some loss in those images."
            )
    return advice
