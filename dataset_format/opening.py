"""From what a user names to the storage that serves it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .errors import UsageError
from .reader import DatasetFile
from .storage import Storage

DatasetSource: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def open_storage(
    source: DatasetSource,
    *,
    os_cache: bool = True,
    cache_size: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Storage:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a dataset is named by its path, not by a {type(source).__name__}")
    return DatasetFile(source)
