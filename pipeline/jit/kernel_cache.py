"""The on-disk cache of compiled functions: machine code for kernels, and LLVM IR for their helpers.

numba's own cache watches only the file that defines a function, so it would run stale code after a
change to a helper, and its shared index file is not safe among the processes of one training run.
Here an entry is one file, named by the function's fingerprint, its argument types and the CPU.

A process holds a lock on an entry while it compiles it. Others that need the entry wait, and then load it.
The locks only save work: where they fail, each process compiles for itself.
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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import llvmlite
import numba
import numpy as np

from . import internals
from .fingerprint import NoFingerprintError, confirm, fingerprint

_log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"\w*-[0-9a-f]{32}\.kernel(\.\w+)?")
_MOST_BYTES = 1 << 30
#: The settings in `numba.config` that change the code that it generates.
_NUMBA_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "DEBUG_NRT")
#: Compiling makes millions of objects. At Python's usual threshold, collecting them takes 7% of the time.
_COLLECTION_THRESHOLD = 50_000
#: After so long a wait for one entry, its compiler may have been suspended. This process then stops waiting for others.
_LONGEST_WAIT_SECONDS = 120.0
_POLL_SECONDS = 0.02
_has_waited_too_long = False


class KernelCache(internals.NullCache):  # type: ignore[misc]
    """Loads and stores the code of one compiled function. numba calls the methods that end in `_overload`."""

    #: For each compilation in progress, outermost first, what must be undone when it ends. numba's lock guards these.
    _in_progress: ClassVar[list[contextlib.ExitStack]] = []
    _confirmed: ClassVar[set[Any]] = set()

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        dispatcher.stoker_cache = self
        internals.attach_cache(dispatcher, self)

    def compile(self, compile_or_load: Callable[[Any], Any], signature: Any) -> Any:
        with internals.global_compiler_lock, contextlib.ExitStack() as cleanup:
            if not self._in_progress:
                cleanup.callback(self._confirmed.clear)
            self._in_progress.append(cleanup)
            cleanup.callback(self._in_progress.pop)
            return compile_or_load(signature)

    def load_overload(self, signature: Any, context: Any) -> Any:
        cleanup = self._in_progress[-1]
        if name := self._entry_name(signature):
            if entry := _read(name) or _lock_or_read(name, cleanup):
                return internals.restore(context, *pickle.loads(entry))
            _announce_compiling()
        _log.debug("Compiling %s for %s", self._dispatcher.__name__, signature)
        cleanup.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(gc.get_threshold()[0] and _COLLECTION_THRESHOLD)
        return None

    def is_missing(self, signature: Any) -> bool:
        """Whether the function can have an entry for this signature, and has none."""
        name = self._entry_name(signature)
        return name is not None and not any(os.path.exists(folder / name) for folder in _folders())

    def is_unclaimed(self, signature: Any) -> bool:
        """Whether the entry is missing, and no other process is compiling it."""
        with try_lock(str(self._entry_name(signature))) as is_locked:
            return is_locked is not False and self.is_missing(signature)

    def save_overload(self, signature: Any, result: Any) -> None:
        name = confirm(self._dispatcher, self._confirmed) and self._entry_name(signature)
        if name and (entry := internals.serialise(result)):
            for folder in _folders():
                with contextlib.suppress(OSError):
                    _write(folder / name, hashlib.sha256(entry).digest() + entry)
                    with contextlib.suppress(OSError):  # Another process may remove a file meanwhile.
                        _trim(folder)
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


def _lock_or_read(name: str, cleanup: contextlib.ExitStack) -> bytes | None:
    """Wait for the entry's lock, and leave it to `cleanup`. Returns the entry if it has been written meanwhile."""
    global _has_waited_too_long
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while True:
        with contextlib.ExitStack() as attempt:
            if attempt.enter_context(try_lock(name)) is not False or _has_waited_too_long:
                cleanup.push(attempt.pop_all())
                return _read(name)
        _has_waited_too_long = time.monotonic() > deadline
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def try_lock(name: str) -> Iterator[bool | None]:
    """Lock a name in the cache, until the block is left or the process ends in any way.

    It gives True on success, False if another process holds the lock, and None where there can be no locks.
    """
    with contextlib.ExitStack() as cleanup:
        outcome = None
        for folder in _folders():
            try:
                import fcntl

                folder.mkdir(parents=True, exist_ok=True)
                file = cleanup.enter_context(open(folder / f"{name}.lock", "ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                outcome = False
            except (ImportError, OSError):
                continue
            else:
                # A holder removes the file before it lets go. A lock on the removed file would exclude nobody.
                if outcome := os.fstat(file.fileno()).st_nlink > 0:
                    cleanup.callback(_remove, file.name)
            break
        yield outcome


def _remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _read(name: str) -> bytes | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            entry = (folder / name).read_bytes()
            # Damaged machine code would crash the interpreter; it is compiled again instead.
            if hashlib.sha256(entry[_DIGEST_SIZE:]).digest() == entry[:_DIGEST_SIZE]:
                return entry[_DIGEST_SIZE:]
    return None


def writable_folder() -> Path | None:
    """The folder to which new entries go."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _folders() -> list[Path]:
    """Where entries are looked for, and the order in which writing them is tried."""
    if chosen := os.environ.get("STOKER_CACHE_DIR"):
        return [Path(chosen)]
    user = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__" / "kernels", Path(user) / "stoker"]


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.chmod(partial, 0o644)
        os.replace(partial, path)
    finally:
        _remove(partial)


@functools.cache
def _trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, if the cache is too large. A process does this once."""
    files = [file for file in os.scandir(folder) if _ENTRY_NAME.fullmatch(file.name)]
    total = 0
    for file in sorted(files, key=lambda file: -file.stat().st_atime):
        if (total := total + file.stat().st_size) > _MOST_BYTES:
            _remove(file.path)


@functools.cache
def _announce_compiling() -> None:
    print("Stoker is compiling its kernels for this CPU. Later runs load them from a cache.", file=sys.stderr)
