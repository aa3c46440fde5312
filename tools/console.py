"""What both commands share: exit codes, errors without tracebacks, and printing that is safe in a terminal."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import IO, Any, NoReturn

from ..dataset_format.common.errors import BadSampleError, StokerError, UsageError

OK, BAD_DATA, BAD_USAGE = 0, 1, 2
#: What a shell reports for a command that Ctrl-C or a closed pipe ended.
INTERRUPTED, PIPE_CLOSED = 130, 141
_NO_LOG = logging.NullHandler()


def printable(text: object) -> str:
    """One line, with control characters, direction marks and undecodable bytes written as escapes."""
    text = str(text)
    return text if text.isprintable() else "".join(map(_visible, text))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 class" or "1,000 classes"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def say(line: object = "", file: IO[str] | None = None) -> None:
    """Print one line safely, whatever it holds and whatever the terminal's encoding is."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=file)


def warn(message: object) -> None:
    say(f"warning: {message}", sys.stderr)


class Parser(argparse.ArgumentParser):
    """A parser that escapes control characters in its errors, since they can repeat the names of arbitrary files."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def json_object(text: str) -> dict[str, Any]:
    """Parse a flag's value as a JSON object. The error does not repeat the value, which may hold a secret."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('must be a JSON object, such as \'{"endpoint_url": "http://localhost:9000"}\'')


def home_path(text: str) -> str:
    """A flag's path. A shell leaves a "~" after "=" alone, as in --export=~/out."""
    return os.path.expanduser(text)


def run_command(name: str, module: str, argv: Sequence[str] | None) -> int:
    """Call `build_parser` and `run` of `module`, and turn whatever bad input raises into one line and an exit code.

    The module is imported here, so that Ctrl-C while NumPy and Pillow load gives no traceback either.
    """
    # Without a handler, what Pillow logs about a file would be printed beside the command's own message about it.
    logging.getLogger("PIL").addHandler(_NO_LOG)
    words = None if argv is None else [os.fspath(word) for word in argv]
    try:
        with _termination_as_interrupt():
            command = import_module(module, __package__)
            try:
                arguments = command.build_parser().parse_intermixed_args(words)
            except SystemExit as stop:
                return BAD_USAGE if stop.code else OK
            code: int = command.run(arguments) or OK
            sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        say(f"{name}: interrupted", sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        with contextlib.suppress(OSError):  # Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (StokerError, OSError, MemoryError, RecursionError) as error:
        say(f"{name}: error: {_explain(error)}", sys.stderr)
        return BAD_USAGE if _is_bad_usage(error) else BAD_DATA


def _is_bad_usage(error: BaseException) -> bool:
    return isinstance(error, UsageError | FileNotFoundError) and not isinstance(error, BadSampleError)


def _explain(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, RecursionError):
        return "a value is nested more deeply than Python can follow"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _visible(character: str) -> str:
    if 0xDC80 <= ord(character) <= 0xDCFF:  # How Python keeps a byte of a name that is not UTF-8.
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character if character.isprintable() else character.encode("unicode_escape").decode()


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that a job scheduler's stop also removes the partial file and the workers."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    owner = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        if os.getpid() != owner:  # A forked worker inherits the handler, and should simply die.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
