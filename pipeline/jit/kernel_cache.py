"""The on-disk cache of compiled functions: machine code for kernels, and LLVM IR for their helpers.

numba's own cache watches only the file that defines a function, so it would run stale code after a
change to a helper, and its shared index file is not safe among the processes of one training run.
Here an entry is one file, named by the function's fingerprint, its argument types and the CPU.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import logging
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

from . import internals
from .fingerprint import NoFingerprintError, confirm, fingerprint

_log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"\w*-[0-9a-f]{32}\.kernel")
_UNUSED_AFTER_SECONDS = 30 * 24 * 3600
#: The settings in `numba.config` that change the code that it generates.
_NUMBA_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "DEBUG_NRT")
#: Compiling makes millions of objects. At Python's usual threshold, collecting them takes 7% of the time.
_COLLECTION_THRESHOLD = 50_000


class KernelCache(internals.NullCache):  # type: ignore[misc]
    """Loads and stores the code of one compiled function. numba calls the methods that end in `_overload`."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        internals.attach_cache(dispatcher, self)

    def compile(self, compile_or_load: Callable[[Any], Any], signature: Any) -> Any:
        with internals.global_compiler_lock:
            thresholds = gc.get_threshold()
            try:
                gc.set_threshold(thresholds[0] and _COLLECTION_THRESHOLD)
                return compile_or_load(signature)
            finally:
                gc.set_threshold(*thresholds)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if name := self._entry_name(signature):
            if entry := _read(name):
                return internals.restore(context, *pickle.loads(entry))
            _announce_compiling()
        _log.debug("Compiling %s for %s", self._dispatcher.__name__, signature)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        name = confirm(self._dispatcher) and self._entry_name(signature)
        if name and (entry := internals.serialise(result)):
            for folder in _folders():
                with contextlib.suppress(OSError):
                    _write(folder / name, hashlib.sha256(entry).digest() + entry)
                    _remove_unused(folder)
                    return

    def _entry_name(self, signature: Any) -> str | None:
        name = self._dispatcher.__name__
        settings = [repr(getattr(numba.config, setting, None)) for setting in _NUMBA_SETTINGS]
        versions = (numba.__version__, llvmlite.__version__, np.__version__, sys.implementation.cache_tag)
        try:
            key = fingerprint(
                self._dispatcher, internals.argument_types(signature), internals.target_cpu(), settings, versions
            )
        except NoFingerprintError as reason:
            _log.debug("%s is not cached, because %s", name, reason)
            return None
        return f"{re.sub(r'[^A-Za-z0-9_]', '', name)[:64]}-{key}.kernel"


def _read(name: str) -> bytes | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            entry = (folder / name).read_bytes()
            # Damaged machine code would crash the interpreter; it is compiled again instead.
            if hashlib.sha256(entry[_DIGEST_SIZE:]).digest() == entry[:_DIGEST_SIZE]:
                return entry[_DIGEST_SIZE:]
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


@functools.cache
def _remove_unused(folder: Path) -> None:
    """Delete entries that have not been read for long. A process does this once, when it first writes one."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _ENTRY_NAME.fullmatch(path.name) and time.time() - path.stat().st_atime > _UNUSED_AFTER_SECONDS:
                path.unlink()


@functools.cache
def _announce_compiling() -> None:
    print("Stoker is compiling its kernels for this CPU. Later runs load them from a cache.", file=sys.stderr)
