"""The shape of the quasi-random order, which caches size their blocks by. Saved states depend on these numbers."""

from __future__ import annotations

from typing import NamedTuple

from .description import Description

# Three times a power of two, so that the usual numbers of ranks divide them.
_FEWEST_STREAMS, _MOST_STREAMS = 384, 3072
_SAMPLES_PER_STREAM = 256
# A run that two streams share is read twice, so this bounds the waste at a sixteenth.
_RUNS_PER_STREAM = 16
# Longer runs would read no faster, and mix worse.
_LONGEST_RUN_BYTES = 8 << 20


class Interleaving(NamedTuple):
    """The order takes one sample from each stream in turn. A stream goes through runs of consecutive samples.

    `run_length` is a power of two, and runs start at its multiples. Within a run, each aligned block of
    a power of two samples is finished before the next is begun, so a stream needs one block at a time.
    """

    streams: int
    run_length: int


def interleaving(description: Description, length: int | None = None) -> Interleaving:
    """For the whole dataset, or for `length` of its samples."""
    length = description.num_samples if length is None else length
    streams = _FEWEST_STREAMS
    while streams < _MOST_STREAMS and 2 * streams * _SAMPLES_PER_STREAM <= length:
        streams *= 2
    value_bytes = sum(entry.total_size for entry in description.fields) // max(description.num_samples, 1)
    longest = _LONGEST_RUN_BYTES // (max(value_bytes, 0) + description.row_type.itemsize)
    return Interleaving(streams, 1 << max(min(length // (streams * _RUNS_PER_STREAM), longest), 1).bit_length() - 1)
