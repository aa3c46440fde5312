"""Merging, splitting and copying datasets without encoding anything again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..access.opening import DatasetSource, locations, open_storage
from ..access.stores import Store, store_for
from ..common.arguments import parse_size
from ..common.errors import UsageError
from ..common.memory import Array
from ..common.progress import progress_bar
from ..description import Description
from ..files.locations import is_url, location_text, public_name
from ..read.storage import Storage
from ..shard_sets import shard_number, split_folder
from .encoder import Chunk, EncodedSample
from .output import refuse_empty_replacement, write_chunks

_CHUNK_BYTES = 4 << 20
_MOST_CHUNK_SAMPLES = 2048
_READ_AHEAD_BYTES = 256 << 20


def merge_datasets(
    sources: DatasetSource,
    output: str | os.PathLike[str],
    *,
    shard_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> list[str]:
    """Write the samples of Stoker files as one file, or as shards. Each is checked, and none is encoded again.

    Args:
        sources: A path, a URL, a glob, or a list of those.
        output: The path or URL to write.
        shard_size: Write shards of at most this size, in bytes or as text such as "1GB".
        storage_options: For the fsspec filesystem of any URL.
        shuffle: Write in a random order, which `seed` decides.
        progress: Whether to show a progress bar.

    Returns:
        The files that were written.
    """
    output = location_text(output)
    size = None if shard_size is None else parse_size("shard_size", shard_size)
    # For a URL, `cache_size` would limit the disk cache, and so evict the blocks of running jobs that share it.
    memory = None if any(map(is_url, locations(sources))) else _READ_AHEAD_BYTES
    storage = open_storage(sources, os_cache=False, cache_size=memory, storage_options=storage_options)
    with contextlib.closing(storage):
        store = store_for(output, storage_options)
        if size is not None:
            _refuse_overlap(storage, public_name(output))
        if not len(storage):
            refuse_empty_replacement(store, output, size is not None, "Remove it first if it should become empty")
        order = np.random.RandomState(seed).permutation(len(storage)) if shuffle else None
        with progress_bar(split_folder(public_name(output))[1], len(storage), progress) as bar:
            return copy_samples(_take_all(storage, order, bar), storage.description, store, output, size)


def copy_samples(
    samples: Iterable[EncodedSample], description: Description, store: Store, output: str, shard_size: int | None = None
) -> list[str]:
    """Write samples that come from files with this description. Returns the files that were written."""
    return write_chunks(store, output, description, _in_chunks(samples, description), shard_size)


def _in_chunks(samples: Iterable[EncodedSample], description: Description) -> Iterator[Chunk]:
    taken, size = [], 0
    for sample in samples:
        taken.append(sample)
        size += sum(map(len, sample.pieces))
        if size >= _CHUNK_BYTES or len(taken) >= _MOST_CHUNK_SAMPLES:
            yield Chunk.join(taken, description)
            taken, size = [], 0
    yield Chunk.join(taken, description)


def _take_all(storage: Storage, order: Array | None, bar: Any) -> Iterator[EncodedSample]:
    for sample in storage.scan(order):
        yield EncodedSample.from_stored(sample)
        bar.update()
    storage.close()  # The output may replace one of the sources, which Windows refuses while that is open.


def _refuse_overlap(storage: Storage, output: str) -> None:
    def folder(location: str) -> str:
        return split_folder(location if is_url(location) else os.path.realpath(location))[0]

    for shard in storage.shards:
        if shard_number(output, shard.name) is not None and folder(shard.name) == folder(output):
            raise UsageError(f"the shards of {output} would replace {shard.name} while it is read. Choose another name")
