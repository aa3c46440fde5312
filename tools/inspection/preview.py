"""`dump_dataset --preview`: a sheet of film strips, or of images with their labels, masks, boxes and keypoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.sample import StoredSample
from ...fields.image.contact_sheet import Tile, draw_sheet, save_sheet, shown_levels
from .contents import Contents, as_array
from .videos import STRIP_LENGTH, film_strip

_SIDE, _SIDE_WITH_BOXES, _SIDE_OF_ONE = 160, 256, 640
_BLANK = Tile(np.full((1, _SIDE, 3), 255, np.uint8))


def spread_indices(length: int, count: int) -> list[int]:
    """Choose indices from all over the dataset, because the first samples of a converted folder are of one class."""
    count = min(count, length)
    return [number * length // count for number in range(count)]


def write_preview(contents: Contents, indices: Sequence[int], path: str) -> None:
    if contents.videos:
        strips = [tile for sample in map(contents.sample, indices) for tile in _strips(contents, sample)]
        save_sheet(draw_sheet(strips, STRIP_LENGTH, _SIDE), path)
        return
    if not contents.images:
        names = ", ".join(f"{entry.name} ({entry.type})" for entry in contents.entries)
        advice = ". Try --sample 0 in its place" if len(contents.storage) else ""
        raise UsageError(
            f"--preview needs an image field or a video field, but {contents.storage.name} has {names}{advice}"
        )
    has_objects = contents.of_type("boxes", "keypoints", "instances")
    side = _SIDE_OF_ONE if len(indices) == 1 else _SIDE_WITH_BOXES if has_objects else _SIDE
    samples = map(contents.sample, indices)
    tiles = [tile.fitted(side) for sample in samples for tile in _tiles(contents, sample)]
    save_sheet(draw_sheet(tiles, side=side), path)


def _strips(contents: Contents, sample: StoredSample) -> Iterator[Tile]:
    """A row for each video, and then the sample's images, if it has any."""
    rows = [
        film_strip(contents.value(sample, number), _caption(contents, sample, number), _SIDE)
        for number in contents.videos
    ]
    rows += [[tile.fitted(_SIDE) for tile in _tiles(contents, sample)]] if contents.images else []
    for row in rows:
        yield from row + [_BLANK] * (-len(row) % STRIP_LENGTH)


def _tiles(contents: Contents, sample: StoredSample) -> Iterator[Tile]:
    """The images, and then the arrays that have the first one's size or a multiple of it, such as depth."""
    yield from (_tile(contents, sample, number) for number in contents.images)
    record = sample.record(contents.images[0])
    for number in contents.of_type("array", "tensor"):
        field: Any = contents.fields[number]
        if len(field.shape) in (2, 3) and None not in field.shape:
            height, width = field.shape[1:] if field.layout == "chw" else field.shape[:2]
            scale = max(height // int(record["height"]), 1)
            if (height, width) == (scale * int(record["height"]), scale * int(record["width"])):
                values = as_array(contents.value(sample, number))
                values = np.moveaxis(values, 0, 2) if field.layout == "chw" else values
                if values.size and values.dtype.kind in "biuf":
                    yield Tile(shown_levels(values), f"#{sample.position} {contents.entries[number].name}")


def _tile(contents: Contents, sample: StoredSample, number: int) -> Tile:
    image_field: Any = contents.fields[number]
    pixels = contents.value(sample, number)
    tile = Tile(shown_levels(pixels) if image_field.is_deep else pixels, _caption(contents, sample, number))
    if number != contents.images[0]:
        return tile
    for mask in contents.of_type("mask")[:1]:
        tile = tile._replace(mask=contents.value(sample, mask))
    for boxes in contents.of_type("boxes")[:1]:
        value, size = contents.value(sample, boxes), tile.pixels.shape[:2]
        scale = np.divide(size, value["canvas_size"] or size)[[1, 0, 1, 0]]
        labels = [contents.class_name(label) or str(label) for label in value["labels"].tolist()]
        tile = tile._replace(boxes=value["boxes"] * scale, box_labels=labels)
    for instances in contents.of_type("instances")[:1]:
        tile = tile._replace(instances=contents.value(sample, instances))
    for keypoints in contents.of_type("keypoints")[:1]:
        value, size = contents.value(sample, keypoints), tile.pixels.shape[:2]
        field: Any = contents.fields[keypoints]
        points = value["keypoints"] * [*np.divide(size, value["canvas_size"] or size)[::-1], 1]
        tile = tile._replace(keypoints=points, skeleton=field.skeleton, flip_pairs=field.flip_pairs)
    return tile


def _caption(contents: Contents, sample: StoredSample, number: int) -> str:
    lines = []
    if contents.label_list is not None:
        lines.append(contents.class_of(sample) or "no labels")
    elif contents.label is not None:
        lines.append(contents.class_of(sample) or f"label {sample.record(contents.label)}")
    else:
        texts = contents.of_type("text") if contents.videos else []  # Such as a robot's task.
        for other in (texts or contents.of_type("int", "float", "text"))[:1]:
            lines.append(f"{contents.entries[other].name}: {contents.value(sample, other)}")
    has_several = len(contents.images) + len(contents.videos) > 1
    name = contents.entries[number].name if has_several else (sample.key() or "").rpartition("/")[2]
    name = name.rpartition(".")[2] if has_several and contents.videos else name  # observation.images.top is too long.
    return "\n".join(" ".join(line.split()) for line in [*lines, f"#{sample.position} {name}"])
