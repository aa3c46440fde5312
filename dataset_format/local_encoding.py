"""Encoding a writer's samples on this machine's processes, into chunks in the samples' order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable

from .chunk import Chunk
from .errors import BadSampleError, StokerError
from .output import refuse_if_all_skipped
from .processes import ordered_map
from .tasks import Item, TaskEncoder, TaskSizer
from .worker_process import WorkerDiedError


def encode_chunks(
    work: TaskEncoder,
    tasks: Iterable[list[Item]],
    sizer: TaskSizer,
    num_workers: int,
    skipped: list[BadSampleError],
    advance: Callable[[int], object],
) -> Generator[Chunk, None, None]:
    """A chunk's data lasts until the next is asked for. Bad samples go to `skipped`, and `advance` counts all."""
    for field in work.encoder.fields.values():
        field.prepare_to_write()
    num_items = 0
    try:
        with contextlib.closing(ordered_map(work, tasks, num_workers)) as results:
            for sent, room in results:
                result = sent.with_room(room)
                num_items += result.num_items
                sizer.observe(result)
                yield result.chunk
                skipped += result.skipped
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
