"""The harness's handle on a contender's process."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_TIMEOUT_SECONDS = 600


class ContenderError(Exception):
    """A contender gave no figure. `status` is "missing", "unsupported" or "failed"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(f"{status}: {reason}")
        self.status, self.reason = status, reason


class ContenderProcess:
    """A `worker` that runs only inside `call`.

    Between calls it is stopped, with its children: it can neither take a core from the contender whose
    turn it is, nor prefetch while its own clock stands still.
    """

    def __init__(self, python: Path, environment: Mapping[str, str], log: Path, module: str = "worker") -> None:
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                [python, "-m", f"{__package__}.{module}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                bufsize=0,
                process_group=0,
            )

    def call(self, command: str, **arguments: Any) -> dict[str, Any]:
        assert self._process.stdin is not None
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # Reading the reply reports the death.
            self._process.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
        reply = self._read_reply()
        self._signal(signal.SIGSTOP)
        if "status" in reply:
            raise ContenderError(reply["status"], reply["reason"])
        return reply

    def close(self) -> None:
        if self._process.returncode is None:
            self._signal(signal.SIGKILL)
        with self._process:  # Closes the pipes, and waits.
            pass

    def _read_reply(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        # A dead worker's children keep the pipe open, so its death is also polled for.
        while not select.select([self._process.stdout], [], [], 1.0)[0] and self._process.poll() is None:
            if time.monotonic() > deadline:
                raise ContenderError("failed", f"no answer in {_TIMEOUT_SECONDS} s")
        if self._process.returncode is None and (line := self._process.stdout.readline()):
            return dict(json.loads(line))
        self._signal(signal.SIGKILL)
        raise ContenderError("failed", f"its process ended with code {self._process.wait()}")

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
