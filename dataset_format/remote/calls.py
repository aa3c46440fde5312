"""Calls to a remote file system: each has a time limit and a few attempts, and no error shows a credential."""

from __future__ import annotations

import contextlib
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ..common.errors import StokerError, UsageError, describe_exception
from ..common.threads import give_up_at_exit
from ..files.locations import credentials_in, public_name, without_credentials

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
_EXIT_CHECK_SECONDS = 0.5
# A transfer that has taken the time limit gets as long again for each of these.
_BYTES_PER_TIME_LIMIT = 16 << 20
_SECRET_NAME = re.compile("key|secret|token|pass|auth|credential|signature|connection_string|username|headers", re.I)
_LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, ImportError, TypeError)

_running_call = threading.local()


class RemoteError(StokerError):
    """A remote file system did not do what was asked."""

    #: The type of the error that it gave.
    kind: type[BaseException] = Exception


class Caller:
    def __init__(self, storage_options: Mapping[str, Any]) -> None:
        self._options = storage_options
        self._seconds = _setting("STOKER_REMOTE_TIMEOUT", float, 30)
        self.attempts = _setting("STOKER_REMOTE_ATTEMPTS", int, 5)
        self._random = random.Random()  # The global generator is the user's.

    def call(self, action: str, url: str, function: Callable[[], T], size: int = 0, retries: bool = True) -> T:
        """`size` is the number of bytes that move. `action` is a verb for errors."""
        seconds = self._seconds * (1 + size / _BYTES_PER_TIME_LIMIT)
        for attempt in range(1, self.attempts + 1):
            results, errors = _within(seconds, function)
            if results:
                return results[0]
            error = errors[0] if errors else TimeoutError(f"no reply in {seconds:.3g} s")
            if isinstance(error, StokerError):
                raise error
            if not retries or isinstance(error, _LASTING_ERRORS) or attempt == self.attempts:
                break
            time.sleep(min(_FIRST_PAUSE_SECONDS * 3 ** (attempt - 1), _LONGEST_PAUSE_SECONDS) * self._random.random())
        # The original is not chained, since its text and those of its causes may hold credentials.
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else self._redact(error, url)
        if attempt > 1:
            cause += f" ({attempt} attempts; STOKER_REMOTE_ATTEMPTS and STOKER_REMOTE_TIMEOUT set the limits)"
        failure = RemoteError(f"cannot {action} {public_name(url)}: {cause}. Check the URL and storage_options")
        failure.kind = type(error)
        raise failure

    def _redact(self, error: BaseException, url: str) -> str:
        cloud = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "FSSPEC_"))}
        text = without_credentials(describe_exception(error))
        for secret in sorted({*credentials_in(url), *_secrets(self._options), *_secrets(cloud)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text


def is_s3fs(system: Any) -> bool:
    """False for a subclass, which may work in its own way."""
    return type(system) is getattr(sys.modules.get("s3fs"), "S3FileSystem", None)


def cancellation(system: Any) -> dict[str, float]:
    """Within a call: arguments that end a request just after the call is given up. s3fs would repeat it for minutes."""
    return {"timeout": max(_running_call.deadline - time.monotonic(), 0) + 1} if is_s3fs(system) else {}


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _secrets(member, is_secret or _SECRET_NAME.search(str(name)) is not None)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets(member, is_secret)
    elif isinstance(value, str):
        yield from [value] if is_secret else credentials_in(value)


def _within(seconds: float, function: Callable[[], T]) -> tuple[list[T], list[BaseException]]:
    """The result, the error or neither. Not every file system has time limits, and only a thread can be left behind."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        _running_call.deadline = deadline
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    give_up_at_exit()
    thread, deadline = threading.Thread(target=run, name="stoker-request", daemon=True), time.monotonic() + seconds
    thread.start()
    while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
        give_up_at_exit()
        thread.join(min(left, _EXIT_CHECK_SECONDS))
    return results, errors


def _setting(name: str, kind: Callable[[Any], Any], default: float) -> Any:
    with contextlib.suppress(ValueError):
        if 0 < (value := kind(os.environ.get(name, default))) < 1e6:
            return value
    raise UsageError(f"{name} must be a positive number, not {os.environ[name]!r}")
