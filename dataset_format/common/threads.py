"""Working with threads: how many cores there are for them, results that they share, and stopping them at exit."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from .errors import StokerError, UsageError

T = TypeVar("T")

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def worker_count(requested: int | None) -> int:
    """The number of workers for a `num_workers` argument: one for each core, unless it gives a number."""
    if requested is None:
        return available_cores()
    try:
        count = operator.index(requested)
    except TypeError:
        raise UsageError(f"num_workers must be a whole number, or -1 for one a core; got {requested!r}") from None
    return available_cores() if count < 0 else max(count, 1)


def available_cores() -> int:
    """The cores of the affinity mask, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *(math.ceil(quota) for quota in _cgroup_quotas())]))


def ranks_on_node() -> int:
    """How many processes of the job run on this machine, if the launcher (torchrun, Open MPI, MPICH, Slurm) says so."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"):
        if count := re.match("[0-9]+", os.environ.get(name, "")):  # Slurm writes 8(x2) for eight on each of two nodes.
            return max(int(count[0]), 1)
    return 1


def _cgroup_quotas() -> list[float]:
    """The quotas, in cores, of this process's control group and of those above it."""
    groups = [Path()]
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups += [Path(name.lstrip("/")), *Path(name.lstrip("/")).parents]
    quotas = []
    for group in set(groups):
        with contextlib.suppress(OSError, ValueError):  # Without a quota, the file says "max".
            quota, period = (_CGROUP_ROOT / group / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with contextlib.suppress(OSError, ValueError):  # Control groups version 1, where -1 means no quota.
            folder = _CGROUP_ROOT / "cpu" / group
            quotas.append(
                int((folder / "cpu.cfs_quota_us").read_text()) / int((folder / "cpu.cfs_period_us").read_text())
            )
    return [quota for quota in quotas if quota > 0]


def renew_after_fork(owner: T, renew: Callable[[T], object]) -> None:
    """Have `renew(owner)` called in each forked child, before any other code of the child runs.

    A child has only the thread that forked, so a lock that another thread held would never be released. `renew`
    should replace such locks. It must not refer to `owner` itself, which it would keep alive.
    """
    key = id(owner), renew
    _renewals[key] = weakref.ref(owner, partial(_renewals.pop, key))


def _renew_all() -> None:
    for (_, renew), reference in _renewals.copy().items():
        if (owner := reference()) is not None:
            renew(owner)


_renewals: dict[tuple[int, Callable[[Any], object]], Any] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)


@dataclass
class _Entry(Generic[T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: list[T] = field(default_factory=list)
    error: Exception | None = None


class Memo(Generic[T]):
    """A cache of the `most` results that were used last. Unlike `functools.lru_cache`, it computes each only once.

    Threads that ask for a result while it is being computed wait for it. If that computation fails, its error may
    be older than their question: the server may have come back since. So they share one more computation, and all
    get its error if it fails too. One computation each would have them wait in turn for a server that does not answer.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self.clear()
        renew_after_fork(self, Memo.clear)

    def get(self, key: Hashable, compute: Callable[[], T], keeps: Callable[[T], bool] = lambda _: True) -> T:
        """The result for `key`. A new one is remembered only if `keeps(result)` is true."""
        for _ in range(2):
            entry = self._entry(key)
            with entry.lock:
                if entry.result:
                    return entry.result[0]
                if (failure := entry.error) is not None:
                    continue
                try:
                    computed = compute()
                except Exception as error:
                    entry.error = error
                    raise
                if keeps(computed):
                    entry.result.append(computed)
                return computed
        assert failure is not None
        raise failure

    def _entry(self, key: Hashable) -> _Entry[T]:
        """The entry for `key`, marked as used last. One that has failed is replaced."""
        lock, entries = self._table
        with lock:
            if (entry := entries.get(key)) is None or entry.error is not None:
                entry = entries[key] = _Entry()
            entries.move_to_end(key)
            if len(entries) > self._most:
                entries.popitem(last=False)
        return entry

    def clear(self) -> None:
        """Forget all results. A thread that is using or computing one keeps it until it is done."""
        # One attribute, so that no thread pairs the old lock with the new entries.
        self._table: tuple[threading.Lock, OrderedDict[Hashable, _Entry[T]]] = threading.Lock(), OrderedDict()


def give_up_at_exit() -> None:
    """Raise an error if Python is exiting, since it would wait for this thread to read data that nobody will use.

    This applies only on Stoker's own threads. A user's thread or `atexit` handler may still have work to finish.
    """
    if getattr(threading, "_SHUTTING_DOWN", False) and threading.current_thread().name.startswith("stoker-"):
        raise StokerError("Python is exiting")
