"""`DatasetWriter`, which writes samples from a dataset, an iterable, WebDataset shards or Ray to a Stoker file."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..access.opening import DatasetSource, open_storage
from ..access.stores import store_for
from ..common.account import Account
from ..common.arguments import checked_indices, format_size, parse_size
from ..common.errors import BadSampleError, StokerError, UsageError, describe_exception
from ..common.lazy import import_extra
from ..common.progress import progress_bar
from ..common.threads import worker_count
from ..compose.join import partner_entry
from ..description import Description, checked_classes, checked_metadata, classes_of
from ..files.locations import is_url, location_text, public_name
from ..files.tar_format import TarReader
from ..shard import PARTNER_KEY
from ..shard_sets import split_folder
from .cluster import (
    Part,
    ShardJob,
    check_ray_dataset,
    connected,
    indexed_parts,
    ray_dataset_parts,
    stream_parts,
    write_parts,
)
from .encoder import Keyed, SampleEncoder, WritableField
from .merging import replaced_file
from .output import refuse_empty_replacement, unless_empty, write_chunks
from .tasks import Item, TaskEncoder, TaskSizer, encode_chunks


class DatasetWriter:
    """Writes samples to a Stoker file. The same samples give the same bytes, whatever the workers.

    A sample is a tuple in the order of `fields`, or a dict with their names. A value from `Dataset.encoded` is
    written as it was stored. The file appears, or replaces an older one, only once it is complete.

    Args:
        fname: The path or URL to write.
        fields: The name and the `Field` of each part of a sample.
        page_size: Ignored, since a value may have any size. FFCV takes it.
        num_workers: Processes that read and encode; -1 is one a core, and 1 works in this process.
        classes: Class names to store. By default those of a dataset that has `.classes`.
        metadata: Anything JSON-able to store; `Dataset.metadata` returns it.
        skip_bad: Leave out samples that cannot be read or encoded, and list them in `.skipped`.
            If that leaves none, it is an error.
        progress: Whether to show a progress bar.
        shard_size: Write `NAME-00000.stoker` and so on, of at most this size: bytes, or text such as "1GB".
        storage_options: For the fsspec filesystem of a URL.
        ray: Write shards on a Ray cluster: its address, or True for the one that `ray.init()` finds or starts.
        allow_empty: Whether a write of no samples may replace a file that has some. Otherwise it is an error.
        partner: The dataset that these samples are computed from. Its digest is stored, so that `Join` can refuse to
            pair this file with another.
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
        shard_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        ray: str | bool | None = None,
        allow_empty: bool = False,
        partner: DatasetSource | None = None,
    ) -> None:
        self._path = location_text(fname)
        self._shard_size = None if shard_size is None else parse_size("shard_size", shard_size)
        self._storage_options, self._ray = storage_options, ray
        self._encoder = SampleEncoder(fields)
        self._num_workers = worker_count(num_workers)
        self._classes = checked_classes(classes)
        self._metadata = checked_metadata(metadata)
        if partner is not None:
            with contextlib.closing(open_storage(partner, storage_options=storage_options)) as storage:
                self._metadata[PARTNER_KEY] = partner_entry(storage)
                if name := replaced_file(storage, public_name(self._path), self._shard_size is not None):
                    raise UsageError(
                        f"writing {public_name(self._path)} would replace its partner, {name}. A column is a file of "
                        "its own: choose another name, and read the two with Join"
                    )
        self._skip_bad, self._progress, self._allow_empty = skip_bad, progress, allow_empty
        #: An error for each sample that the last write left out, with `.index`, `.key`, `.field` and `.cause`.
        self.skipped: list[BadSampleError] = []
        #: The files of the last write.
        self.paths: list[str] = []
        self._account = Account()

    def __repr__(self) -> str:
        shards = "" if self._shard_size is None else f", in shards of {format_size(self._shard_size)}"
        fields = ", ".join(f"{name}={field!r}" for name, field in self._encoder.fields.items())
        return f"<DatasetWriter {public_name(self._path)}{shards}: {fields}>"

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
        classes = classes_of(dataset) if self._classes is None else self._classes
        sizer, work = TaskSizer(chunksize), TaskEncoder(self._encoder, self._skip_bad, dataset)
        if self._ray:
            self._write_on_ray(work, indexed_parts(work, order, keys, self._shard_size), len(order), classes)
        else:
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
        sizer = TaskSizer()
        work = TaskEncoder(self._encoder, self._skip_bad, pickled=self._num_workers > 1 or bool(self._ray))
        if self._ray:
            self._write_on_ray(work, stream_parts(samples, self._shard_size), total, self._classes)
        else:
            self._write(work, sizer.cut_stream(samples, work.pickled), sizer, total, self._classes)

    def from_webdataset(self, shards: Sequence[str], pipeline: Callable[[Any], Iterable[Any]]) -> None:
        """Write WebDataset shards in order. `pipeline` turns one shard's `WebDataset` into samples, as in FFCV."""
        self.from_iterable(webdataset_samples(shards, pipeline))

    def from_ray_dataset(self, dataset: Any, *, key_column: str | None = None) -> None:
        """Write a `ray.data.Dataset` as shards, in its order and on its cluster. Each field names a column.

        Args:
            dataset: The Ray Dataset. Columns without a field are left out.
            key_column: The column that names each sample, such as its path.
        """
        check_ray_dataset(dataset)
        parts = ray_dataset_parts(dataset, list(self._encoder.fields), key_column, self._shard_size)
        self._write_on_ray(TaskEncoder(self._encoder, self._skip_bad, pickled=True), parts, None, self._classes)

    def _write(
        self,
        work: TaskEncoder,
        tasks: Iterable[list[Item]],
        sizer: TaskSizer,
        total: int | None,
        classes: list[str] | None,
    ) -> None:
        schema, store = self._begin(classes), store_for(self._path, self._storage_options)
        work.spool_folder = None if is_url(self._path) else os.path.dirname(os.path.realpath(self._path))
        with self._progress_bar(total) as bar:
            chunks = encode_chunks(work, tasks, sizer, self._num_workers, self.skipped, self._account, bar.update)
            with contextlib.closing(chunks):
                checked = unless_empty(chunks, partial(self._refuse_empty, self._shard_size is not None))
                self.paths = write_chunks(store, self._path, schema, checked, self._shard_size)
        self._account.warn(public_name(self._path), stacklevel=3)

    def _write_on_ray(
        self, work: TaskEncoder, parts: Iterable[Part], total: int | None, classes: list[str] | None
    ) -> None:
        job = ShardJob(self._path, self._storage_options, self._begin(classes), work)
        with connected(self._ray or True) as ray, self._progress_bar(total) as bar:
            if_empty = partial(self._refuse_empty, sharded=True)
            self.paths, self.skipped = write_parts(ray, job, parts, self._account, bar, if_empty)
        self._account.warn(public_name(self._path), stacklevel=3)

    def _refuse_empty(self, sharded: bool) -> None:
        if not self._allow_empty:
            advice = (
                "If the source is a generator, it may have been used up. To replace the file, pass allow_empty=True"
            )
            refuse_empty_replacement(store_for(self._path, self._storage_options), self._path, sharded, advice)

    def _begin(self, classes: list[str] | None) -> Description:
        self.skipped, self.paths, self._account = [], [], Account()
        schema = replace(self._encoder.schema, classes=classes, metadata=self._metadata)
        schema.to_bytes()  # A description past the limits is refused now, and not after hours of writing.
        return schema

    def _progress_bar(self, total: int | None) -> Any:
        return progress_bar(split_folder(public_name(self._path))[1], total, self._progress)


def webdataset_samples(
    shards: Iterable[str | os.PathLike[str]] | str | os.PathLike[str], pipeline: Callable[[Any], Iterable[Any]]
) -> Iterator[Any]:
    """What `pipeline` makes of each shard's `WebDataset`, shard after shard. The arguments are checked at once."""
    if not callable(pipeline):
        raise UsageError(
            f"pipeline must be a function such as lambda shard: shard.to_tuple('jpg', 'cls'), not {pipeline!r}"
        )
    names = [os.fspath(shard) for shard in ([shards] if isinstance(shards, str | os.PathLike) else shards)]
    if not names:
        raise UsageError("shards is empty. If it came from a glob, check the pattern")
    return _samples(import_extra("webdataset", "webdataset", "from_webdataset"), names, pipeline)


def _samples(package: Any, shards: list[str], pipeline: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    for shard in shards:
        try:
            for path in filter(os.path.isfile, package.shardlists.expand_urls(shard)):
                # The package takes a damaged header for the shard's end, and would lose the rest in silence.
                with contextlib.closing(TarReader(Path(path))) as members:
                    deque(members, maxlen=0)
            # By default the package would shuffle the shards of a brace pattern, and keep only this rank's share.
            dataset = package.WebDataset(
                shard, shardshuffle=False, nodesplitter=None, workersplitter=None, empty_check=False
            )
            yield from pipeline(dataset)
        except Exception as error:
            raise StokerError(f"in the shard {shard}: {describe_exception(error)}") from error
