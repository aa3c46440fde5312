"""The sizes of blocks and of the quasi-random order's runs: the units of consecutive samples that storages read."""

from __future__ import annotations

from typing import NamedTuple

from ..description import Description

# The quasi-random order follows from these numbers, so saved loader states depend on them. The number of streams is
# three times a power of two, so that the usual numbers of ranks divide it.
_FEWEST_STREAMS, _MOST_STREAMS = 384, 3072
_SAMPLES_PER_STREAM = 256
# With fewer runs, the mix of classes in a batch would hardly change during an epoch, and more of the runs would be
# split between two streams, and so be read twice.
_RUNS_PER_STREAM = 16


def block_length(description: Description, most_bytes: int = 4 << 20) -> int:
    """The number of samples in a block: the largest power of two whose mean size is within `most_bytes`.

    It is the same for a set of shards as for their merge. The quasi-random order uses it, so saved states depend on it.
    """
    total = sum(entry.total_size for entry in description.fields)
    sample_size = max(total, 0) // max(description.num_samples, 1) + description.row_type.itemsize
    return power_of_two_within(most_bytes // sample_size)


def power_of_two_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


class Interleaving(NamedTuple):
    """The shape of the quasi-random order, which takes one sample from each of its streams in turn.

    A stream goes through runs of consecutive samples.
    `run_length` is a power of two, and runs start at its multiples. A run is a whole block, unless the
    dataset is too small to be mixed well from runs that long.
    """

    streams: int
    run_length: int


def interleaving(description: Description) -> Interleaving:
    streams = _FEWEST_STREAMS
    while streams < _MOST_STREAMS and 2 * streams * _SAMPLES_PER_STREAM <= description.num_samples:
        streams *= 2
    longest = max(description.num_samples // (streams * _RUNS_PER_STREAM), 1)
    return Interleaving(streams, min(power_of_two_within(longest), block_length(description)))
