"""The JSON description at the end of a file: its fields, classes and metadata, and statistics of its samples.

A loader sizes its buffers from the statistics, so it need not read the index before its first batch.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .common import limits
from .common.errors import CorruptDatasetError, UsageError, newer_file_error
from .layout import DEEP_IMAGES, OBJECTS, VIDEOS, member_offset, record_name, row_type
from .shard_sets import METADATA_KEY

T = TypeVar("T")

_SCALAR = re.compile(r"[<|][biufcSUV][0-9]{1,9}")


class Range(NamedTuple):
    """The least and the greatest of some integers."""

    low: int
    high: int

    def union(self, other: Range | None) -> Range:
        return self if other is None else Range(min(self.low, other.low), max(self.high, other.high))


@dataclass(frozen=True)
class FieldEntry:
    """One field of the schema. Entries are equal if their samples could share a file."""

    name: str
    type: str
    parameters: dict[str, Any]
    record_type: np.dtype[Any]
    #: The range over all samples of each integer member of the record. The name "" means the record itself.
    ranges: dict[str, Range] = field(default_factory=dict, compare=False)
    #: The range and the sum of the bytes that one sample's values take.
    size_range: Range = field(default=Range(0, 0), compare=False)
    total_size: int = field(default=0, compare=False)

    @property
    def required_features(self) -> int:
        """The required-feature bits that a file with this field sets, whatever its samples hold."""
        if self.type == "image" and "dtype" in self.parameters:
            return DEEP_IMAGES
        if self.type == "video":
            return VIDEOS
        has_attributes = self.type == "boxes" and "attributes" in self.parameters
        return OBJECTS if has_attributes or self.type in ("keypoints", "instances") else 0

    @property
    def may_have_parts(self) -> bool:
        """Whether part checksums may follow a value of this field. A video has its own checksums, inside its value."""
        return self.type != "video"

    def range_of(self, member: str) -> Range:
        return self.ranges.get(member, Range(0, 0))

    def check_codecs(self, last_known: int, path: str) -> None:
        """Refuse the field if the description says that a record's `codec` member is above `last_known`.

        After this check, a record with an unknown codec contradicts the description, so it counts as damage.
        """
        if (codec := self.range_of("codec").high) > last_known:
            raise newer_file_error(f"{path}, field {self.name!r}", f"values in the codec {codec}")


@dataclass(frozen=True)
class Description:
    """What a file, or a set of shards, says about its contents."""

    fields: tuple[FieldEntry, ...]
    num_samples: int = 0
    classes: list[str] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    has_keys: bool = False
    digest: str = ""
    #: The required-feature bits, which the header stores. Before a file is written, those that it may come to need.
    features: int = 0
    # These two are not cached properties, because in Python 3.11 those take a lock that does not survive a fork.
    row_type: np.dtype[Any] = field(init=False, repr=False, compare=False)
    field_names: list[str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "row_type", row_type(tuple(entry.record_type for entry in self.fields)))
        object.__setattr__(self, "field_names", [entry.name for entry in self.fields])

    def field_number(self, name: str) -> int:
        if name not in self.field_names:
            raise UsageError(f"there is no field {name!r}; the fields are {', '.join(map(repr, self.field_names))}")
        return self.field_names.index(name)

    def record_offset(self, field_number: int) -> int:
        return member_offset(self.row_type, record_name(field_number))

    def to_bytes(self) -> bytes:
        """The JSON text. One that is past the limits is refused, since a reader would refuse the file."""
        limits.FIELDS.check(len(self.fields), "the schema has")
        fields = [
            {
                "name": entry.name,
                "type": entry.type,
                "parameters": entry.parameters,
                "record": type_to_json(entry.record_type),
                "ranges": entry.ranges,
                "size_range": entry.size_range,
                "total_size": entry.total_size,
            }
            for entry in self.fields
        ]
        document = {
            "fields": fields,
            "num_samples": self.num_samples,
            "classes": self.classes,
            "metadata": self.metadata,
            "has_keys": self.has_keys,
            "digest": self.digest,
        }
        data = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
        _check_limits(data, "the schema, with its classes and metadata, has")
        return data

    @classmethod
    def from_bytes(cls, data: bytes, path: str, features: int = 0) -> Description:
        _check_limits(data, f"{path}: the schema has")
        try:
            document = json.loads(data.decode())
            limits.FIELDS.check(len(_expect(document["fields"], list)), f"{path}: the schema has")
            classes = document["classes"]
            description = cls(
                fields=tuple(_parse_field(entry) for entry in document["fields"]),
                num_samples=_expect(document["num_samples"], int),
                classes=None if classes is None else _parse_classes(classes),
                metadata=_expect(document["metadata"], dict),
                has_keys=_expect(document["has_keys"], bool),
                digest=_expect(document["digest"], str),
                features=features,
            )
            if not description.fields or len(set(description.field_names)) != len(description.fields):
                raise ValueError("it needs at least one field, and distinct names")
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise CorruptDatasetError(f"the description is invalid ({error!r}). Write the file again", path) from None
        return description


def _check_limits(data: bytes, subject: str) -> None:
    limits.SCHEMA_BYTES.check(len(data), subject)
    limits.check_json_depth(data, subject)


def _parse_classes(names: Any) -> list[str]:
    """The files of a mixture often have the same classes. Interned, their names take memory only once."""
    for kind in set(map(type, _expect(names, list))) - {str}:
        raise TypeError(f"expected str, found {kind.__name__}")
    return list(map(sys.intern, names))


def _parse_field(entry: Any) -> FieldEntry:
    return FieldEntry(
        name=_expect(entry["name"], str),
        type=_expect(entry["type"], str),
        parameters=_expect(entry["parameters"], dict),
        record_type=type_from_json(entry["record"]),
        ranges={member: _parse_range(pair) for member, pair in _expect(entry["ranges"], dict).items()},
        size_range=_parse_range(entry["size_range"]),
        total_size=_expect(entry["total_size"], int),
    )


def _parse_range(pair: Any) -> Range:
    low, high = (_expect(bound, int) for bound in pair)
    if low > high:
        raise ValueError(f"the range {low}..{high} is reversed")
    return Range(low, high)


def _expect(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def type_to_json(dtype: np.dtype[Any]) -> Any:
    """A NumPy type as plain JSON, which a reader in any language can understand."""
    if dtype.subdtype is not None:
        return {"element": type_to_json(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None:
        members = [[name, member_offset(dtype, name), type_to_json(dtype[name])] for name in dtype.names]
        return {"size": dtype.itemsize, "members": members}
    return _checked_scalar(dtype.str)


def type_from_json(entry: Any) -> np.dtype[Any]:
    if isinstance(entry, str):
        return np.dtype(_checked_scalar(entry))
    if "element" in entry:
        return np.dtype((type_from_json(entry["element"]), tuple(entry["shape"])))
    members = entry["members"]
    return np.dtype(
        {
            "names": [name for name, _, _ in members],
            "offsets": [offset for _, offset, _ in members],
            "formats": [type_from_json(member) for _, _, member in members],
            "itemsize": entry["size"],
        }
    )


def _checked_scalar(name: str) -> str:
    if not _SCALAR.fullmatch(name):
        raise ValueError(f"{name!r} is not a little-endian number or a string of fixed width")
    return name


def classes_of(dataset: Any) -> list[str] | None:
    """A dataset's own class names, if it has any."""
    classes = getattr(dataset, "classes", None)
    is_named = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
    return checked_classes(classes) if is_named else None


def checked_classes(classes: Sequence[str] | None) -> list[str] | None:
    if isinstance(classes, Mapping) and set(classes.values()) == set(range(len(classes))):
        classes = sorted(classes, key=classes.__getitem__)  # As in torchvision's `class_to_idx`.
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
