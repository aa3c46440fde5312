"""How many cores this process may really use."""

from __future__ import annotations

import contextlib
import math
import operator
import os
from pathlib import Path

from .errors import UsageError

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
