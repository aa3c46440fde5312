"""Running the fuzzer from a test. It needs its own process, since it turns bounds checks on before kernels compile."""

import subprocess
import sys
from pathlib import Path


def fuzz_counts(*arguments):
    """Run the fuzzer, which must find nothing. Returns how many cases each target decoded, and how many it refused."""
    command = [sys.executable, "-m", "fuzz", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [int(line.split()[-1]) for line in done.stdout.splitlines()]
