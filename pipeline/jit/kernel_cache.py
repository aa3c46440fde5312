"""The on-disk cache of compiled kernels.

numba's own cache watches only the file that defines a function, so it would run stale code after a
change to a helper, and its shared index file is not safe among the processes of one training run.
Here an entry is one file, named by the function's fingerprint, its argument types and the CPU.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize, sigutils
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from .fingerprint import NoFingerprintError, confirm, fingerprint
from .internals import Watcher

_log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size
_STALE_AFTER_SECONDS = 30 * 24 * 3600
#: The settings in `numba.config` that change the code that it generates.
_NUMBA_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "DEBUG_NRT")


class HelperWatcher(Watcher):
    """A helper is stored only as part of its callers, whose fingerprints must describe the code that it got."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def save_overload(self, signature: Any, result: Any) -> None:
        confirm(self._dispatcher)


class KernelCache(Watcher):
    """Loads and stores the machine code of one dispatcher."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # All that cached code needs; `context.refresh()` would import every lowering.
        if name := self._entry_name(signature, context):
            for folder in _folders():
                with contextlib.suppress(OSError):
                    entry = (folder / name).read_bytes()
                    # Damaged machine code would crash the interpreter; it is compiled again instead.
                    if hashlib.sha256(entry[_DIGEST_SIZE:]).digest() == entry[:_DIGEST_SIZE]:
                        return CompileResult._rebuild(context, *pickle.loads(entry[_DIGEST_SIZE:]))
            _announce_compiling()
        _log.debug("Compiling %s for %s", self._dispatcher.__name__, signature)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not confirm(self._dispatcher) or result.library.has_dynamic_globals or result.lifted:
            return
        if name := self._entry_name(signature, result.target_context):
            payload = serialize.dumps(result._reduce())
            for folder in _folders():
                with contextlib.suppress(OSError):
                    _write(folder / name, hashlib.sha256(payload).digest() + payload)
                    _remove_stale(folder, name.rpartition("-")[0])
                    return

    def _entry_name(self, signature: Any, context: Any) -> str | None:
        """All versions of a function's code share the name up to its last hyphen."""
        function = self._dispatcher.py_func
        settings = [repr(getattr(numba.config, name, None)) for name in _NUMBA_SETTINGS]
        versions = (numba.__version__, llvmlite.__version__, np.__version__, sys.implementation.cache_tag)
        place = (function.__module__, function.__qualname__, context.codegen().magic_tuple(), settings, versions)
        try:
            identity = fingerprint(place, sigutils.normalize_signature(signature))[:16]
            return f"{re.sub(r'[^A-Za-z0-9_]', '', function.__name__)[:64]}-{identity}-{fingerprint(self._dispatcher)}"
        except NoFingerprintError as reason:
            _log.debug("%s is not cached, because %s", function.__qualname__, reason)
            return None


def _folders() -> list[Path]:
    """Where entries are looked for, and the order in which writing them is tried."""
    if chosen := os.environ.get("STOKER_CACHE_DIR"):
        return [Path(chosen)]
    user = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__" / "kernels", Path(user) / "stoker"]


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.chmod(partial, 0o644)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _remove_stale(folder: Path, identity: str) -> None:
    """Delete this kernel's entries for older sources. Recent ones may serve another checkout."""
    for path in folder.glob(f"{identity}-*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_AFTER_SECONDS:
                path.unlink()


@functools.cache
def _announce_compiling() -> None:
    print("Stoker is compiling its kernels for this CPU. Later runs load them from a cache.", file=sys.stderr)
