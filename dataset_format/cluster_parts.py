"""Cutting a source into the inputs of shards. The cuts never depend on the cluster, so a rerun makes the same."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .cluster import DEFAULT_SHARD_SIZE, Part
from .errors import UsageError
from .extras import import_extra
from .processes import new_progress_slot
from .tasks import Item, TaskEncoder, TaskSizer

_PROBES = 16
# So that a small dataset still spreads over some workers, unless the user chose a size.
_FEWEST_DEFAULT_SHARDS = 8


def indexed_parts(work: TaskEncoder, order: Any, keys: Sequence[str] | None, size: int | None) -> Iterator[Part]:
    """Shards of equal length, which a few samples' sizes decide."""
    if not len(order):
        return
    for field in work.encoder.fields.values():
        field.prepare_to_write()
    places = np.unique(np.linspace(0, len(order) - 1, _PROBES).astype(np.int64))
    probes = [Item(int(order[place]), None) for place in places]
    chunk = TaskEncoder(work.encoder, True, work.dataset)(probes, new_progress_slot()).chunk
    sample_size = max((len(chunk.data) + len(chunk.rows)) // max(len(chunk.field_sizes), 1), 1)
    length = max((size or DEFAULT_SHARD_SIZE) // sample_size, 1)
    if size is None:
        length = min(length, -(-len(order) // _FEWEST_DEFAULT_SHARDS))
    for start in range(0, len(order), length):
        indices = map(int, order[start : start + length])
        yield Part(_listed_items, [Item(index, None if keys is None else keys[index]) for index in indices])


def stream_parts(samples: Iterable[Any], size: int | None) -> Iterator[Part]:
    """Shards of about `size` bytes of input, all of which passes through this process."""
    items: list[Item] = []
    used = 0
    for task in TaskSizer().cut_stream(samples, pickled=True):
        for item in task:
            items.append(item)
            used += len(item.value)
            if used >= (size or DEFAULT_SHARD_SIZE):
                yield Part(_listed_items, items)
                items, used = [], 0
    if items:
        yield Part(_listed_items, items)


def ray_dataset_parts(dataset: Any, columns: list[str], key_column: str | None, size: int | None) -> Iterator[Part]:
    """Shards of whole blocks, which go from worker to worker."""
    blocks: list[Any] = []
    first = count = used = 0
    for bundle in _bundles_in_order(dataset):
        for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            blocks.append(block)
            count, used = count + metadata.num_rows, used + metadata.size_bytes
            # Half, since the block that crosses the line is added whole.
            if count and used >= (size or DEFAULT_SHARD_SIZE) // 2:
                yield Part(_block_items, (blocks, first, columns, key_column))
                blocks, first, count, used = [], first + count, 0, 0
    if count:
        yield Part(_block_items, (blocks, first, columns, key_column))


def check_ray_dataset(dataset: Any) -> None:
    if not isinstance(dataset, import_extra("ray.data", "ray", "Converting a Ray Dataset").Dataset):
        raise UsageError(f"expected a ray.data.Dataset, not a {type(dataset).__name__}. Use from_indexed_dataset")


def _bundles_in_order(dataset: Any) -> Iterator[Any]:
    """Ray yields blocks as they finish unless it is told otherwise. The setting is the caller's, so it is put back."""
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield from dataset.iter_internal_ref_bundles()
    finally:
        options.preserve_order = before


def _listed_items(items: list[Item]) -> tuple[list[Item], str]:
    fingerprint = hashlib.sha256()
    for item in items:
        fingerprint.update(ascii((item.number, item.key)).encode())
        fingerprint.update(item.value or b"")
    return items, fingerprint.hexdigest()


def _block_items(source: tuple[list[Any], int, list[str], str | None]) -> tuple[list[Item], str]:
    import ray
    from ray.data.block import BlockAccessor

    blocks, first, columns, key_column = source
    items: list[Item] = []
    for block in blocks:
        for row in BlockAccessor.for_block(ray.get(block)).iter_rows(public_row_format=True):
            if missing := [name for name in (*columns, key_column) if name is not None and name not in row]:
                raise UsageError(f"the Ray Dataset has no column {missing[0]!r}; its columns are {list(row)}")
            key = None if key_column is None else str(row[key_column])
            items.append(Item(first + len(items), key, pickle.dumps([row[name] for name in columns], 4)))
    return _listed_items(items)
