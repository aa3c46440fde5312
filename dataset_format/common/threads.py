"""Python waits for a loader's threads at exit, so they must not wait for data that nobody will use.

How many cores this process may really use.

Results that threads share.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from .errors import StokerError, UsageError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def worker_count(requested: int | None) -> int:
    """The number of workers for a `num_workers` argument: one a core, unless it names a number."""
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
    """The processes of a job that share this machine, as torchrun announces them."""
    announced = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(announced), 1) if announced.isdecimal() else 1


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
        with contextlib.suppress(OSError, ValueError):  # "max" is no quota.
            quota, period = (_CGROUP_ROOT / group / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with contextlib.suppress(OSError, ValueError):  # Version 1, where -1 is no quota.
            folder = _CGROUP_ROOT / "cpu" / group
            quotas.append(
                int((folder / "cpu.cfs_quota_us").read_text()) / int((folder / "cpu.cfs_period_us").read_text())
            )
    return [quota for quota in quotas if quota > 0]


T = TypeVar("T")


@dataclass
class _Entry(Generic[T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: list[T] = field(default_factory=list)
    error: Exception | None = None


class Memo(Generic[T]):
    """Keeps the results that were used last. Threads that want the same one wait for the first to compute it.

    Those that waited also share its error, or each in turn would wait as long for a server that does not answer.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._start_afresh()

    def get(self, key: Hashable, compute: Callable[[], T], keeps: Callable[[T], bool] = lambda _: True) -> T:
        if self._process != os.getpid():  # A lock that was held at the fork would never be released.
            self._start_afresh()
        lock, entries = self._table
        with lock:
            if (entry := entries.get(key)) is None or entry.error is not None:
                entry = entries[key] = _Entry()
            entries.move_to_end(key)
            if len(entries) > self._most:
                entries.popitem(last=False)
        with entry.lock:
            if entry.error is not None:
                raise entry.error
            if entry.result:
                return entry.result[0]
            try:
                computed = compute()
            except Exception as error:
                entry.error = error
                raise
            if keeps(computed):
                entry.result.append(computed)
            return computed

    def clear(self) -> None:
        """Forget all results. A thread that is using or computing one keeps it until it is done."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        # One attribute, so that no thread pairs the old lock with the new entries.
        self._table = threading.Lock(), OrderedDict[Hashable, _Entry[T]]()
        self._process = os.getpid()


def give_up_at_exit() -> None:
    """Only on Stoker's own threads: a user's thread or `atexit` handler may still have work to finish."""
    if getattr(threading, "_SHUTTING_DOWN", False) and threading.current_thread().name.startswith("stoker-"):
        raise StokerError("Python is exiting")
