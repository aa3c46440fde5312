"""The saved state of a loader whose dataset is a mixture. It fits any mixture that has all of the state's sources."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.read.storage import Storage
from .mix_schedule import Bookmark, EpochPlacement, MixSchedule
from .mix_stream import Cursor
from .progress import EpochPosition, Progress
from .schedule import FINISHED, RankSlice, RemainingBatches


class MixProgress(Progress):
    """Adds the entry "mixture" to the state, which holds the schedule's `Bookmark`."""

    _schedule: MixSchedule
    # Later epochs go on from an epoch's end, so the samples of one that no batch was taken from would be skipped.
    _ITER_USES_EPOCH = False

    def __init__(self, storage: Storage, schedule: MixSchedule, seed: int, rank_slice: RankSlice) -> None:
        super().__init__(storage, schedule, seed)
        self._classes, self._rank_slice = storage.description.classes or [], rank_slice

    def num_steps(self, rank_slice: RankSlice, epoch: int | None = None) -> int:
        reached = self.reached.epoch + (self.reached.position == FINISHED)
        return self._schedule.num_steps(rank_slice, self.seed, reached if epoch is None else epoch)

    def prepare(self, rank_slice: RankSlice, skip: int = 0) -> tuple[EpochPosition, RemainingBatches]:
        self._rank_slice = rank_slice
        return super().prepare(rank_slice, skip)

    def state(self) -> dict[str, Any]:
        with self.lock:
            state = super().state()
            bookmark = self._schedule.bookmark(self.seed, state["epoch"], state["position"], self._rank_slice)
        placement = bookmark.placement
        entry = {
            "sources": list(self._schedule.mixture.identities),
            "names": [source.name for source in self._schedule.mixture.sources],
            "classes": {"count": len(self._classes), "digest": _digest(self._classes)},
            "length": bookmark.length,
            "weights": bookmark.weights,
            "cursor": _cursor_to_json(bookmark.cursor),
            "stream_start": _cursor_to_json(placement.cursor),
            "origin": placement.origin,
            "cut": bookmark.cut,
            "base": placement.base,
            "backlog": _packed(placement.backlog),
            "held_back": _packed(bookmark.held_back),
        }
        return state | {"mixture": entry | {"check": _digest([entry, state["position"]])}}

    def snapshot(self) -> tuple[Any, ...]:
        return super().snapshot(), self._schedule.snapshot()

    def adopt(self, snapshot: tuple[Any, ...]) -> None:
        super().adopt(snapshot[0])
        self._schedule.start_from(*snapshot[1])

    def _check_dataset(self, state: Mapping[str, Any]) -> None:
        advice = "To start this mixture afresh, call set_epoch instead of load_state_dict"
        if "mixture" not in state:
            raise UsageError(
                f"the state is from a dataset of {state['dataset']}, which was not read as a mixture, as {self._file} "
                f"is. Only a run that began on a mixture, such as Mix({{source: 1}}), can gain sources. {advice}"
            )
        entry, identities = _checked_entry(state), set(self._schedule.mixture.identities)
        for number, identity in enumerate(entry["sources"]):
            if identity not in identities:
                raise UsageError(
                    f"the state is from another mixture: its source {number}, {entry['names'][number]}, of {identity}, "
                    f"is not in {self._file}. To stop drawing from a source, or to replace it with another subset or "
                    f"a newer file, keep it and give it the weight 0. {advice}"
                )
        count = entry["classes"]["count"]
        if _digest(self._classes[:count]) != entry["classes"]["digest"]:
            raise UsageError(
                f"the state's mixture numbered its {count} classes in another order than {self._file} does, so labels "
                "would change their meaning. List the sources in the order that they had, and new ones after them"
            )

    def _restore_schedule(self, state: Mapping[str, Any]) -> None:
        entry, identities = state["mixture"], self._schedule.mixture.identities
        place_of = {identity: place for place, identity in enumerate(identities)}
        places = np.array([place_of[identity] for identity in entry["sources"]], np.int64)
        start, cursor = (_cursor_from_json(entry[name]) for name in ("stream_start", "cursor"))
        bookmark = Bookmark(
            epoch=state["epoch"],
            position=state["position"],
            length=entry["length"],
            weights=entry["weights"],
            # A replaced column may sort samples into other buckets, so the rest of the epoch is then cut anew.
            cut=entry["cut"] if state["dataset"] == self._dataset else "",
            placement=EpochPlacement(start, entry["origin"], entry["base"], _unpacked(entry["backlog"])),
            held_back=_unpacked(entry["held_back"]),
            cursor=cursor.moved(places, len(identities)),
        )
        self._schedule.start_from(bookmark)


def _checked_entry(state: Mapping[str, Any]) -> dict[str, Any]:
    """The entry's numbers must agree with each other and with the position, so it is refused if any was changed."""
    try:
        entry = dict(state["mixture"])
        if entry.pop("check") == _digest([entry, state["position"]]):
            return entry
    except (KeyError, TypeError, ValueError):
        pass
    raise UsageError(
        "the state's 'mixture' or 'position' was changed after it was saved. "
        "Give load_state_dict what a Loader's state_dict() returned"
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _cursor_to_json(cursor: Cursor) -> dict[str, Any]:
    return {
        "drawn": cursor.drawn.tolist(),
        "num_waiting": _packed(cursor.num_waiting),
        "waiting": _packed(cursor.waiting),
    }


def _cursor_from_json(entry: Mapping[str, Any]) -> Cursor:
    return Cursor(np.array(entry["drawn"], np.int64), _unpacked(entry["num_waiting"]), _unpacked(entry["waiting"]))


def _packed(numbers: Array) -> str:
    """Numbers as text. They mostly rise by small steps, so the steps are stored, which take a few bits each."""
    return base64.b64encode(zlib.compress(np.diff(numbers, prepend=0).astype("<i8").tobytes())).decode()


def _unpacked(text: str) -> Array:
    return np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8"), dtype=np.int64)
