"""Stoker on files that keep their sources byte for byte, with the codec `auto`."""

from __future__ import annotations

from ..workload import Settings, UnsupportedError, Workload
from .stoker_loader import build, write

__all__ = ["build", "file_name", "settings", "write"]


def settings(workload: Workload) -> list[Settings]:
    if workload.images.is_raw:
        raise UnsupportedError("the workload stores raw pixels")
    return [{"codec": "auto"}]


def file_name(workload: Workload) -> str:
    return "auto.stoker"
