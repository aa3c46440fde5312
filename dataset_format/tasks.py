"""The writer's units of work: runs of samples, sized by how long the last ones took."""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .chunk import Chunk
from .encoder import BadSampleError, Keyed, SampleEncoder
from .errors import describe_exception

# Long enough to hide the cost of a message, short enough for a lively bar and little memory.
_TARGET_SECONDS = 0.1
_TARGET_BYTES = 2 << 20
_MOST_SAMPLES = 2048


class Item(NamedTuple):
    """A sample to encode. `value` is unused if the encoder holds the dataset."""

    number: int
    key: str | None
    value: Any = None


class Encoded(NamedTuple):
    chunk: Chunk
    skipped: list[BadSampleError]
    seconds: float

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

    def __call__(self, items: list[Item], progress: Any) -> Encoded:
        start, samples, skipped = time.perf_counter(), [], []
        for item in items:
            progress[0], progress[1] = item.number, -1
            try:
                samples.append(self.encoder.encode(item.number, self._fetch(item), progress))
            except BadSampleError as error:
                if not self.skip_bad or isinstance(error.__cause__, MemoryError):
                    raise
                skipped.append(BadSampleError(*error.args))  # Without the frames, which hold the sample.
        return Encoded(Chunk.join(samples, self.encoder.schema), skipped, time.perf_counter() - start)

    def _fetch(self, item: Item) -> Any:
        try:
            if self.dataset is not None:
                sample = self.dataset[item.number]
            else:
                sample = pickle.loads(item.value) if self.pickled else item.value
        except Exception as error:
            raise BadSampleError(item.number, item.key, None, describe_exception(error)) from error
        return sample if item.key is None else Keyed(item.key, sample)


class TaskSizer:
    """Cuts a source into tasks. The cuts never show in the file."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most or _MOST_SAMPLES
        self._size = 1

    def observe(self, result: Encoded) -> None:
        room = min(_TARGET_SECONDS / max(result.seconds, 1e-6), _TARGET_BYTES / max(len(result.chunk.data), 1))
        self._size = max(1, min(int(result.num_items * min(room, 2)), self._most))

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
