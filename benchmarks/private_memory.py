"""The memory that a contender's processes own."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def private_megabytes() -> float | None:
    """Anonymous and shared memory of this process group, each page counted once; None without Linux's `/proc`.

    Mapped files are left out, since the kernel can drop their pages.
    """
    kilobytes = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # A process may end meanwhile.
            if os.getpgid(int(process.name)) == os.getpgrp():
                lines = (process / "smaps_rollup").read_text().splitlines()
                kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
    return kilobytes * 1024 / 1e6 or None
