"""Taking one batch through an epoch's stages, on a runner."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..dataset_format.layout import Array
from ..dataset_format.storage import Claim
from ..pipeline.draws import fill_sample_keys
from ..pipeline.memory import STATE_COLUMNS
from .batch import Batch, Cancellation
from .damage import Mender
from .devices import SideStreams
from .engine import Engine
from .orders import Draw
from .plan import Plan


class Product(NamedTuple):
    values: dict[str, Any]
    indices: Array
    #: The times before reading, after it, and after each stage.
    marks: list[float]

    @property
    def decoding(self) -> tuple[float, float]:
        """The times around the first stage, in which the workers decode."""
        return self.marks[1], self.marks[2]


@dataclass
class Producer:
    """What the runners need of an epoch. It does not refer to the iterator, whose end cancels it."""

    plan: Plan
    engine: Engine
    streams: SideStreams
    key: int
    mender: Mender | None
    cancellation: Cancellation = field(default_factory=Cancellation)

    def produce(self, draw: Draw, claim: Claim, ticket: int) -> Product:
        if self.mender is None:
            return self._run(ticket, draw, claim)
        return self.mender.produce(partial(self._run, ticket), draw, claim)

    def _run(self, ticket: int, draw: Draw, claim: Claim) -> Product:
        self.cancellation.check()
        marks, count = [perf_counter()], len(draw.indices)
        keys = np.empty(count, np.uint64)
        fill_sample_keys(np.uint64(self.key), draw.indices, draw.occurrences, keys)
        # `np.zeros` would give up the GIL.
        storage_state: Array = np.ndarray((count, STATE_COLUMNS), np.int64, bytearray(8 * count * STATE_COLUMNS))
        batch = Batch(draw.indices, keys, claim(), storage_state, self.engine, ticket, self.cancellation)
        with self.streams.working():
            for stage in self.plan.stages:
                marks.append(perf_counter())
                self.cancellation.check()
                stage.run(batch)
        marks.append(perf_counter())
        return Product(batch.values, draw.indices, marks)
