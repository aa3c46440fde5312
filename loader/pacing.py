"""When the next batch starts: as early as keeps the workers busy, in as few buffers as that takes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from .buffers import Pools
from .plan import Plan
from .producer import Product

# By default, batches in flight and in the caller's hands get this much memory for each worker.
_BATCH_BYTES_PER_WORKER = 128 << 20
_MOST_BATCHES_AHEAD = 3

# Taking turns ends after so many long pauses in a row. A pause takes under a millisecond if nothing
# holds it up, and over five beside a busy GIL. It is long only if it also costs a share of the work.
_LONG_PAUSE_SECONDS, _LONG_PAUSE_SHARE, _LONG_PAUSES = 0.003, 0.02, 4
# A loop drops its last batch microseconds after it gets the next; one that keeps batches loses this much.
_DROP_SECONDS, _POLL_SECONDS = 0.005, 0.00005


class Pacer:
    """Normally a batch is started before the caller waits for an earlier one, so that the workers never pause.

    That takes a third buffer beside the awaited batch and the caller's last. Where batches are large for the
    number of workers, the pause is too short to be worth it, and two buffers *take turns*: the next batch starts
    in the one that the caller drops. If the pauses prove long (a busy GIL, slow storage, Python stages), that ends.
    """

    def __init__(self, batches_ahead: int, pools: Pools, takes_turns: bool = False) -> None:
        self.batches_ahead, self.takes_turns = batches_ahead, takes_turns
        self._pools, self._long_pauses, self._paused_at = pools, 0, math.inf
        pools.keep = 2 if takes_turns else batches_ahead + 2

    @classmethod
    def affordable(cls, plan: Plan, batch_size: int, num_workers: int, pools: Pools) -> Pacer:
        batch_bytes = batch_size * sum(step.state.nbytes for step in plan.last_steps if step.state.on_cpu)
        ahead = _BATCH_BYTES_PER_WORKER * num_workers // max(batch_bytes, 1) - 2
        return cls(max(1, min(ahead, _MOST_BATCHES_AHEAD)), pools, takes_turns=ahead <= 1)

    @property
    def in_flight_while_waiting(self) -> int:
        return self.batches_ahead + (not self.takes_turns)

    def observe(self, asked: float, product: Product) -> None:
        """Note a batch that the caller `asked` for then. A pause is a loss only after one that it had to wait for."""
        start, end = product.decoding
        is_long = start - self._paused_at > max(_LONG_PAUSE_SECONDS, _LONG_PAUSE_SHARE * (end - start))
        self._long_pauses = self._long_pauses + 1 if is_long else 0
        self._paused_at = end if asked < product.marks[-1] else math.inf
        if self._long_pauses == _LONG_PAUSES:
            self.takes_turns, self._pools.keep = False, self.batches_ahead + 2

    def after_drop(self, produce: Callable[..., Product], *arguments: Any) -> Product:
        deadline = time.perf_counter() + _DROP_SECONDS
        while not self._pools.has_spare() and time.perf_counter() < deadline:
            time.sleep(_POLL_SECONDS)
        return produce(*arguments)
