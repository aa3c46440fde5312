"""Writing a set of shards on a Ray cluster, with one Ray task for each shard.

A shard appears whole or not at all, and its bytes depend only on its input, so it is safe to run a task twice. The
source is cut into those inputs in the same way on any cluster, so a rerun can keep the shards that are finished.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..access.stores import shards_of, store_for
from ..common.account import Account
from ..common.errors import BadSampleError, CorruptDatasetError, StokerError, UsageError
from ..common.lazy import import_extra
from ..description import Description
from ..files.locations import is_url, public_name
from ..layout import ROW_PREFIX
from ..shard_sets import Membership, marker_path, shard_number, shard_path, split_folder
from .output import ShardSet, build_file, refuse_if_all_skipped
from .tasks import Item, TaskEncoder, TaskSizer

DEFAULT_SHARD_SIZE = 256 << 20
_RETRIES = 3
_ITEMS_PER_CHUNK = 16
# This many samples are encoded to estimate the mean size.
_PROBES = 16
# Unless the user chose a shard size, a small dataset is cut into this many shards, so that several workers share it.
_FEWEST_DEFAULT_SHARDS = 8


class Part(NamedTuple):
    """One shard's input. On a worker, `read(input)` gives its items and a fingerprint of them."""

    read: Callable[[Any], tuple[list[Item], str]]
    input: Any


class Written(NamedTuple):
    num_items: int
    skipped: list[BadSampleError]
    account: Account


@dataclass
class ShardJob:
    """What all tasks of one conversion share."""

    output: str
    storage_options: Mapping[str, Any] | None
    schema: Description
    work: TaskEncoder
    resumes: bool = False

    def shards(self) -> ShardSet:
        return ShardSet(store_for(self.output, self.storage_options), self.output)

    def write(self, number: int, is_last: bool, part: Part) -> Written:
        shards, path = self.shards(), shard_path(self.output, number)
        if not shards.store.exists(marker_path(self.output)):
            advice = "Write to a URL, or to a folder that all nodes share"
            raise StokerError(f"a worker cannot see the folder of {public_name(self.output)}. {advice}")
        items, fingerprint = part.read(part.input)
        made_from = hashlib.sha256(self.schema.to_bytes() + fingerprint.encode()).hexdigest()
        self.work.encoder.prepare()
        wanted = Membership(split_folder(self.output)[1], number, is_last, made_from)
        if self.resumes and shards.membership(path) == wanted and self._still_agrees(shards, path, items):
            return Written(len(items), [], Account())
        skipped, account = [], Account()
        with build_file(path, self.schema, shards.store) as builder:
            for start in range(0, len(items), _ITEMS_PER_CHUNK):
                result = self.work(items[start : start + _ITEMS_PER_CHUNK])
                builder.append(result.chunk)
                skipped += result.skipped
                account.merge(result.account)
            shards.seal(builder, self.schema, number, is_last, made_from)
        return Written(len(items), skipped, account)

    def failures_of(self, part: Part) -> list[BadSampleError] | None:
        """Why each of the part's samples would be left out, or None as soon as one would be stored."""
        self.work.encoder.prepare()
        failures: list[BadSampleError] = []
        for item in part.read(part.input)[0]:
            if not (skipped := self.work([item]).skipped):
                return None
            failures += skipped
        return failures

    def _still_agrees(self, shards: ShardSet, path: str, items: list[Item]) -> bool:
        """Whether a finished shard's first sample is encoded to the same bytes today.

        The fingerprint is not enough, since it covers neither a field's options nor the files that a dataset reads.
        A shard that left samples out is written again, so that they are reported.
        """
        with contextlib.suppress(CorruptDatasetError):
            file, outline = shards.open(path)
            if outline.description.num_samples != len(items):
                return False
            fresh = bytes(self.work(items[:1]).chunk.rows)
            stored = file.read(outline.index_offset, outline.index_offset + len(fresh))
            # Leave out the row's checksum and offset, which only the builder fills in.
            return fresh[4:8] == stored[4:8] and fresh[ROW_PREFIX.itemsize :] == stored[ROW_PREFIX.itemsize :]
        return False


@contextlib.contextmanager
def connected(address: str | bool) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller made is used, and left open."""
    ray = import_extra("ray", "ray", "Converting on a cluster")
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address if isinstance(address, str) else None, include_dashboard=False)
    except (ConnectionError, ValueError) as error:
        raise StokerError(f"cannot connect to Ray: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def write_parts(
    ray: Any, job: ShardJob, parts: Iterable[Part], account: Account, bar: Any, if_empty: Callable[[], None]
) -> tuple[list[str], list[BadSampleError]]:
    """Returns the shards and the samples that were left out. A failure leaves the finished shards for a rerun."""
    job.output = job.output if is_url(job.output) else os.path.abspath(job.output)
    shards = job.shards()
    job.resumes = _is_unfinished(shards)
    try:
        shared_job = ray.put(job)
    except TypeError as error:
        raise UsageError(f"the dataset and the fields must be picklable to reach Ray's workers: {error}") from None
    task, parts = ray.remote(max_retries=_RETRIES)(_run_on_worker), iter(parts)

    def failures_of(part: Part) -> Any:
        return _result(ray, task.remote(ShardJob.failures_of, shared_job, part), job.output)

    # An older set is not touched until there is a sample to replace it with.
    first = _up_to_a_good_sample(parts, failures_of) if job.work.skip_bad else list(islice(parts, 1))
    if not first:
        if_empty()
    shards.begin()
    running: dict[Any, int] = {}
    results: dict[int, Written] = {}

    def collect(most_running: int) -> None:
        while len(running) > most_running:
            (finished,), _ = ray.wait(list(running))
            number = running.pop(finished)
            results[number] = _result(ray, finished, shard_path(job.output, number))
            bar.update(results[number].num_items)

    try:
        for number, (part, following) in enumerate(pairwise(chain(first or [Part(_no_items, None)], parts, [None]))):
            running[task.remote(ShardJob.write, shared_job, number, following is None, part)] = number
            collect(2 * max(int(ray.cluster_resources().get("CPU", 1)), 1))  # Queued tasks make a cluster scale up.
        collect(0)
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
    skipped = [error for number in sorted(results) for error in results[number].skipped]
    refuse_if_all_skipped(skipped, sum(result.num_items for result in results.values()))
    for number in sorted(results):
        account.merge(results[number].account)
        account.num_samples += results[number].num_items
    return shards.finish(len(results)), skipped


def _up_to_a_good_sample(parts: Iterator[Part], failures_of: Callable[[Part], Any]) -> list[Part]:
    """Take parts until one has a sample that can be stored. It is an error if all their samples are bad."""
    taken: list[Part] = []
    skipped: list[BadSampleError] = []
    for part in parts:
        taken.append(part)
        if (failures := failures_of(part)) is None:
            return taken
        skipped += failures
    refuse_if_all_skipped(skipped, len(skipped))
    return taken


def _run_on_worker(method: Callable[..., Any], *arguments: Any) -> Any:
    """Our errors are returned, since Ray would wrap them in a type of its own."""
    try:
        return method(*arguments)
    except StokerError as error:
        return error


def _result(ray: Any, finished: Any, path: str) -> Any:
    try:
        result = ray.get(finished)
    except ray.exceptions.RayError as error:
        advice = "Run the conversion again, which keeps the finished shards"
        raise StokerError(f"Ray could not write {public_name(path)}: {error}\n{advice}") from error
    if isinstance(result, StokerError):
        raise result
    return result


def _no_items(_: None) -> tuple[list[Item], str]:
    return [], ""


def _is_unfinished(shards: ShardSet) -> bool:
    """Whether to keep finished shards. A complete set is always rewritten, since its source may have changed."""
    if shards.store.exists(marker_path(shards.output)):
        return True
    paths = shards_of(shards.store, shards.output)
    last = shards.membership(paths[-1]) if paths else None
    return last is not None and not (last.last and shard_number(shards.output, paths[-1]) == len(paths) - 1)


def indexed_parts(work: TaskEncoder, order: Any, keys: Sequence[str] | None, size: int | None) -> Iterator[Part]:
    """Shards with equal numbers of samples. The number is estimated by encoding a few samples."""
    if not len(order):
        return
    work.encoder.prepare()
    places = np.unique(np.linspace(0, len(order) - 1, _PROBES).astype(np.int64))
    probes = [Item(int(order[place]), None) for place in places]
    chunk = TaskEncoder(work.encoder, True, work.dataset)(probes).chunk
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
    """Shards made of whole Ray blocks, which pass between workers and never through this process."""
    blocks: list[Any] = []
    first = count = used = 0
    for bundle in _bundles_in_order(dataset):
        for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            blocks.append(block)
            count, used = count + metadata.num_rows, used + metadata.size_bytes
            # The limit is half the size, because the block that passes it is still added whole.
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
