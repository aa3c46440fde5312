"""`dump_dataset --preview`: a sheet of stored images with their labels, masks and boxes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.sample import StoredSample
from ...fields.image.contact_sheet import Tile, draw_sheet, save_sheet
from .contents import Contents

_SIDE, _SIDE_WITH_BOXES, _SIDE_OF_ONE = 160, 256, 640


def spread_indices(length: int, count: int) -> list[int]:
    """Choose indices from all over the dataset, because the first samples of a converted folder are of one class."""
    count = min(count, length)
    return [number * length // count for number in range(count)]


def write_preview(contents: Contents, indices: Sequence[int], path: str) -> None:
    if not contents.images:
        names = ", ".join(f"{entry.name} ({entry.type})" for entry in contents.entries)
        advice = ". Try --sample 0 in its place" if len(contents.storage) else ""
        raise UsageError(f"--preview needs an image field, but {contents.storage.name} has {names}{advice}")
    side = _SIDE_OF_ONE if len(indices) == 1 else _SIDE_WITH_BOXES if contents.of_type("boxes") else _SIDE
    samples = map(contents.sample, indices)
    tiles = [_tile(contents, sample, number).fitted(side) for sample in samples for number in contents.images]
    save_sheet(draw_sheet(tiles, side=side), path)


def _tile(contents: Contents, sample: StoredSample, number: int) -> Tile:
    tile = Tile(contents.value(sample, number), _caption(contents, sample, number))
    if number != contents.images[0]:
        return tile
    for mask in contents.of_type("mask")[:1]:
        tile = tile._replace(mask=contents.value(sample, mask))
    for boxes in contents.of_type("boxes")[:1]:
        value, size = contents.value(sample, boxes), tile.pixels.shape[:2]
        scale = np.divide(size, value["canvas_size"] or size)[[1, 0, 1, 0]]
        labels = [contents.class_name(label) or str(label) for label in value["labels"].tolist()]
        tile = tile._replace(boxes=value["boxes"] * scale, box_labels=labels)
    return tile


def _caption(contents: Contents, sample: StoredSample, number: int) -> str:
    lines = []
    if contents.label_list is not None:
        lines.append(contents.class_of(sample) or "no labels")
    elif contents.label is not None:
        lines.append(contents.class_of(sample) or f"label {sample.record(contents.label)}")
    else:
        for other in contents.of_type("int", "float", "text")[:1]:
            lines.append(f"{contents.entries[other].name}: {contents.value(sample, other)}")
    name = contents.entries[number].name if len(contents.images) > 1 else (sample.key() or "").rpartition("/")[2]
    return "\n".join(" ".join(line.split()) for line in [*lines, f"#{sample.position} {name}"])
