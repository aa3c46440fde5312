"""Merging, splitting and copying datasets without encoding anything again."""

from __future__ import annotations

import contextlib
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ..access.opening import DatasetSource, has_urls, open_storage
from ..access.stores import Store, store_for
from ..common.arguments import parse_size
from ..common.errors import UsageError
from ..common.memory import Array
from ..common.progress import progress_bar
from ..compose.join import recorded_partners
from ..compose.storage import all_within, has_windows
from ..description import Description
from ..files.locations import is_url, location_text, public_name
from ..read.storage import Storage
from ..sample import StoredSample
from ..shard import PARTNER_KEY
from ..shard_sets import shard_number, split_folder
from .copying import CopiedField, encoded_value, features_of
from .encoder import Chunk, EncodedSample, Keyed, SampleEncoder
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
        sources: A path, a URL, a glob, a list of those, a `Dataset`, or a composed source such as a `Join`.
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
    with contextlib.closing(open_to_scan(sources, storage_options, output, size is not None)) as storage:
        store = store_for(output, storage_options)
        if not len(storage):
            refuse_empty_replacement(store, output, size is not None, "Remove it first if it should become empty")
        order = np.random.RandomState(seed).permutation(len(storage)) if shuffle else None
        with progress_bar(split_folder(public_name(output))[1], len(storage), progress) as bar:
            return copy_samples(
                _take_all(storage, order, bar), copied_description(storage, shuffle), store, output, size
            )


def open_to_scan(
    sources: DatasetSource, storage_options: Mapping[str, Any] | None, output: str, is_sharded: bool
) -> Storage:
    """Open the files that `output` is made from, for one pass that holds little of them in memory."""
    # For a URL, `cache_size` would limit the disk cache, and so evict the blocks of running jobs that share it.
    memory = None if has_urls(sources) else _READ_AHEAD_BYTES
    storage = open_storage(sources, os_cache=False, cache_size=memory, storage_options=storage_options)
    if is_sharded and (name := replaced_file(storage, public_name(output), True)):
        storage.close()
        raise UsageError(
            f"the shards of {public_name(output)} would replace {name} while it is read. Choose another name"
        )
    return storage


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
    for sample in (
        _put_together(storage, order) if storage.parts else map(EncodedSample.from_stored, storage.scan(order))
    ):
        yield sample
        bar.update()
    storage.close()  # The output may replace one of the sources, which Windows refuses while that is open.


def _put_together(storage: Storage, order: Array | None) -> Iterator[EncodedSample]:
    """A composed dataset's samples, each laid out anew from the stored values of its fields."""
    description = storage.description
    encoder = SampleEncoder({entry.name: CopiedField(entry, 0) for entry in description.fields})
    storage.select(range(len(description.fields)))
    for index in storage.visit(order):
        key, samples = whole_sample(storage, index)
        values = tuple(encoded_value(sample, number) for number, sample in enumerate(samples))
        yield encoder.encode(index, values if key is None else Keyed(key, values), [0, 0])


def whole_sample(storage: Storage, index: int) -> tuple[str | None, list[StoredSample]]:
    """A sample's key, and for each field the checked sample that holds it."""
    numbers = range(len(storage.description.fields))
    samples = storage.checked_samples(index, numbers)
    key = samples[0].key()
    if key is None and storage.parts:  # Another part may have it.
        (key,) = storage.read_keys(np.array([index]))
    return key, [samples[number] for number in numbers]


def copied_description(storage: Storage, is_shuffled: bool) -> Description:
    """What a copy of a dataset says of itself. It warns of the fields that the copy cannot have."""
    description = storage.description
    if has_windows(storage):
        raise UsageError(
            f"{storage.name} cannot be written, since each window would store its whole video. Write the videos, and "
            "give that file to FrameWindows"
        )
    for name, reason in storage.left_out.items():
        warnings.warn(f"The field {name!r} is not written, since {reason}", stacklevel=3)
    if storage.parts:
        features = reduce(operator.or_, (features_of(entry, description) for entry in description.fields))
        description = replace(description, features=features)
    if storage.parts or is_shuffled or len(recorded_partners(storage)) > 1:  # No one partner lines up with the copy.
        metadata = {key: value for key, value in description.metadata.items() if key != PARTNER_KEY}
        description = replace(description, metadata=metadata)
    return description


def replaced_file(storage: Storage, output: str, is_sharded: bool) -> str | None:
    """The first file of a dataset that writing to `output` would replace, if there is one."""

    def real(location: str) -> str:
        return location if is_url(location) else os.path.realpath(location)

    for name in (shard.name for each in all_within(storage) for shard in each.shards):
        is_beside = split_folder(real(name))[0] == split_folder(real(output))[0]
        is_shard = is_beside and shard_number(output, name) is not None
        if is_shard if is_sharded else real(name) == real(output):
            return name
    return None
