"""Cutting a writer's samples into tasks, and encoding the tasks on this machine's processes.

A task is a run of samples. Its length follows from how long the previous tasks took and how many bytes they made.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..common.account import Account, Recorder
from ..common.errors import BadSampleError, StokerError, describe_exception
from .encoder import Chunk, EncodedSample, Keyed, SampleEncoder
from .output import refuse_if_all_skipped
from .processes import NO_SLOT, WorkerDiedError, ordered_map
from .spool import LargeBytes, NoRoomError, joined, spooling_in

# A task is long enough to hide the cost of sending it, and short enough to keep the progress bar moving.
_TARGET_SECONDS = 0.1
_TARGET_BYTES = 2 << 20
_MOST_SAMPLES = 2048


class Item(NamedTuple):
    """A sample to encode. `value` is unused if the encoder holds the dataset."""

    number: int
    key: str | None
    value: Any = None


class Encoded(NamedTuple):
    """The result of one task."""

    chunk: Chunk
    skipped: list[BadSampleError]
    seconds: float
    account: Account
    #: How many of the chunk's first bytes the worker left in its slot. `chunk.data` holds only those after them.
    bytes_in_slot: int = 0

    def with_slot(self, slot: memoryview) -> Encoded:
        """The result with all of its data, which is valid until the slot is reused."""
        if not self.bytes_in_slot:
            return self
        first, rest = slot[: self.bytes_in_slot], self.chunk.data
        data = joined([first, rest]) if rest else first
        return self._replace(chunk=self.chunk._replace(data=data), bytes_in_slot=0)

    @property
    def num_items(self) -> int:
        return len(self.chunk.field_sizes) + len(self.skipped)


@dataclass
class TaskEncoder:
    """Encodes a task. A copy of it lives in each worker process."""

    encoder: SampleEncoder
    skip_bad: bool
    dataset: Any = None
    pickled: bool = False
    #: Where values that are too large for memory wait. None is the system's temporary folder.
    spool_folder: str | None = None

    def __call__(self, items: list[Item], progress: Any = None, slot: memoryview = NO_SLOT) -> Encoded:
        progress = progress or [-1, -1]
        start, samples, skipped, filler = time.perf_counter(), [], [], _SlotFiller(slot)
        with Recorder(self.encoder.schema.field_names, progress) as recorder, spooling_in(self.spool_folder):
            for item in items:
                progress[0], progress[1] = item.number, -1
                try:
                    samples.append(filler.take(self.encoder.encode(item.number, self._fetch(item), progress)))
                    recorder.end_sample(item.number, item.key, is_stored=True)
                except BadSampleError as error:
                    if not self.skip_bad or isinstance(error.__cause__, MemoryError | NoRoomError):
                        raise
                    skipped.append(BadSampleError(*error.args))  # A copy, as the traceback would keep the sample alive.
                    recorder.end_sample(item.number, item.key, is_stored=False)
        chunk = Chunk.join(samples, self.encoder.schema)
        return Encoded(chunk, skipped, time.perf_counter() - start, recorder.account, filler.used)

    def _fetch(self, item: Item) -> Any:
        try:
            if self.dataset is not None:
                sample = self.dataset[item.number]
            else:
                sample = pickle.loads(item.value) if self.pickled else item.value
        except Exception as error:
            raise BadSampleError(item.number, item.key, None, describe_exception(error)) from error
        return sample if item.key is None else Keyed(item.key, sample)


class _SlotFiller:
    """Copies each sample's bytes to a slot while they are still in the CPU's cache, until a sample does not fit."""

    def __init__(self, slot: memoryview) -> None:
        self._slot, self.used = slot, 0

    def take(self, sample: EncodedSample) -> EncodedSample:
        """The sample, without its pieces if the slot took them."""
        if self.used + sum(map(len, sample.pieces)) >= len(self._slot):
            self._slot = NO_SLOT  # Later samples stay out too, even if they fit, to keep the order.
            return sample
        for piece in sample.pieces:
            assert not isinstance(piece, LargeBytes)  # Those are larger than a slot.
            start, self.used = self.used, self.used + len(piece)
            self._slot[start : self.used] = piece
        sample.pieces.clear()
        return sample


class TaskSizer:
    """Cuts a source into tasks. Where it cuts has no effect on the bytes of the file."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most or _MOST_SAMPLES
        self._size = 1

    def observe(self, result: Encoded) -> None:
        growth = min(_TARGET_SECONDS / max(result.seconds, 1e-6), _TARGET_BYTES / max(len(result.chunk.data), 1))
        self._size = max(1, min(int(result.num_items * min(growth, 2)), self._most))

    def cut_indices(self, indices: Iterable[int], keys: Sequence[str] | None) -> Iterator[list[Item]]:
        return self._cut(Item(int(index), None if keys is None else keys[index]) for index in indices)

    def cut_stream(self, samples: Iterable[Any], pickled: bool) -> Iterator[list[Item]]:
        """Each sample is pickled or encoded before the next is drawn, since a source may reuse its buffers."""
        items = _draw(samples, pickled)
        return self._cut(items) if pickled else ([item] for item in items)

    def _cut(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        task: list[Item] = []
        size, deadline = 0, time.monotonic() + _TARGET_SECONDS
        for item in items:
            task.append(item)
            size += len(item.value or b"")
            if len(task) >= self._size or size >= _TARGET_BYTES or time.monotonic() > deadline:
                yield task
                task, size, deadline = [], 0, time.monotonic() + _TARGET_SECONDS
        if task:
            yield task


def _draw(samples: Iterable[Any], pickled: bool) -> Iterator[Item]:
    iterator, number = iter(samples), 0
    while True:
        try:
            sample = next(iterator)
        except StopIteration:
            return
        except Exception as error:
            raise BadSampleError(number, None, None, f"the source failed: {describe_exception(error)}") from error
        key, sample = sample if isinstance(sample, Keyed) else (None, sample)
        if pickled:
            try:
                sample = pickle.dumps(sample, pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                cause = f"it cannot be sent to a worker process ({describe_exception(error)}). Use num_workers=1"
                raise BadSampleError(number, key, None, cause) from error
        yield Item(number, key, sample)
        number += 1


def encode_chunks(
    work: TaskEncoder,
    tasks: Iterable[list[Item]],
    sizer: TaskSizer,
    num_workers: int,
    skipped: list[BadSampleError],
    account: Account,
    advance: Callable[[int], object],
) -> Generator[Chunk, None, None]:
    """Yield the encoded samples in order. A chunk's data is valid only until the next chunk is asked for.

    Bad samples are appended to `skipped`, and the fields' remarks to `account`. `advance` is told how many samples
    each task had, bad ones included.
    """
    work.encoder.prepare()
    num_items = 0
    try:
        with contextlib.closing(ordered_map(work, tasks, num_workers, work.spool_folder)) as results:
            for sent, slot in results:
                result = sent.with_slot(slot)
                num_items += result.num_items
                sizer.observe(result)
                yield result.chunk
                skipped += result.skipped
                account.merge(result.account)
                account.num_samples += len(result.chunk.field_sizes)
                advance(result.num_items)
    except WorkerDiedError as error:
        raise _explain_death(error, work.encoder.schema.field_names) from None
    refuse_if_all_skipped(skipped, num_items)


def _explain_death(error: WorkerDiedError, field_names: list[str]) -> StokerError:
    index, field_number = error.progress
    if index < 0:
        return StokerError(
            f"a worker process {error} while it started. Where processes are spawned, the dataset and the "
            "fields must be importable, and the script needs an `if __name__ == '__main__':` guard"
        )
    field = field_names[field_number] if field_number >= 0 else None
    advice = "If memory ran out, use fewer workers; num_workers=1 runs in this process"
    return BadSampleError(index, None, field, f"its worker process {error}. {advice}")
