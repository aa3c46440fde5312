"""The progress bar that writers and commands show."""

from __future__ import annotations

import threading
from typing import Any


def progress_bar(label: str, total: int | None, enabled: bool = True, unit: str = " samples") -> Any:
    """A tqdm bar on standard error, drawn at once."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's monitor thread would outlive the bar, and make forking workers unsafe.

    Bar.set_lock(threading.RLock())  # If a fork came while tqdm's global lock was held, the child would wait for ever.
    return Bar(desc=label, total=total, unit=unit, disable=not enabled, miniters=1, dynamic_ncols=True)
