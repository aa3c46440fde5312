"""A contender's process: reads commands as lines of JSON, and answers each with one line."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .checks import EpochCheck, WrongOutputError
from .corpus import Corpus
from .machine import private_megabytes
from .roster import CONTENDERS, STOKER
from .workload import Epochs, Job, Recipe, UnsupportedError
from .workloads import all_workloads


class Commands:
    """Each public method is a command. `load` comes first."""

    def load(self, contender: str, workload: str, corpus: str, workers: int, variant: int) -> dict[str, Any]:
        import torch  # noqa: F401  (A training script has it already, so no contender is charged for it.)

        self._contender, chosen = CONTENDERS[contender], all_workloads(with_unlisted=True)[workload]
        self._runs_as = self._contender.runs_as or contender
        if not isinstance(chosen.recipe, Recipe) and self._runs_as not in chosen.recipe:
            raise UnsupportedError("the workload has no pipeline for it")
        start = time.perf_counter()
        self._module = importlib.import_module(f"{__package__}.contenders.{self._contender.module}")
        import_seconds = time.perf_counter() - start
        variants = (
            self._module.settings(chosen) if isinstance(chosen.recipe, Recipe) or self._runs_as == STOKER else [{}]
        )
        file = Path(corpus, self._module.file_name(chosen) if hasattr(self._module, "write") else "")
        self._job = Job(chosen, Corpus(Path(corpus)), file, workers, variants[variant])
        self._epochs: Epochs | None = None
        return {
            "import_seconds": import_seconds,
            "settings": variants[variant],
            "variants": len(variants),
            "prepared": file.exists(),
            "bytes": file.stat().st_size if file.is_file() else self._job.corpus.total_bytes(),
            "versions": _versions(["torch", *self._contender.packages]),
        }

    def prepare(self) -> dict[str, Any]:
        """Write the corpus in the contender's own format."""
        partial = self._job.file.with_name(f"partial-{self._job.file.name}")
        self._job.workload.writers.get(self._runs_as, self._module.write)(self._job, partial)
        partial.rename(self._job.file)
        os.sync()  # Otherwise the kernel writes it back during someone's turn.
        return {}

    def first_batch(self) -> dict[str, Any]:
        start = time.perf_counter()
        batches = iter(self._epoch())
        next(batches)
        return {"first_batch_seconds": time.perf_counter() - start}

    def survey(self) -> dict[str, Any]:
        """Run one untimed epoch, check it, and note the memory while it is in full flow."""
        check = EpochCheck(self._job.workload, self._job.corpus)
        readings, marks = [], [len(self._job.corpus) * share for share in (0.75, 0.5, 0.25)]
        start, first_batch_seconds = time.perf_counter(), None
        for batch in self._epoch():
            first_batch_seconds = first_batch_seconds or time.perf_counter() - start
            check.add(batch)
            if marks and check.count >= marks[-1]:
                marks.pop()
                readings.append(private_megabytes())
        check.finish()
        megabytes = max(filter(None, readings), default=None)
        sizes = {"sizes": len(check.sizes)} if self._job.workload.allows_size else {}
        return {"first_batch_seconds": first_batch_seconds, "megabytes": megabytes, **sizes}

    def time_epochs(self, seconds: float, beside_python: bool = False) -> dict[str, Any]:
        """Run whole epochs for at least `seconds`."""
        self._read_into_page_cache()
        count = 0
        with _python_loop() if beside_python else contextlib.nullcontext():
            start = time.perf_counter()
            while not count or time.perf_counter() - start < seconds:
                delivered = sum(len(batch[-1]) for batch in self._epoch())
                if delivered != len(self._job.corpus):
                    raise WrongOutputError(f"an epoch has {delivered} samples, not {len(self._job.corpus)}")
                count += delivered
            if self._job.settings.get("device") == "cuda":
                sys.modules["torch"].cuda.synchronize()
            return {"rate": count / (time.perf_counter() - start)}

    def time_writing(self, writer: str) -> dict[str, Any]:
        """Time the contender module's function of this name."""
        target = self._job.file.with_name(f"timed-{self._job.file.name}")
        try:
            start = time.perf_counter()
            getattr(self._module, writer)(self._job, target)
            return {"rate": len(self._job.corpus) / (time.perf_counter() - start), "bytes": target.stat().st_size}
        finally:
            target.unlink(missing_ok=True)

    def _read_into_page_cache(self) -> None:
        """Some virtual machines drop cached pages that have been idle while the other contenders ran."""
        own_file = [self._job.file] if self._job.file.is_file() else []
        for path in [*self._job.corpus.files, *own_file]:
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass

    def _epoch(self) -> Any:
        if self._epochs is None:
            recipe = self._job.workload.recipe
            build = self._module.build if isinstance(recipe, Recipe) else recipe[self._runs_as]
            self._epochs = build(self._job)
        return self._epochs()


@contextlib.contextmanager
def _python_loop() -> Iterator[None]:
    """A thread that gives the GIL up only when the interpreter takes it away."""
    running = True

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()


def _versions(packages: list[str]) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _failure(error: Exception) -> dict[str, str]:
    message = next(iter(str(error).strip().splitlines()), "")[:300]
    if isinstance(error, UnsupportedError):
        return {"status": "unsupported", "reason": message}
    if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
        return {"status": "missing", "reason": message}
    return {"status": "failed", "reason": f"{type(error).__name__}: {message}"}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints goes to the log, and not among the replies.
    commands = Commands()
    while line := sys.stdin.readline():
        name, arguments = json.loads(line)
        try:
            reply = getattr(commands, name)(**arguments)
        except Exception as error:
            traceback.print_exc()
            reply = _failure(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
