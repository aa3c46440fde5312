"""The on-disk cache of compiled kernels.

numba's own cache watches only the file that defines a function, so it would run stale code after a
change to a helper, and its shared index file is not safe among the processes of one training run.
Here an entry is one file, named by a digest of every source that the kernel can reach.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
import time
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from ..simd.target import CHECK_BOUNDS

_RELATIVE_IMPORT = re.compile(rb"^from (\.[\w.]*) import", re.MULTILINE)
_DIGEST_SIZE = hashlib.sha256().digest_size
_STALE_AFTER_SECONDS = 24 * 3600


class KernelCache:
    """Stands in for a dispatcher's cache. `modules` are those whose code the kernel is made from."""

    def __init__(self, name: str, modules: tuple[str, ...], variant: str = "") -> None:
        self._name, self._modules, self._variant = name, modules, variant

    @property
    def cache_path(self) -> str:
        return str(_folders()[0])

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # All that cached code needs; `context.refresh()` would import every lowering.
        name = "-".join(self._name_parts(signature, context))
        for folder in _folders():
            with contextlib.suppress(OSError):
                entry = (folder / name).read_bytes()
                # Damaged machine code would crash the interpreter; it is compiled again instead.
                if hashlib.sha256(entry[_DIGEST_SIZE:]).digest() == entry[:_DIGEST_SIZE]:
                    return CompileResult._rebuild(context, *pickle.loads(entry[_DIGEST_SIZE:]))
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            return
        payload = serialize.dumps(result._reduce())
        identity, sources = self._name_parts(signature, result.target_context)
        for folder in _folders():
            with contextlib.suppress(OSError):
                _write(folder / f"{identity}-{sources}", hashlib.sha256(payload).digest() + payload)
                _remove_stale(folder, identity)
                return

    def flush(self) -> None:
        """Nothing is ever stale under its own name."""

    def _name_parts(self, signature: Any, context: Any) -> tuple[str, str]:
        settings = (CHECK_BOUNDS, numba.config.BOUNDSCHECK, int(numba.config.OPT))
        versions = (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag)
        identity = (self._modules, self._variant, str(signature), context.codegen().magic_tuple(), settings, versions)
        sources = [_source(name)[0] for name in sorted(_reachable((*self._modules, "stoker.pipeline.jit.kernels")))]
        return f"{self._name}-{short_digest(repr(identity))}", short_digest(repr(sources))


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _folders() -> list[Path]:
    """Where entries are looked for, and the order in which writing them is tried."""
    if chosen := os.environ.get("STOKER_CACHE_DIR"):
        return [Path(chosen)]
    user = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__" / "kernels", Path(user) / "stoker"]


def _reachable(modules: tuple[str, ...]) -> set[str]:
    found, waiting = set(), list(modules)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += _source(name)[1]
    return found


@functools.cache
def _source(module_name: str) -> tuple[str, list[str]]:
    """A loaded module's digest, and the modules that it imports by relative name at its top level."""
    module = sys.modules[module_name]
    text = Path(str(module.__file__)).read_bytes()
    imports = [resolve_name(name.decode(), module.__package__) for name in _RELATIVE_IMPORT.findall(text)]
    return hashlib.sha256(text).hexdigest(), imports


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
