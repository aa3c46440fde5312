"""Each module here defines one `WORKLOAD`, and is found by being here. `UNLISTED` has those of measurements."""

from __future__ import annotations

import importlib
import pkgutil

from ..workload import Workload


def all_workloads(with_unlisted: bool = False) -> dict[str, Workload]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    workloads = sorted((module.WORKLOAD for module in modules), key=lambda workload: workload.position)
    workloads += [extra for module in modules if with_unlisted for extra in getattr(module, "UNLISTED", ())]
    return {workload.name: workload for workload in workloads}
