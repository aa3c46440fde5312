"""Writing a set of shards on a Ray cluster, one shard a task.

A shard appears whole or not at all, and its bytes depend only on its input, so a task may run twice.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

from .description import Description
from .errors import BadSampleError, CorruptDatasetError, StokerError, UsageError
from .extras import import_extra
from .layout import ROW_PREFIX
from .locations import is_url, public_name
from .opening import open_file
from .output import ShardSet, build_file, refuse_if_all_skipped
from .processes import new_progress_slot
from .shard_sets import Membership, marker_path, shard_number, shard_path, split_folder
from .stores import shards_of, store_for
from .tasks import Item, TaskEncoder

DEFAULT_SHARD_SIZE = 256 << 20
_RETRIES = 3
_ITEMS_PER_CHUNK = 16


class Part(NamedTuple):
    """One shard's input. On a worker, `read(input)` gives its items and a fingerprint of them."""

    read: Callable[[Any], tuple[list[Item], str]]
    input: Any


class Written(NamedTuple):
    num_items: int
    skipped: list[BadSampleError]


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
        for field in self.work.encoder.fields.values():
            field.prepare_to_write()
        wanted = Membership(split_folder(self.output)[1], number, is_last, made_from)
        if self.resumes and shards.membership(path) == wanted and self._still_agrees(shards, path, items):
            return Written(len(items), [])
        skipped = []
        with build_file(path, self.schema, shards.store) as builder:
            for start in range(0, len(items), _ITEMS_PER_CHUNK):
                result = self.work(items[start : start + _ITEMS_PER_CHUNK], new_progress_slot())
                builder.append(result.chunk)
                skipped += result.skipped
            shards.seal(builder, self.schema, number, is_last, made_from)
        return Written(len(items), skipped)

    def _still_agrees(self, shards: ShardSet, path: str, items: list[Item]) -> bool:
        """Encode the first sample again, since a fingerprint sees neither a field's options nor a dataset's files.

        A shard that left samples out is written again, so that they are reported.
        """
        with contextlib.suppress(CorruptDatasetError):
            file, outline = open_file(shards.store, path)
            if outline.description.num_samples != len(items):
                return False
            fresh = bytes(self.work(items[:1], new_progress_slot()).chunk.rows)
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


def write_parts(ray: Any, job: ShardJob, parts: Iterable[Part], bar: Any) -> tuple[list[str], list[BadSampleError]]:
    """Returns the shards and the samples that were left out. A failure leaves the finished shards for a rerun."""
    job.output = job.output if is_url(job.output) else os.path.abspath(job.output)
    shards = job.shards()
    job.resumes = _is_unfinished(shards)
    try:
        shared_job = ray.put(job)
    except TypeError as error:
        raise UsageError(f"the dataset and the fields must be picklable to reach Ray's workers: {error}") from None
    shards.begin()
    task = ray.remote(max_retries=_RETRIES)(_write_shard)
    running: dict[Any, int] = {}
    results: dict[int, Written] = {}

    def collect(most_running: int) -> None:
        while len(running) > most_running:
            (finished,), _ = ray.wait(list(running))
            number = running.pop(finished)
            results[number] = _result(ray, finished, shard_path(job.output, number))
            bar.update(results[number].num_items)

    try:
        parts = iter(parts)
        first = next(parts, Part(_no_items, None))
        for number, (part, following) in enumerate(pairwise(chain([first], parts, [None]))):
            running[task.remote(shared_job, number, following is None, part)] = number
            collect(2 * max(int(ray.cluster_resources().get("CPU", 1)), 1))  # Enough waiting for it to scale up.
        collect(0)
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
    skipped = [error for number in sorted(results) for error in results[number].skipped]
    refuse_if_all_skipped(skipped, sum(result.num_items for result in results.values()))
    return shards.finish(len(results)), skipped


def _write_shard(job: ShardJob, number: int, is_last: bool, part: Part) -> Written | StokerError:
    """Our errors are returned, since Ray would wrap them in a type of its own."""
    try:
        return job.write(number, is_last, part)
    except StokerError as error:
        return error


def _result(ray: Any, finished: Any, path: str) -> Written:
    try:
        result: Written | StokerError = ray.get(finished)
    except ray.exceptions.RayError as error:
        advice = "Run the conversion again, which keeps the finished shards"
        raise StokerError(f"Ray could not write {public_name(path)}: {error}\n{advice}") from error
    if isinstance(result, StokerError):
        raise result
    return result


def _no_items(_: None) -> tuple[list[Item], str]:
    return [], ""


def _is_unfinished(shards: ShardSet) -> bool:
    """Only then are shards kept. A whole set is replaced whole, since its source may have changed in any way."""
    if shards.store.exists(marker_path(shards.output)):
        return True
    paths = shards_of(shards.store, shards.output)
    last = shards.membership(paths[-1]) if paths else None
    return last is not None and not (last.last and shard_number(shards.output, paths[-1]) == len(paths) - 1)
