"""What `dump_dataset` shows by default, a summary of the dataset, and with `--sample`, the values of one sample."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import format_size
from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.sample import StoredSample
from ...fields.image import pillow
from ...fields.image.record import ENCODED, INDEXED_JPEG, RAW, STORAGE_KINDS, count_kinds
from ..console import counted, warn
from .contents import Contents, as_array, brief, columns, plain, span
from .videos import video_kinds, video_measures, video_totals

_CLASSES_SHOWN = 10

_ELEMENTS_SHOWN = 16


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
    shown = {
        "int": [""],
        "image": ["height", "width"],
        "mask": ["height", "width"],
        "video": ["height", "width", "frames"],
    }
    members = [member for member in shown.get(entry.type, ["length", "count"]) if member in entry.ranges]
    report["ranges"] = {member or "value": entry.ranges[member] for member in members}
    if entry.type == "image":
        report["storage"] = _storage_kinds(contents, number)
    if entry.type == "video" and len(contents.storage):
        _add_video_facts(report, contents, number)
    return report


def _add_video_facts(report: dict[str, Any], contents: Contents, number: int) -> None:
    """Rates and durations are not among the description's ranges, so they take a read of the index."""
    try:
        records = contents.storage.records(number)
    except CorruptDatasetError as error:
        warn(error)
        return
    for name in ("fps", "seconds"):
        values = video_measures(records)[name]
        report["ranges"][name] = plain([round(float(values.min()), 2), round(float(values.max()), 2)])
    report["storage"] = video_kinds(records)
    report["total"] = {"frames": int(records["frames"].sum()), "seconds": plain(records["duration"].sum())}


def _storage_kinds(contents: Contents, number: int) -> dict[str, int] | None:
    low, high = contents.entries[number].range_of("codec")
    # All images are stored in one way, so the records need not be read.
    if len(contents.storage) and 0 <= low == high < len(STORAGE_KINDS):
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
    kinds = ", ".join(
        f"{count:,} {'as ' * (field['type'] == 'video')}{kind}" for kind, count in (field.get("storage") or {}).items()
    )
    total = f"in all {video_totals(**field['total'])}" if "total" in field else ""
    return "; ".join(filter(None, [", ".join(parts), kinds, total]))


def describe_sample(contents: Contents, index: int) -> dict[str, Any]:
    sample = contents.sample(index)
    values = {entry.name: _describe(contents, sample, number) for number, entry in enumerate(contents.entries)}
    return {"index": index, "key": sample.key(), "class": contents.class_of(sample), "values": values}


def sample_lines(contents: Contents, report: dict[str, Any]) -> Iterator[str]:
    yield f"sample {report['index']}" + ("" if report["key"] is None else f": {report['key']}")
    rows = []
    for number, (name, value) in enumerate(report["values"].items()):
        if number in contents.images:
            turn = f", orientation {value['orientation']}" if value["orientation"] != 1 else ""
            depth = f" of {value['dtype']}" if value["dtype"] != "uint8" else ""
            text = f"shape {tuple(value['shape'])}{depth}, {value['format']} of {format_size(value['size'])}{turn}"
            text += f" ({value['storage']})"
        elif number in contents.videos:
            text = f"shape {tuple(value['shape'])}, {value['fps']:.4g} fps, {value['seconds']:.2f} s, "
            text += f"{format_size(value['size'])} ({value['storage']})"
        else:
            text = brief(value) + (
                f" ({report['class']})" if number in (contents.label, contents.label_list) and report["class"] else ""
            )
        rows.append((name, text))
    yield from columns(rows)


def _describe(contents: Contents, sample: StoredSample, number: int) -> Any:
    record = sample.record(number)
    if number not in contents.fields:
        sizes = [len(value.data) for value in sample.values() if value.field_number == number]
        return {"record": plain(record), "value_sizes": sizes}
    value = contents.value(sample, number)
    if number in contents.images:
        data, is_file = sample.read(record["data_ptr"]), record["codec"] in (INDEXED_JPEG, ENCODED)
        return {
            "shape": list(value.shape),
            "dtype": value.dtype.name,
            "storage": STORAGE_KINDS[record["codec"]],
            "format": pillow.open_image(data.data).format
            if is_file
            else "pixels"
            if record["codec"] == RAW
            else "tiles",
            "size": len(data),
            "orientation": int(record["orientation"]),
        }
    if number in contents.videos:
        (storage,) = video_kinds(np.array([record]))
        size = len(sample.read(record["data_ptr"]))
        return {
            "shape": list(value.shape),
            "fps": value.fps,
            "seconds": value.duration,
            "storage": storage,
            "size": size,
        }
    if not hasattr(value, "shape"):
        return plain(value)
    array = as_array(value)
    report = {"shape": list(array.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if contents.entries[number].type == "mask":
        return report | {"labels": np.unique(array).tolist()}
    if contents.entries[number].type == "instances":
        return report | {"areas": array.sum(axis=(1, 2)).tolist()}
    return report | {"first": plain(array.reshape(-1)[:_ELEMENTS_SHOWN])}
