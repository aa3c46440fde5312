"""`dump_dataset --verify` and `--salvage`: finding damaged samples, and copying the others to a new file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ...dataset_format.access.stores import Store
from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.progress import progress_bar
from ...dataset_format.layout import KEY_FIELD
from ...dataset_format.read.storage import Storage
from ...dataset_format.sample import StoredSample
from ...dataset_format.write.encoder import EncodedSample
from ...dataset_format.write.merging import copy_samples
from ..console import counted


def verify(storage: Storage, progress: bool) -> list[dict[str, Any]]:
    """Check every sample, and return a report for each damaged one."""
    damaged: list[dict[str, Any]] = []
    for _ in _intact(storage, damaged, "verifying", progress):
        pass
    return damaged


def salvage(storage: Storage, store: Store, path: str, progress: bool) -> list[dict[str, Any]]:
    """Copy the intact samples to `path` without decoding them, and return a report for each damaged one."""
    damaged: list[dict[str, Any]] = []
    copy_samples(_intact(storage, damaged, "salvaging", progress), storage.description, store, path)
    return damaged


def damage_lines(storage: Storage, damaged: list[dict[str, Any]], salvaged_to: str | None) -> Iterator[str]:
    for entry in damaged:
        place = f"sample {entry['sample']}" + ("" if entry["key"] is None else f" ({entry['key']})")
        place += "" if entry["field"] is None else f", field {entry['field']!r}"
        yield f"{entry['file']}, {place}: {entry['cause']}"
    total = counted(len(storage), "sample")
    if salvaged_to is not None:
        yield f"wrote {len(storage) - len(damaged):,} of {total} to {salvaged_to}; {len(damaged):,} lost"
    elif damaged:
        yield f"{len(damaged):,} of {total} damaged. Restore a copy, or keep the rest with --salvage OUT.stoker"
    else:
        yield f"{storage.name}: {total} checked, all intact"


def _intact(storage: Storage, damaged: list[dict[str, Any]], label: str, progress: bool) -> Iterator[EncodedSample]:
    with progress_bar(label, len(storage), progress) as bar:
        for index in range(len(storage)):
            sample = None
            try:
                sample = storage.sample(index)
                encoded = EncodedSample.from_stored(sample)
            except CorruptDatasetError as error:
                place = {"file": storage.path_of(index), "sample": index, "key": _key(sample), "field": error.field}
                damaged.append(place | {"cause": error.cause})
            else:
                yield encoded
            bar.update()


def _key(sample: StoredSample | None) -> str | None:
    """A damaged sample's key, if the key itself is intact. It tells the user which source file to convert again."""
    with contextlib.suppress(CorruptDatasetError):
        for value in sample.values() if sample else ():
            if value.field_number == KEY_FIELD and value.is_intact():
                return bytes(value.data).decode(errors="surrogateescape")
    return None
