"""The quasi-random order: a shuffle that needs only a few blocks of the file at a time.

The file is cut into runs of consecutive samples, and the runs are shuffled. That sequence is cut into
one long piece for each stream, and the order takes a sample from each stream in turn. So neighbours
in the order come from unrelated places in the file, as in a true shuffle. A rank takes every
`world_size`-th position, so if `world_size` divides the number of streams, it has its streams, and
their blocks, to itself.
"""

from __future__ import annotations

import numpy as np

from ..dataset_format.interleaving import interleaving
from ..dataset_format.layout import Array
from ..pipeline.draws import derive_key
from .orders import Arrangement, Draw, Order, Population
from .permutation import permute


class QuasiRandomOrder(Order):
    keeps_to_blocks = True

    def __init__(self, population: Population) -> None:
        super().__init__(population)
        self._streams, self._run_length = interleaving(population.storage.description)
        self.name = f"quasi-random in {self._streams} streams and runs of {self._run_length}"

    def arrange(self, key: int) -> Arrangement:
        starts, subset = self._stream_starts(key), self.population.indices
        # A subset's members go where the whole dataset's would, which keeps those of one block together.
        members = None if subset is None else np.argsort(self._shuffle_runs(subset, key), kind="stable")

        def arrangement(positions: Array) -> Draw:
            turn, stream = np.divmod(positions, self._streams)
            places = (starts[stream] + turn) % self.length
            return self.population.draw(self._shuffle_runs(places, key) if members is None else members[places])

        return arrangement

    def _stream_starts(self, key: int) -> Array:
        """Where each stream's piece starts in the sequence of shuffled runs."""
        turns, longer = divmod(self.length, self._streams)
        # In a small subset, neighbouring pieces share a run, so they must not go to neighbouring streams.
        owners = permute(np.arange(self._streams), self._streams, derive_key(key, "pieces"))
        lengths, starts = turns + (owners < longer), np.empty(self._streams, np.int64)
        # Without the rotation, the file's last, short run would always come at the same time.
        starts[owners] = np.cumsum(lengths) - lengths + derive_key(key, "rotation") % max(self.length, 1)
        return starts

    def _shuffle_runs(self, places: Array, key: int) -> Array:
        """A permutation of the dataset that moves whole runs, and starts each at a random sample."""
        whole_runs, shuffled = len(self.population.storage) // self._run_length, places.copy()
        is_moved = places < whole_runs * self._run_length
        run, offset = np.divmod(places[is_moved], self._run_length)
        offset = (offset + permute(run, 1 << 60, derive_key(key, "offsets"))) % self._run_length
        shuffled[is_moved] = permute(run, whole_runs, key) * self._run_length + offset
        return shuffled
