"""What a dataset holds, from its description."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...dataset_format.errors import CorruptDatasetError
from ...dataset_format.sizes import format_size
from ...fields.image.record import STORAGE_KINDS, count_kinds
from ..console import counted, warn
from .contents import Contents, plain
from .text import brief, columns, span

_CLASSES_SHOWN = 10


def summarise(contents: Contents) -> dict[str, Any]:
    storage, description = contents.storage, contents.storage.description
    return {
        "name": storage.name,
        "version": max(shard.version for shard in storage.shards),
        "size": sum(shard.file_size for shard in storage.shards),
        "num_samples": len(storage),
        "fields": [_field(contents, number) for number in range(len(contents.entries))],
        "classes": description.classes,
        "has_keys": description.has_keys,
        "metadata": plain(description.metadata),
        "digest": description.digest,
        "files": [
            {"name": shard.name, "size": shard.file_size, "num_samples": shard.num_samples} for shard in storage.shards
        ],
    }


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    shards = f" in {counted(len(summary['files']), 'shard')}" if len(summary["files"]) > 1 else ""
    size = format_size(summary["size"])
    yield f"{summary['name']}: {counted(summary['num_samples'], 'sample')}, {size}{shards}"
    rows = [("format", f"version {summary['version']}"), ("digest", summary["digest"])]
    rows += [("keys", "yes" if summary["has_keys"] else "no"), ("classes", _classes(summary["classes"]))]
    if summary["metadata"]:
        rows.append(("metadata", brief(summary["metadata"])))
    yield from columns(rows)
    yield ""
    fields = [
        (field["name"], field["type"], format_size(field["size"]), _details(field)) for field in summary["fields"]
    ]
    yield from columns([("field", "type", "size", "details"), *fields])


def _field(contents: Contents, number: int) -> dict[str, Any]:
    entry = contents.entries[number]
    report = {
        "name": entry.name,
        "type": entry.type,
        "parameters": plain(entry.parameters),
        "size": entry.total_size + len(contents.storage) * entry.record_type.itemsize,
        "value_sizes": entry.size_range,
    }
    shown = {"int": [""], "image": ["height", "width"], "mask": ["height", "width"], "boxes": ["count"]}
    members = [member for member in shown.get(entry.type, ["length"]) if member in entry.ranges]
    report["ranges"] = {member or "value": entry.ranges[member] for member in members}
    if entry.type == "image":
        report["storage"] = _storage_kinds(contents, number)
    return report


def _storage_kinds(contents: Contents, number: int) -> dict[str, int] | None:
    low, high = contents.entries[number].range_of("codec")
    if len(contents.storage) and 0 <= low == high < len(STORAGE_KINDS):  # No need to read the index.
        return {STORAGE_KINDS[low]: len(contents.storage)}
    try:
        return count_kinds(contents.storage.records(number))
    except CorruptDatasetError as error:
        warn(error)
        return None


def _classes(classes: list[str] | None) -> str:
    if not classes:
        return "none"
    rest = f", and {len(classes) - _CLASSES_SHOWN:,} more" if len(classes) > _CLASSES_SHOWN else ""
    return f"{len(classes):,}: {', '.join(classes[:_CLASSES_SHOWN])}{rest}"


def _details(field: dict[str, Any]) -> str:
    parameters = {name: value for name, value in field["parameters"].items() if name != "binary"}
    parts = [f"{name} {brief(value, 60).strip(chr(34))}" for name, value in parameters.items()]
    parts += [f"{member} {span(*bounds)}" for member, bounds in field["ranges"].items()]
    if not field["ranges"] and field["value_sizes"][1]:
        parts.append(f"{span(*map(format_size, field['value_sizes']))} a sample")
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in (field.get("storage") or {}).items())
    return "; ".join(filter(None, [", ".join(parts), kinds]))
