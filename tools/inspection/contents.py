"""What all of `dump_dataset`'s reports share: reading a dataset's values, and formatting them as JSON or text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.limits import SCHEMA_DEPTH, check_json_depth
from ...dataset_format.read.storage import Storage
from ...dataset_format.sample import StoredSample
from ...fields import MultiLabelField
from ...fields.registry import BUILTIN_FIELDS, load_field
from ...pipeline.interop.dtypes import is_tensor
from ..console import printable


class Contents:
    """An opened dataset with a `Field` for each built-in type. Custom fields cannot be decoded without their class."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.entries = storage, storage.description.fields
        self.fields = {
            number: load_field(storage, number)
            for number, entry in enumerate(self.entries)
            if entry.type in BUILTIN_FIELDS
        }
        self.images, self.videos = self.of_type("image"), self.of_type("video")
        integers = self.of_type("int")
        named = [number for number in integers if self.entries[number].name.lower() in ("label", "cls", "target")]
        lists = [number for number, field in self.fields.items() if isinstance(field, MultiLabelField)]
        #: The number of the field that the class names belong to, if each sample has several labels.
        self.label_list = None if named else next(iter(lists), None)
        are_classes_free = storage.description.classes and not lists and not self.of_type("boxes")
        #: The number of the field that holds the labels. A file does not record it, so it is chosen by name.
        self.label = next(iter(named or (integers if are_classes_free else [])), None)

    def of_type(self, *types: str) -> list[int]:
        return [number for number, entry in enumerate(self.entries) if entry.type in types]

    def sample(self, index: int) -> StoredSample:
        sample = self.storage.sample(index)
        sample.verify()
        return sample

    def value(self, sample: StoredSample, number: int) -> Any:
        if self.entries[number].type == "json":
            self._check_depth(sample, number)
        return sample.decode(number, self.fields[number].decode)

    def _check_depth(self, sample: StoredSample, number: int) -> None:
        """Refuse deeply nested JSON, because showing or exporting it would pass Python's recursion limit."""
        text = b"".join(bytes(value.data) for value in sample.values() if value.field_number == number)
        if text.count(b"[") + text.count(b"{") > SCHEMA_DEPTH.value:
            place = f"{self.storage.name}, sample {sample.position}, field {self.entries[number].name!r}"
            check_json_depth(text, f"{place} has")

    def class_name(self, label: int) -> str | None:
        classes = self.storage.description.classes or []
        return classes[label] if 0 <= label < len(classes) else None

    def class_of(self, sample: StoredSample) -> str | None:
        if self.label_list is not None:
            return ", ".join(self.class_name(label) or str(label) for label in self.value(sample, self.label_list))
        return None if self.label is None else self.class_name(int(sample.record(self.label)))


def as_array(value: Any) -> Any:
    """Convert a tensor to an array. bfloat16 and float8, which NumPy lacks, become float32 without loss."""
    if not is_tensor(value):
        return value
    try:
        return value.numpy()
    except TypeError:
        return value.float().numpy()


def plain(value: Any) -> Any:
    """Convert a value to what standard JSON can hold. Anything else, such as NaN or a complex number, becomes text."""
    if isinstance(value, np.void) and value.dtype.names:
        return {name: plain(value[name]) for name in value.dtype.names}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)


def columns(rows: Sequence[Sequence[object]], indent: str = "  ") -> Iterator[str]:
    """Format rows as lines of text whose cells are aligned."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def brief(value: Any, length: int = 200) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= length else f"{text[:length]}... ({len(text):,} characters)"


def span(low: object, high: object) -> str:
    return str(low) if low == high else f"{low} to {high}"
