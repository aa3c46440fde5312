"""Calls to a remote file system: each has a time limit and a few attempts, and its errors show no credentials."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from ..common.errors import StokerError, UsageError, describe_exception, is_out_of_files, open_files_error
from ..common.threads import give_up_at_exit
from ..files.locations import credentials_in, public_name, without_credentials

T = TypeVar("T")

_log = logging.getLogger(__name__)

# The pause between attempts is random, up to a bound that starts at the first value and triples each time.
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
# How often a thread that waits for a reply checks whether its dataset was closed or Python is exiting.
_EXIT_CHECK_SECONDS = 0.5
# A call gets STOKER_REMOTE_TIMEOUT seconds, and that many again for each 16 MiB that it transfers.
_BYTES_PER_TIME_LIMIT = 16 << 20
# Options and environment variables with such names hold values that errors must not show.
_SECRET_NAME = re.compile("key|secret|token|pass|auth|credential|signature|connection_string|username|headers", re.I)
_CLOUD_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "HF_")

_running_call = threading.local()


class RemoteError(StokerError):
    """A call to a remote file system failed."""

    #: The type of the file system's own error.
    kind: type[BaseException] = Exception


class RangeIgnoredError(OSError):
    """A server answered a request for a range with the whole object."""


# Errors that another attempt would only repeat.
_LASTING_ERRORS = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, EOFError, RangeIgnoredError),
    *(NotImplementedError, ImportError, TypeError),
)


class Caller:
    """Makes calls within the limits that the environment sets. It takes `storage_options` to hide their secrets."""

    def __init__(self, storage_options: Mapping[str, Any]) -> None:
        self._options = storage_options
        self._seconds = _setting("STOKER_REMOTE_TIMEOUT", float, 30)
        self.attempts = _setting("STOKER_REMOTE_ATTEMPTS", int, 5)
        self._random = random.Random()  # Drawing from the global generator would change the user's random numbers.
        #: Once this is set, calls in progress are abandoned and new ones are refused.
        self.is_closed = False

    def call(self, action: str, url: str, function: Callable[[], T], size: int = 0, retries: bool = True) -> T:
        """Return `function()`, or raise a `RemoteError` that says "cannot `action` `url`".

        `size` is the number of bytes that the call transfers, which lengthens its time limit.
        """
        seconds = self._seconds * (1 + size / _BYTES_PER_TIME_LIMIT)
        for attempt in range(1, self.attempts + 1):
            outcome = _run_within(seconds, function, partial(self._check_wanted, url))
            if not outcome.done():
                error: BaseException = TimeoutError(f"no reply in {seconds:.3g} s")
            elif (raised := outcome.exception()) is not None:
                error = raised
            else:
                return outcome.result()
            if isinstance(error, StokerError):
                raise error
            if is_out_of_files(error):
                raise open_files_error(f"cannot {action} {public_name(url)}")
            if not retries or isinstance(error, _LASTING_ERRORS) or attempt == self.attempts:
                break
            _log.debug("Attempt %d to %s %s failed: %s", attempt, action, public_name(url), self._redact(error, url))
            time.sleep(min(_FIRST_PAUSE_SECONDS * 3 ** (attempt - 1), _LONGEST_PAUSE_SECONDS) * self._random.random())
        # The original error is not chained to ours, because its text and that of its causes may hold credentials.
        cause = self._redact(error, url)
        if attempt > 1:
            cause += f" ({attempt} attempts; STOKER_REMOTE_ATTEMPTS and STOKER_REMOTE_TIMEOUT set the limits)"
        failure = RemoteError(f"cannot {action} {public_name(url)}: {_explain(error, cause, action)}")
        failure.kind = type(error)
        raise failure

    def _check_wanted(self, url: str) -> None:
        give_up_at_exit()
        if self.is_closed:
            raise UsageError(f"{public_name(url)} was closed. Make a new Loader or Dataset to read it again")

    def _redact(self, error: BaseException, url: str) -> str:
        cloud = {name: value for name, value in os.environ.items() if name.startswith(_CLOUD_PREFIXES)}
        text = without_credentials(describe_exception(error))
        for secret in sorted({*credentials_in(url), *_secrets(self._options), *_secrets(cloud)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text


def seconds_left() -> float:
    """How long the current call has until it is given up. Use this only inside `Caller.call`."""
    return max(float(_running_call.deadline) - time.monotonic(), 0)


def _explain(error: BaseException, cause: str, action: str) -> str:
    """The cause of a failure and its cure. `cause` is the error's own text, without credentials."""
    match error:
        case FileNotFoundError():
            return "it does not exist. Check the URL and storage_options"
        case RangeIgnoredError():
            return (
                "the server ignores range requests and sends the whole file, as `python -m http.server` does. "
                "Download the file and open the copy, or use a server that supports the Range header"
            )
        case PermissionError() if action in ("open", "list"):
            listing = "Without the right to list a folder, shards open only as a list of their URLs"
            return f"{cause}. Check the URL and the credentials in storage_options. {listing}"
        case NotImplementedError() if action == "write":
            return f"{cause}. Write a local file, and upload that with the store's own tools"
        case ImportError():  # fsspec's message names the package to install.
            return cause
    return f"{cause}. Check the URL and storage_options"


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The strings in nested options that are stored under a secret's name, or are the credentials of a URL."""
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _secrets(member, is_secret or _SECRET_NAME.search(str(name)) is not None)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets(member, is_secret)
    elif isinstance(value, str):
        yield from [value] if is_secret else credentials_in(value)


def _run_within(seconds: float, function: Callable[[], T], check_wanted: Callable[[], None]) -> Future[T]:
    """Run `function` on a new thread and wait at most `seconds` for it. The future is not done if time ran out.

    Many file systems have no time limits, so a stalled call can only be left behind on its thread. That rules out
    `ThreadPoolExecutor`, whose threads Python waits for at exit. The thread adds less than 1 ms of CPU time to
    the 3.7 ms of a small S3 request (local server, median of six runs).
    """
    outcome: Future[T] = Future()
    deadline = time.monotonic() + seconds

    def run() -> None:
        _running_call.deadline = deadline
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    check_wanted()
    threading.Thread(target=run, name="stoker-request", daemon=True).start()
    while not outcome.done() and (left := deadline - time.monotonic()) > 0:
        check_wanted()
        wait([outcome], min(left, _EXIT_CHECK_SECONDS))
    return outcome


def _setting(name: str, kind: Callable[[Any], Any], default: float) -> Any:
    with contextlib.suppress(ValueError):
        if 0 < (value := kind(os.environ.get(name, default))) < 1e6:
            return value
    raise UsageError(f"{name} must be a positive number, not {os.environ[name]!r}")
