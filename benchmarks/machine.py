"""What the system tells about a run: its hardware, and the memory that a contender's processes own."""

from __future__ import annotations

import contextlib
import os
import platform
from pathlib import Path
from typing import Any

_VECTOR_EXTENSIONS = ("avx2", "avx512bw", "asimd", "sve")


def describe_machine(cores: int) -> dict[str, Any]:
    details: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            details.setdefault(name.strip(), value.strip())
    flags = details.get("flags", details.get("Features", "")).split()
    return {
        "processor": details.get("model name") or platform.processor() or platform.machine(),
        "processor_family": details.get("cpu family"),
        "vector_extensions": [name for name in _VECTOR_EXTENSIONS if name in flags],
        "cores": cores,
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "load_at_start": round(os.getloadavg()[0], 2),
    }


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
