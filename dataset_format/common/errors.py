"""The exceptions that Stoker raises."""

from __future__ import annotations

import errno


class StokerError(Exception):
    """The base of every error that Stoker raises on purpose."""


class UsageError(StokerError, ValueError):
    """An argument or a value is wrong. It is also a `ValueError`."""


class BadSampleError(UsageError):
    """A sample could not be read or encoded."""

    def __init__(self, index: int, key: str | None, field: str | None, cause: str) -> None:
        super().__init__(index, key, field, cause)
        self.index, self.key, self.field, self.cause = index, key, field, cause

    def __str__(self) -> str:
        key = "" if self.key is None else f" ({self.key})"
        field = "" if self.field is None else f", field {self.field!r}"
        return f"sample {self.index}{key}{field}: {self.cause}"


class LimitError(StokerError):
    """An input is past one of the stated limits. The message says how to raise it."""


class SourceError(StokerError):
    """The data to convert is damaged, or cannot be read without guessing."""


class PipelineError(StokerError):
    """A pipeline cannot work, or one of its operations failed on a batch."""


class CorruptDatasetError(StokerError):
    """A file is cut short, damaged or not a Stoker file.

    `path`, `sample` and `field` say where the damage is. Each is None if the damage is not confined to one.
    `sample` is an index into the dataset that was opened.
    """

    def __init__(
        self, cause: str, path: str | None = None, sample: int | None = None, field: str | None = None
    ) -> None:
        super().__init__(cause, path, sample, field)
        self.cause, self.path, self.sample, self.field = cause, path, sample, field

    def __str__(self) -> str:
        place = [self.path] if self.path is not None else []
        if self.sample is not None:
            place.append(f"sample {self.sample}")
        if self.field is not None:
            place.append(f"field {self.field!r}")
        message = f"{', '.join(place)}: {self.cause}" if place else self.cause
        if self.sample is not None:
            message += ". Restore the file from a copy; `dump_dataset --verify` lists every damaged sample"
        return message


def newer_file_error(place: str, what: str) -> StokerError:
    """The error for an intact file that uses something this version does not know, such as "the codec 7"."""
    return StokerError(
        f"{place} has {what}, so it needs a newer Stoker than this one. Upgrade Stoker: pip install --upgrade stoker"
    )


def is_out_of_files(error: BaseException) -> bool:
    """Whether the process, or the whole system, has as many files open as it may."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def open_files_error(subject: str) -> LimitError:
    """The error for a failure that `is_out_of_files`. `subject` starts the message: "cannot open a.stoker"."""
    return LimitError(
        f"{subject}: this process has reached its limit of open files. Close loaders and datasets that are no longer "
        "needed, or raise the limit with `ulimit -n 4096` before starting Python"
    )


def describe_exception(error: BaseException) -> str:
    """The error's message, preceded by its type unless it is a `StokerError`, whose messages explain themselves."""
    if isinstance(error, StokerError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
