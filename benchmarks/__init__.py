"""Stoker beside other loaders. `docs/benchmarks.md` gives the commands and the method.

The contenders' processes import this package in the peers' environments, which lack Stoker. So what
they share (`workload`, `workloads`, `corpus`, `checks`, `worker`) needs only NumPy and Pillow.
"""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
