"""How far a run has come: where the next epoch starts, and the state that `Loader.state_dict` saves."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.threads import renew_after_fork
from ...dataset_format.read.storage import Storage
from .schedule import FINISHED, RankSlice, RemainingBatches, Schedule

# A state holds only a position in an order, so a change to any order would need a new version of the state.
_VERSION = 1
_STATE_TYPES = {
    "version": int,
    "dataset": str,
    "order": str,
    "seed": int,
    "epoch": int,
    "position": int,
    "just_finished": bool,
    "check": str,
}


class EpochPosition(NamedTuple):
    epoch: int
    #: The number of samples that all ranks together have received in this epoch, or FINISHED.
    position: int = 0
    #: The digest of the epoch's order; see `RemainingBatches.check`.
    check: str = ""


def dataset_identity(storage: Storage) -> str:
    return f"{len(storage)} samples with the digest {storage.description.digest}"


class Progress:
    """A loader's seed, the position that its caller has reached, and the position where the next `iter()` starts."""

    #: Whether `iter()` uses up an epoch even if its iterator is dropped before it gives a batch.
    _ITER_USES_EPOCH = True

    def __init__(self, storage: Storage, schedule: Schedule, seed: int) -> None:
        self._file, self._dataset, self._schedule = storage.name, dataset_identity(storage), schedule
        self.seed = seed
        #: The position after the last batch that the caller received. Iterators update it.
        self.reached = EpochPosition(0)
        self._next = EpochPosition(0)
        # Whether `_next` was set by `set_epoch`, and whether by `load_state_dict`.
        self._is_chosen = self._is_restored = False
        # The start of the latest iterator, until it is asked for its first batch.
        self._untouched: EpochPosition | None = None
        # These serve `epoch_for_trainer`.
        self._iterators_made = self._epochs_used = 0
        self._was_ever_chosen = self._has_met_trainer = False
        self._make_lock()
        renew_after_fork(self, Progress._make_lock)

    @property
    def next_epoch(self) -> int:
        return self._start().epoch

    def num_steps(self, rank_slice: RankSlice, epoch: int | None = None) -> int:
        """The number of batches that a rank gets in a whole epoch: by default, in the one that it has reached."""
        return self._schedule.num_steps(rank_slice)

    def choose(self, epoch: int) -> None:
        """Make `epoch` the next one. A restored position within that epoch is kept, even at its very end."""
        with self.lock:
            if epoch != self._next.epoch:
                self._next, self._untouched = EpochPosition(epoch), None
            self.reached, self._is_chosen, self._was_ever_chosen = self._next, True, True

    def prepare(self, rank_slice: RankSlice, skip: int = 0) -> tuple[EpochPosition, RemainingBatches]:
        """Where the next iterator starts, and its batches. Nothing changes until `begin`, so a failure is harmless.

        `skip` is a number of steps to leave out, for a trainer that counts them itself and saves no state.
        """
        start = self._start()
        if skip:
            start = EpochPosition(start.epoch, self._schedule.position_after(self.seed, start.epoch, skip, rank_slice))
        if start.position == FINISHED:
            remaining = RemainingBatches(iter(()), num_steps=0, largest_batch=0, spare=int)
        else:
            remaining = self._schedule.remaining(self.seed, start.epoch, start.position, rank_slice, start.check)
        if start.position > 0 and not skip and not remaining.check.startswith(start.check):
            raise UsageError(
                f"the sampler gives epoch {start.epoch} another order than when the state was saved, so resuming "
                "would repeat and lose samples. Build it without a generator of its own, or seed that in its set_epoch"
            )
        return start._replace(check=remaining.check), remaining

    def begin(self, start: EpochPosition) -> None:
        self.reached = self._untouched = start
        self._iterators_made += 1
        # Some trainers call `iter()` and throw the iterator away. A position from `set_epoch` or `load_state_dict`
        # must survive that, so it is used up only by the first batch.
        if self._ITER_USES_EPOCH:
            self.use_unless_given(start)

    def use_unless_given(self, start: EpochPosition) -> None:
        if not (self._is_restored or self._is_chosen):
            self.use(start)

    def use(self, start: EpochPosition) -> None:
        """Note that the iterator that began at `start` is in use, so that the next `iter()` starts the next epoch."""
        with self.lock:
            if start is self._untouched:
                self._next, self._untouched = EpochPosition(start.epoch + 1), None
                self._is_chosen = self._is_restored = False
                self._epochs_used += 1

    def epoch_for_trainer(self, trainer_epoch: int) -> int:
        """The epoch that the latest iterator would have in an unbroken run, when a trainer first names its own.

        Unless `set_epoch` is used, the loader is ahead of the trainer by the iterators that were made before the one
        that it trains on. Lightning always makes one, to test that the loader is iterable. Later calls give 0.
        """
        is_first, self._has_met_trainer = not self._has_met_trainer, True
        lead = self._iterators_made - 1 if self._ITER_USES_EPOCH else self._epochs_used
        return trainer_epoch + (0 if self._was_ever_chosen else lead) if is_first else 0

    def state(self) -> dict[str, Any]:
        epoch, position, check = self.reached
        is_finished = position == FINISHED
        return {
            "version": _VERSION,
            "dataset": self._dataset,
            "order": self._schedule.name,
            "seed": self.seed,
            "epoch": epoch + is_finished,
            "position": max(position, 0),
            "just_finished": is_finished,
            "check": check if position > 0 else "",
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        _check_form(state)
        self._check_dataset(state)
        if state["order"] != self._schedule.name:
            raise UsageError(
                f"the state's order is {state['order']}, but this loader's is {self._schedule.name}. "
                "Build the loader as it was, or call set_epoch instead of load_state_dict"
            )
        within = EpochPosition(state["epoch"], state["position"], state["check"])
        with self.lock:
            self._restore_schedule(state)
            self.seed, self._is_chosen, self._is_restored, self._untouched = state["seed"], False, True, None
            self.reached = self._next = EpochPosition(within.epoch - 1, FINISHED) if state["just_finished"] else within

    def snapshot(self) -> tuple[Any, ...]:
        """For a copy of the loader, whose next `iter()` must do what the original's would."""
        return self.reached, self._next, self._is_chosen, self._is_restored

    def adopt(self, snapshot: tuple[Any, ...]) -> None:
        self.reached, self._next, self._is_chosen, self._is_restored = snapshot

    def _check_dataset(self, state: Mapping[str, Any]) -> None:
        if state["dataset"] != self._dataset:
            raise UsageError(
                f"the state is from another dataset, of {state['dataset']}; {self._file} has {self._dataset}. "
                "To go on with new data, call set_epoch instead of load_state_dict"
            )

    def _restore_schedule(self, state: Mapping[str, Any]) -> None:
        """For a schedule whose epochs depend on more than the seed and their number."""

    def _make_lock(self) -> None:
        #: Held while the next epoch's start is changed, and from `prepare` to `begin`.
        self.lock = threading.RLock()

    def _start(self) -> EpochPosition:
        is_over = self._next.position == FINISHED and not self._is_chosen
        return EpochPosition(self._next.epoch + 1) if is_over else self._next


def _check_form(state: Any) -> None:
    advice = "Give load_state_dict what a Loader's state_dict() returned"
    if not isinstance(state, Mapping):
        raise UsageError(f"a state is a dict, not a {type(state).__name__}. {advice}")
    if state.get("version", _VERSION) != _VERSION:
        raise UsageError(f"the state has version {state['version']!r}, and this release reads {_VERSION}. {advice}")
    for name, kind in _STATE_TYPES.items():
        if type(state.get(name)) is not kind or (name in ("epoch", "position") and state[name] < 0):
            found = f"is {state[name]!r}" if name in state else "is missing"
            raise UsageError(f"the state's {name!r} {found}. {advice}")
