"""Going on past damaged samples, for loaders with `skip_damaged`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.read.storage import Claim, Storage
from ...pipeline.jit.draws import derive_key
from ..order.orders import Draw

T = TypeVar("T")

# Even if half of a file is damaged, the chance that this many random stand-ins are all damaged is 1 in 2**64.
_MOST_TRIES = 64
_MOST_WARNINGS = 10


class DamageLog:
    """The damaged samples that a loader has met. Several runner threads may add to it at once."""

    def __init__(self) -> None:
        self.errors: dict[int, CorruptDatasetError] = {}
        self._numbers = itertools.count(1)

    def add(self, index: int, error: CorruptDatasetError) -> None:
        # The error is copied, because the original's traceback would keep its batch's buffers alive.
        copied = CorruptDatasetError(error.cause, error.path, index, error.field)
        # `setdefault` and `next` are atomic, so there is no lock that a fork could leave held.
        if self.errors.setdefault(index, copied) is not copied:
            return
        count = next(self._numbers)
        if count <= _MOST_WARNINGS:
            more = " Further ones are only listed in loader.damaged." if count == _MOST_WARNINGS else ""
            warnings.warn(f"Skipping a damaged sample: {error}.{more}", RuntimeWarning, stacklevel=1)


class DamageReplacer:
    """Puts another of the epoch's samples in each damaged one's place, so that batches keep their size.

    The choice depends on the damaged sample and the epoch alone, not on threads, ranks or what was met before.
    Once a batch has failed, the `fields` of its other samples are checked, unless that argument is None.
    """

    def __init__(
        self, log: DamageLog, storage: Storage, fields: Collection[int] | None, spare: Callable[[int], int], key: int
    ) -> None:
        self._log, self._storage, self._fields, self._spare, self._key = log, storage, fields, spare, key

    def produce(self, produce: Callable[[Draw, Claim], T], draw: Draw, claim: Claim) -> T:
        while True:
            intact = self._with_stand_ins(draw)
            try:
                return produce(intact, claim if intact is draw else partial(self._storage.acquire, intact.indices))
            except CorruptDatasetError as error:
                if error.sample is None or error.sample not in intact.indices:
                    raise
                self._log.add(error.sample, error)
            # A batch often has several damaged samples. Finding them all now saves making the batch again for each.
            for index in intact.indices.tolist():
                self._examine(index)

    def _examine(self, index: int) -> None:
        if self._fields is None:
            return
        try:
            self._storage.checked_samples(index, self._fields)
        except CorruptDatasetError as error:
            if error.sample is None:
                raise
            self._log.add(index, error)

    def _with_stand_ins(self, draw: Draw) -> Draw:
        if self._log.errors.keys().isdisjoint(draw.indices.tolist()):
            return draw
        pairs = zip(draw.indices.tolist(), draw.occurrences.tolist(), strict=True)
        intact = [self._stand_in(*pair) if pair[0] in self._log.errors else pair for pair in pairs]
        return Draw(*np.array(intact, np.int64).T.copy())

    def _stand_in(self, index: int, occurrence: int) -> tuple[int, int]:
        for attempt in range(_MOST_TRIES):
            number = derive_key(self._key, index, occurrence, attempt) >> 1
            if (spare := self._spare(number)) not in self._log.errors:
                return spare, number
        cause = f"it is damaged, as are the {_MOST_TRIES} samples drawn to stand in for it, so skipping cannot help"
        raise CorruptDatasetError(cause, self._storage.path_of(index), index) from self._log.errors[index]
