"""A loader's threads."""

from __future__ import annotations

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

from .runners import Runners
from .workers import Workers


class Engine:
    """Threads that last from a loader's first epoch until it is collected.

    A *runner* takes one batch through its stages and mostly waits. *Workers* run compiled per-sample
    steps. *Interpreters* run per-sample steps that need Python, and start only when one does.
    """

    def __init__(self, num_workers: int, batches_in_flight: int) -> None:
        self.process = os.getpid()
        self.num_workers = num_workers
        self.workers = Workers(num_workers, batches_in_flight)
        self.runners = Runners(batches_in_flight)  # After the workers, so that at exit they are stopped first.
        self.interpreters = ThreadPoolExecutor(num_workers, "stoker-interpreter")
        self.tickets = itertools.count()
