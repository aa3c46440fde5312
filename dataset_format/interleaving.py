"""The shape of the quasi-random order, which caches size their blocks by. Saved states depend on these numbers."""

from __future__ import annotations

from typing import NamedTuple

from .description import Description
from .storage import block_length

# Three times a power of two, so that the usual numbers of ranks divide them.
_FEWEST_STREAMS, _MOST_STREAMS = 384, 3072
_SAMPLES_PER_STREAM = 256
# With fewer, a batch's mix of classes would hardly change, and the runs that two streams share would add up.
_RUNS_PER_STREAM = 16


class Interleaving(NamedTuple):
    """The order takes one sample from each stream in turn. A stream goes through runs of consecutive samples.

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
    return Interleaving(streams, min(1 << longest.bit_length() - 1, block_length(description)))
