"""Checking the class names and the metadata that a file is to hold beside its samples."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import UsageError
from .shard_sets import METADATA_KEY


def classes_of(dataset: Any) -> list[str] | None:
    """A dataset's own class names, if it has any."""
    classes = getattr(dataset, "classes", None)
    is_named = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
    return checked_classes(classes) if is_named else None


def checked_classes(classes: Sequence[str] | None) -> list[str] | None:
    if classes is not None and (isinstance(classes, str) or not all(isinstance(name, str) for name in classes)):
        raise UsageError(f"classes must be a list of names, not {classes!r}")
    return None if classes is None else [str(name) for name in classes]


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(metadata or {}), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must be a dict of plain JSON values: {error}") from None
    if METADATA_KEY in copy:
        raise UsageError(f"the metadata key {METADATA_KEY!r} is reserved. Choose another")
    return copy
