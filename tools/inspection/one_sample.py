"""One sample's values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...dataset_format.sample import StoredSample
from ...dataset_format.sizes import format_size
from ...fields.image import pillow
from ...fields.image.record import RAW, STORAGE_KINDS
from .contents import Contents, as_array, plain
from .text import brief, columns

_ELEMENTS_SHOWN = 16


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
            text = f"shape {tuple(value['shape'])}, {value['format']} of {format_size(value['size'])}{turn}"
            text += f" ({value['storage']})"
        else:
            text = brief(value) + (f" ({report['class']})" if number == contents.label and report["class"] else "")
        rows.append((name, text))
    yield from columns(rows)


def _describe(contents: Contents, sample: StoredSample, number: int) -> Any:
    record = sample.record(number)
    if number not in contents.fields:
        sizes = [len(value.data) for value in sample.values() if value.field_number == number]
        return {"record": plain(record), "value_sizes": sizes}
    value = contents.value(sample, number)
    if number in contents.images:
        data = sample.read(record["data_ptr"])
        return {
            "shape": list(value.shape),
            "storage": STORAGE_KINDS[record["codec"]],
            "format": "pixels" if record["codec"] == RAW else pillow.open_image(data.data).format,
            "size": len(data),
            "orientation": int(record["orientation"]),
        }
    if not hasattr(value, "shape"):
        return plain(value)
    array = as_array(value)
    report = {"shape": list(array.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if contents.entries[number].type == "mask":
        return report | {"labels": np.unique(array).tolist()}
    return report | {"first": plain(array.reshape(-1)[:_ELEMENTS_SHOWN])}
