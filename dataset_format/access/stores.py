"""A store opens, finds, creates and removes files, either on the local file system or behind fsspec URLs."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import IO, Any, Protocol

from ..files.atomic import atomic_write
from ..files.local_file import LocalFile, check_free_descriptor, descriptor_table
from ..files.locations import is_url, natural_order
from ..remote.objects import RemoteStore
from ..shard_sets import shard_number, shard_stem


class File(Protocol):
    """What a `LocalFile` and a `RemoteFile` have in common."""

    name: str
    size: int

    def read(self, start: int, stop: int) -> bytes: ...

    def check_unchanged(self) -> None: ...


class LocalStore:
    """Local files. Those that one store opens share a limited number of file descriptors."""

    def __init__(self) -> None:
        self._descriptors = descriptor_table()

    def open(self, path: str) -> LocalFile:
        return LocalFile(path, self._descriptors)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def glob(self, pattern: str, expects_matches: bool = False) -> list[str]:
        found = [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]
        if not found:
            check_free_descriptor(pattern)
        return found

    def create(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return atomic_write(path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


Store = LocalStore | RemoteStore


def store_for(location: str, storage_options: Mapping[str, Any] | None) -> Store:
    return RemoteStore(storage_options) if is_url(location) else LocalStore()


def shards_of(store: Store, output: str) -> list[str]:
    """The existing files that are named like shards of `output`, in order: `a-00000.stoker`, ... for `a.stoker`."""
    found = store.glob(glob.escape(shard_stem(output)) + "*")
    return sorted((path for path in found if shard_number(output, path) is not None), key=natural_order)
