"""One run's options, and the starting of contenders under them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import REPOSITORY, corpus
from .process import ContenderError, ContenderProcess
from .roster import CONTENDERS
from .workload import Workload


@dataclass
class Bench:
    photos: list[Path]
    work: Path
    peers_folder: Path
    peers: list[str]
    cores: int
    rounds: int
    scale: float
    turn_seconds: float
    tune: bool
    #: The packages of each contender that has started.
    versions: dict[str, dict[str, str]] = field(default_factory=dict)

    def corpus(self, workload: Workload) -> corpus.Corpus:
        samples = max(1, round(workload.images.samples * self.scale))
        return corpus.prepare(workload.images, self.photos, samples, self.work / "data")

    @contextlib.contextmanager
    def start(
        self,
        contender: str,
        workload: Workload,
        *,
        workers: int | None = None,
        variant: int = 0,
        compile_cache: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Iterator[tuple[ContenderProcess, dict[str, Any]]]:
        """A fresh process with its library imported and its file written, and its answer to `load`."""
        python = CONTENDERS[contender].python(self.peers_folder)
        if python is None:
            raise ContenderError("missing", "not installed; run `python -m benchmarks.setup_peers`")
        try:
            folder = self.corpus(workload).folder
        except corpus.CorpusError as error:
            raise ContenderError("failed", str(error)) from error
        job = {"contender": contender, "workload": workload.name, "corpus": str(folder), "variant": variant}
        log = self.work / "logs" / f"{workload.name}-{contender}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        # A process that wrote the file is not measured: writing leaves imports and memory behind.
        while True:
            variables = {**self._environment(python, compile_cache), **(environment or {})}
            with contextlib.closing(ContenderProcess(python, variables, log)) as process:
                loaded = process.call("load", **job, workers=workers or self.cores)
                self.versions[contender] = loaded.pop("versions")
                if loaded.pop("prepared"):
                    yield process, loaded
                    return
                process.call("prepare")

    def _environment(self, python: Path, compile_cache: Path | None) -> dict[str, str]:
        inherited = os.environ.get("PYTHONPATH", "") if python == Path(sys.executable) else ""
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [inherited, str(REPOSITORY)])),
            "STOKER_CACHE_DIR": str(compile_cache or os.environ.get("STOKER_CACHE_DIR") or self.work / "compile-cache"),
        }


def say(message: str) -> None:
    """Progress goes to stderr, which leaves stdout to the tables."""
    print(message, file=sys.stderr, flush=True)
