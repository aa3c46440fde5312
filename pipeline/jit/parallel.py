"""Compiling several kernels at once. numba compiles on one core, so other cores are used by other processes.

All processes go through the same list of jobs, and pass over those that another one has locked in the cache.
Nothing but the cache connects them. Whatever an assistant process fails to do, its parent does afterwards,
and the ranks of a node share the work in the same way.

The image kernel takes longer than all others together. Its helpers are cached one by one, so a large one can be a job
too, if its types are known before its caller is compiled (`kernels.early_routine`).
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ...dataset_format.common.errors import StokerError, UsageError
from ...dataset_format.common.threads import available_cores
from .fingerprint import reached_functions
from .internals import is_compiled
from .kernel_cache import try_lock

_log = logging.getLogger(__name__)

T = TypeVar("T")

#: An assistant takes over a second to start. This much bytecode takes about as long to compile.
_SIZE_WORTH_A_PROCESS = 4000
_MOST_ASSISTANTS = 7  # Each takes some 300 MB.
_PACKAGE = __name__.partition(".")[0]
_ASSISTANT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import assist; assist(sys.argv[1])"


class CompileJob(NamedTuple):
    function: Any
    signature: tuple[Any, ...]

    @property
    def cache(self) -> Any:
        return self.function.stoker_cache


_postponed: contextvars.ContextVar[list[CompileJob] | None] = contextvars.ContextVar("postponed", default=None)


def postpone(function: Any, signature: tuple[Any, ...]) -> bool:
    """Leave a kernel to the enclosing `compile_together`, if there is one and the cache lacks the kernel."""
    jobs, job = _postponed.get(), CompileJob(function, signature)
    if jobs is None or not _recipe(function) or not job.cache.is_missing(signature):
        return False
    if job not in jobs:
        jobs.append(job)
    return True


def compile_together(prepare: Callable[[], T]) -> T:
    """Call `prepare`, and then compile the kernels that it asked for. It must not run them: their address is 0."""
    jobs: list[CompileJob] = []
    token = _postponed.set(jobs)
    try:
        result = prepare()
    finally:
        _postponed.reset(token)
    try:
        _compile_all(jobs)
    except Exception:
        prepare()  # It meets the same error, and can name the step that caused it.
        raise
    return result


def _compile_all(jobs: list[CompileJob]) -> None:
    if not jobs:
        return
    helpers = dict.fromkeys(helper for job in jobs for helper in reached_functions(job.function))
    early = [CompileJob(helper, helper.stoker_types) for helper in helpers if hasattr(helper, "stoker_types")]
    jobs = [job for job in early if job.cache.is_missing(job.signature)] + sorted(jobs, key=_size, reverse=True)
    wanted = sum(_size(job) >= _SIZE_WORTH_A_PROCESS for job in jobs) - 1
    with contextlib.ExitStack() as cleanup:
        # Only one of a node's ranks starts assistants. Without locks they would repeat each other's work.
        if wanted > 0 and cleanup.enter_context(try_lock("assistants")):
            with contextlib.suppress(OSError, pickle.PicklingError):
                cleanup.enter_context(_assistants(jobs, min(wanted, available_cores() - 1, _MOST_ASSISTANTS)))
        _compile_unclaimed(jobs)
        for job in jobs:
            job.function.compile(job.signature)


def _size(job: CompileJob) -> int:
    """The bytes of bytecode that the job covers, as a measure of the time to compile it."""
    return sum(len(function.py_func.__code__.co_code) for function in reached_functions(job.function))


def _compile_unclaimed(jobs: Sequence[CompileJob]) -> None:
    for job in jobs:
        if job.cache.is_unclaimed(job.signature):
            job.function.compile(job.signature)


def finished_jobs() -> list[CompileJob]:
    """Those of Stoker's kernels that this process has compiled or loaded, largest first."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == _PACKAGE]
    kernels = dict.fromkeys(value for module in modules for value in vars(module).values() if is_compiled(value))
    entries = [entry for kernel in kernels for entry in getattr(kernel, "stoker_entries", {}).values()]
    functions = filter(_recipe, [*kernels, *entries])
    jobs = [CompileJob(function, signature) for function in functions for signature in function.signatures]
    return sorted(jobs, key=_size, reverse=True)


def compile_for_cpu(jobs: list[CompileJob], name: str, features: str) -> None:
    """Compile the jobs into the cache for another CPU. None of that code is run, so this CPU need not support it."""
    if os.name != "posix":
        raise UsageError("compiling for another CPU needs Linux or macOS")
    environment = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    with _assistants(jobs, min(available_cores(), _MOST_ASSISTANTS), environment, shows_errors=True) as processes:
        if not processes or any(process.wait() for process in processes):
            raise StokerError(f"compiling for {name} failed. Was it described with the same version of numba?")


@contextlib.contextmanager
def _assistants(
    jobs: Sequence[CompileJob], count: int, environment: Mapping[str, str] | None = None, shows_errors: bool = False
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Start processes that compile the jobs into the cache. Those still running are killed when the block ends."""
    processes: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as cleanup:
        if count > 0 and sys.executable and not getattr(sys, "frozen", False):
            # The jobs go through a file, since writing to a pipe would wait for the process to start.
            file = cleanup.enter_context(tempfile.TemporaryFile())
            _JobPickler(file).dump(list(jobs))
            file.flush()
            _log.debug("Starting %d processes to compile %d kernels", count, len(jobs))
            command = [sys.executable, "-c", _ASSISTANT, str(file.fileno()), *map(str, sys.path)]
            for _ in range(count):
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=None if shows_errors or _log.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
                    pass_fds=[file.fileno()],
                    env={**os.environ, **(environment or {})},
                )
                processes.append(cleanup.enter_context(process))
                cleanup.callback(process.kill)
        yield processes


def assist(descriptor: str) -> None:
    """The main function of an assistant process."""

    def end_with_parent() -> None:
        os.read(0, 1)  # The parent writes nothing, so this returns only when its end of the pipe is closed.
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    file = int(descriptor)
    _compile_unclaimed(pickle.loads(os.pread(file, os.fstat(file).st_size, 0)))
    os._exit(0)  # Freeing all that numba made would take a second.


class _JobPickler(pickle.Pickler):
    """numba would pickle a kernel's bytecode, and the copy would have no cache."""

    def reducer_override(self, value: Any) -> Any:
        return (not isinstance(value, type) and _recipe(value)) or NotImplemented


def _recipe(function: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """A call that gives another process the same kernel. Users' functions have none."""
    if not (hasattr(function, "is_stoker_kernel") or hasattr(function, "stoker_types")):
        return None
    if hasattr(function, "stoker_recipe"):
        return function.stoker_recipe if _recipe(function.stoker_recipe[1][0]) else None
    is_importable = getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function
    return (pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)) if is_importable else None
