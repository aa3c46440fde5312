"""Taking several small batches through the engine together, as one *group*.

A batch's trip from thread to thread costs a few hundred microseconds of Python, which is more than a batch of rows of
tokens takes to make. So a group is read, and goes through the first stage, as if it were one batch. Then it is split,
and later stages see each batch by itself. Results are the same as without groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...dataset_format.read.storage import Storage
from ...pipeline.builtin import is_unmodified
from ...pipeline.clips import clip_of
from ...pipeline.memory import STATE_COLUMNS
from ...pipeline.planning.step import Step
from .batch import Batch

# At either size a trip's fixed cost is about a tenth of the whole. Stored bytes take longer, since they are verified.
_STORED_BYTES, _OUTPUT_BYTES = 4 << 20, 16 << 20
_MOST_BATCHES = 64


def largest_group(chains: Sequence[Sequence[Step]], storage: Storage, batch_size: int) -> int:
    """The most batches to put in a group. It is 1 if each should go by itself.

    A storage that reads ahead budgets its memory by the batch, so only mapped files are read in groups.
    """
    if storage.longest_window is not None or not all(_may_be_grouped(step) for chain in chains for step in chain):
        return 1
    output_size = sum(max(map(_most_bytes, chain)) for chain in chains)
    samples = min(_STORED_BYTES // max(storage.sample_size, 1), _OUTPUT_BYTES // max(output_size, 1))
    return max(min(samples // max(batch_size, 1), _MOST_BATCHES), 1)


def _may_be_grouped(step: Step) -> bool:
    """A user's code may be slow, or notice how far ahead it runs. Frames and clips are chosen batch by batch."""
    if not is_unmodified(operation := step.operation) or operation._makes_trial or operation._chooses_frames:
        return False
    return (step.is_compiled or not step.per_sample) and clip_of(step.source) is None


def _most_bytes(step: Step) -> int:
    """A bound on one sample's result. A sequence has at most as many elements as it has stored bytes."""
    return step.state.nbytes * (max(step.source.entry.size_range.high, 1) if step.state.is_ragged else 1)


def split_group(group: Batch, lengths: Sequence[int]) -> Iterator[Batch]:
    """The batches of a group that has been through its first stage. Their values are views of the group's.

    Those are still arrays. Slices of a tensor would share its storage, all of which `torch.save` would write.
    """
    if len(lengths) == 1:
        yield group
        return
    by_lane, stop = group.storage_state.reshape(-1, len(group), STATE_COLUMNS), 0
    for length in lengths:
        own = slice(stop, stop := stop + length)
        yield replace(
            group,
            indices=group.indices[own],
            keys=group.keys[own],
            storage_state=by_lane[:, own].reshape(-1, STATE_COLUMNS),
            frames=group.frames[own],
            values={name: value[own] for name, value in group.values.items()},
        )
