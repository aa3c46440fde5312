"""`write_dataset OLD.stoker NEW.stoker --codec tiled`: encoding a Stoker file's images and videos anew.

With `--column NAME=deep`, a field of arrays, or of image files that were kept as they are, becomes one of deep images.
With `--column NAME=video`, one of bytes becomes one of videos. All else is copied.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.description import Description, FieldEntry
from ...dataset_format.read.storage import Storage
from ...dataset_format.sample import StoredSample
from ...dataset_format.write.copying import CopiedField, encoded_value, features_of
from ...dataset_format.write.encoder import Arena, Keyed
from ...dataset_format.write.merging import copied_description, whole_sample
from ...fields.image import formats, pillow
from ...fields.image.arrays import read_array
from ...fields.image.field import ImageField
from ...fields.image.record import ENCODED, INDEXED_JPEG, RAW, SAMPLE_TILES
from ...fields.registry import load_field
from ..sources.base import SourceOptions, StreamSource, Unreadable
from ..sources.names import some
from ..sources.tables.columns import field_name


class _RepackedField(CopiedField):
    """Encodes an image again. It is turned only if it was in the old file, which may have ignored EXIF data."""

    def __init__(self, entry: FieldEntry, options: SourceOptions) -> None:
        options = replace(options, mode=entry.parameters["mode"], max_resolution=None)
        self._fields = [replace(options, apply_orientation=is_turned).image_field() for is_turned in (False, True)]
        super().__init__(entry, self._fields[0].possible_features)

    def prepare_to_write(self) -> None:
        self._fields[0].prepare_to_write()

    def encode(self, destination: Array, value: Any, malloc: Arena) -> None:
        image, is_turned = value
        self._fields[is_turned].encode(destination, image, malloc)


class RepackedSource(StreamSource):
    """The samples of Stoker files, with each image as a file or as pixels. `seed` is that of a shuffle, or None."""

    def __init__(self, open_storage: Callable[[], Storage], options: SourceOptions, seed: int | None) -> None:
        self._open_storage, self._seed = open_storage, seed
        with contextlib.closing(open_storage()) as storage:
            description, self.total = copied_description(storage, seed is not None), len(storage)
            kinds = (ImageField.type_name, "array", "tensor", "mask", "video", "bytes")
            known: dict[int, Any] = {
                number: load_field(storage, number)
                for number, entry in enumerate(description.fields)
                if entry.type in kinds
            }
        names = list(map(field_name, description.field_names))
        if unknown := [name for name in options.deep_columns if name not in names]:
            raise UsageError(f"--column names {some(unknown)} as deep, but {storage.name} has only {some(names, 20)}")
        #: The fields whose values are handed on as arrays. The conversion replaces them with fields of deep images.
        self._deep = {number: field for number, field in known.items() if names[number] in options.deep_columns}
        self._images = {
            number: field
            for number, field in known.items()
            if isinstance(field, ImageField) and not (field.is_deep or number in self._deep or options.codec == "auto")
        }
        self._videos = {number: known[number] for number in _video_numbers(description, options, storage.name)}
        if not (self._images or options.deep_columns or self._videos):
            raise UsageError(
                f"--codec has nothing to encode, since {storage.name} has no image field of 8 bits, and no video field"
            )
        if options.codec == "tiled-jpeg" and any(field.mode == "RGBA" for field in self._images.values()):
            raise UsageError(f"JPEG has no alpha channel, but {storage.name} has one. --codec tiled keeps it")
        super().__init__(self._fields_for(description, options), description.classes, dict(description.metadata))
        if self._images and options.max_resolution is not None:
            self.warnings.append("--max-resolution shrinks only the videos. The images keep their size")
        arrays = [entry.name for entry in description.fields if entry.parameters.get("shape", [0])[:1] == [None]]
        if arrays and options.fps is not None:
            self.warnings.append(
                f"--fps drops frames, but no rows of {some(arrays)}. If those have a row for each frame, leave it out"
            )

    def __iter__(self) -> Iterator[Any]:
        # The files are closed before the output takes its name, which may be theirs. Windows insists on that.
        with contextlib.closing(self._open_storage()) as storage:
            order = None if self._seed is None else np.random.RandomState(self._seed).permutation(len(storage))
            for index in storage.visit(order):
                try:
                    key, samples = whole_sample(storage, index)
                    values = tuple(self._value_of(sample, number) for number, sample in enumerate(samples))
                except CorruptDatasetError as error:
                    if error.sample is None:
                        raise
                    yield Unreadable(f"{error.path}, sample {index}", error.cause, error.field)
                except UsageError as error:
                    yield Unreadable(f"{storage.path_of(index)}, sample {index}", str(error))
                else:
                    yield values if key is None else Keyed(key, values)

    def _fields_for(self, description: Description, options: SourceOptions) -> dict[str, Any]:
        return {
            entry.name: _RepackedField(entry, options)
            if number in self._images
            else options.video_field()
            if number in self._videos
            else self._deep.get(number) or CopiedField(entry, features_of(entry, description))
            for number, entry in enumerate(description.fields)
        }

    def _value_of(self, sample: StoredSample, number: int) -> Any:
        if number in self._videos:
            value = sample.decode(number, self._videos[number].decode)
            return bytes(value) if isinstance(value, np.ndarray) else value
        if number in self._deep:
            return self._deep_image_of(sample, number)
        return self._image_of(sample, number) if number in self._images else encoded_value(sample, number)

    def _image_of(self, sample: StoredSample, number: int) -> tuple[Any, bool]:
        record, field = sample.record(number), self._images[number]
        image = sample.decode(number, field.decode if record["codec"] in (RAW, SAMPLE_TILES) else field.as_file)
        return image, bool(record["orientation"] != 1)

    def _deep_image_of(self, sample: StoredSample, number: int) -> Any:
        record, field = sample.record(number), self._deep[number]
        if not isinstance(field, ImageField) or field.is_deep:
            return sample.decode(number, field.decode)
        data = sample.decode(number, field.as_file) if record["codec"] in (ENCODED, INDEXED_JPEG) else None
        if data is None or pillow.is_own_encoding(pillow.open_image(data)):
            raise UsageError("its image was stored with 8 bits, so any more are gone. Convert the source files again")
        # Pillow turns a TIFF as it loads it, so its record does not say so.
        return read_array(data, record["orientation"] != 1 or formats.is_tiff(data), "hwc")


def _video_numbers(description: Description, options: SourceOptions, place: str) -> list[int]:
    """The fields that are encoded as videos: those that `--column` names, and with a codec those that are videos."""
    types = {field_name(entry.name): entry.type for entry in description.fields}
    for name, kind in options.column_types.items():
        if kind != "video" or types.get(name) not in ("bytes", "video"):
            usable = some(name for name in types if types[name] == "bytes") or "none"
            raise UsageError(
                f"--column can only make videos of a Stoker file's fields of bytes, and {place} has {usable}"
            )
    numbers = [
        number
        for number, entry in enumerate(description.fields)
        if field_name(entry.name) in options.column_types or (entry.type == "video" and options.codec != "auto")
    ]
    if not numbers and (options.max_resolution or options.fps):
        flag = "--max-resolution" if options.max_resolution else "--fps"
        raise UsageError(
            f"{flag} does not apply to a Stoker file without videos. Pass it when you convert the source files"
        )
    return numbers
