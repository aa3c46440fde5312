"""Python waits for a loader's threads at exit, so they must not wait for data that nobody will use."""

from __future__ import annotations

import threading

from .errors import StokerError


def give_up_at_exit() -> None:
    """Only on Stoker's own threads: a user's thread or `atexit` handler may still have work to finish."""
    if getattr(threading, "_SHUTTING_DOWN", False) and threading.current_thread().name.startswith("stoker-"):
        raise StokerError("Python is exiting")
