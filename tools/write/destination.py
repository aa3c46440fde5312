"""Where `write_dataset` writes: a file or a set of shards, on disk or at a URL."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...dataset_format.access.opening import DatasetSource, open_storage
from ...dataset_format.common.arguments import parse_size
from ...dataset_format.common.errors import UsageError
from ...dataset_format.files.locations import is_url, location_text, public_name
from ...dataset_format.read.storage import Storage
from ...dataset_format.write.merging import merge_datasets, open_to_scan
from ...dataset_format.write.output import output_exists
from ...dataset_format.write.writer import DatasetWriter
from ..sources.base import Source
from ..sources.detection import STOKER, kind_of

#: URLs with these endings are not Stoker files. Only for URLs does the name decide, since the content is not fetched.
_OTHER_SOURCES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".parquet", ".csv", ".tsv", ".jsonl", ".beton", "/")


@dataclass
class Destination:
    output: str
    shard_size: str | None = None
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    ray: bool | str | None = None

    def __post_init__(self) -> None:
        self.output = location_text(self.output)
        if self.shard_size is not None:
            parse_size("--shard-size", self.shard_size)

    @property
    def name(self) -> str:
        return public_name(self.output)

    @property
    def scratch(self) -> str | None:
        return None if is_url(self.output) else os.path.dirname(os.path.realpath(self.output))

    @property
    def is_sharded(self) -> bool:
        return bool(self.shard_size or self.ray)

    def check_folder(self) -> None:
        if os.path.isdir(self.output) or self.output.endswith(("/", os.sep)):
            example = os.path.join(self.name, "train.stoker")
            raise UsageError(f"the last argument is the output, but {self.name} is a folder. Name a file: {example}")
        if self.scratch is not None and not os.path.isdir(self.scratch):
            raise UsageError(f"cannot write {self.name}: the folder {self.scratch} does not exist. Create it first")

    def exists(self) -> bool:
        return output_exists(self.output, self.storage_options, sharded=self.is_sharded)

    def names_dataset(self, name: str) -> bool:
        """Whether `name` stands for Stoker files: it is one, or a URL, or the name or pattern of a set of shards."""
        if os.path.exists(name):
            return os.path.isfile(name) and kind_of(Path(name)) == STOKER
        if is_url(name):
            return not public_name(name).endswith(_OTHER_SOURCES)
        return name.endswith(".stoker") or output_exists(name, sharded=True)

    def open(self, names: list[str]) -> Storage:
        return open_storage(names, storage_options=self.storage_options)

    def open_to_scan(self, names: DatasetSource) -> Storage:
        return open_to_scan(names, self.storage_options, self.output, self.is_sharded)

    def writer(self, source: Source, workers: int, skip_bad: bool, progress: bool) -> DatasetWriter:
        return DatasetWriter(
            self.output,
            source.fields,
            num_workers=workers,
            classes=source.classes,
            metadata=source.metadata,
            skip_bad=skip_bad,
            progress=progress,
            shard_size=self.shard_size,
            storage_options=self.storage_options,
            ray=self.ray,
        )

    def merge(self, sources: DatasetSource, shuffle: bool, seed: int, progress: bool) -> list[str]:
        return merge_datasets(
            sources,
            self.output,
            shard_size=self.shard_size,
            storage_options=self.storage_options,
            shuffle=shuffle,
            seed=seed,
            progress=progress,
        )
