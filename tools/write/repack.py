"""`write_dataset OLD.stoker NEW.stoker --codec tiled`: encoding a Stoker file's images anew, and copying all else.

With `--column NAME=deep`, a field of arrays, or of image files that were kept as they are, becomes one of deep images.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.description import Description, FieldEntry
from ...dataset_format.layout import PARTS_FIELD, POINTER_OFFSET_BITS, POINTER_TAG, VALUE_HEADER, align, record_name
from ...dataset_format.read.storage import Storage
from ...dataset_format.sample import StoredSample
from ...dataset_format.write.encoder import Arena, Keyed
from ...fields.base import CUSTOM_TYPE
from ...fields.image import formats, pillow
from ...fields.image.arrays import read_array
from ...fields.image.field import ImageField
from ...fields.image.record import ENCODED, INDEXED_JPEG, RAW, SAMPLE_TILES
from ...fields.registry import load_field
from ..sources.base import SourceOptions, StreamSource, Unreadable
from ..sources.tables.columns import field_name

#: A little-endian pointer: five bytes of offset, and then the tag that all pointers have.
_POINTER = re.compile(b".{5}" + re.escape(POINTER_TAG.to_bytes(3, "little")), re.DOTALL)


class _Value(NamedTuple):
    """One value of a field that is copied. `pointer` is the one that led to it in the old file."""

    pointer: int
    data: bytes
    in_parts: bool


class _CopiedField:
    """Writes a field's record and values as they were. It needs no class for that, so custom fields are copied too."""

    def __init__(self, entry: FieldEntry, features: int) -> None:
        self._entry, self.metadata_type = entry, entry.record_type
        #: A custom field may hold anything that the old file's features allow, such as tiles.
        self.possible_features = features

    def schema_entry(self) -> tuple[str, dict[str, Any]]:
        return self._entry.type, self._entry.parameters

    def prepare_to_write(self) -> None:
        pass

    def encode(self, destination: Array, value: Any, malloc: Arena) -> None:
        """A pointer is an offset into its sample, so it changes when an image before it changes in size."""
        record, values = value
        buffers = [np.frombuffer(bytearray(each.data), np.uint8) for each in values]
        moved = {
            each.pointer.to_bytes(8, "little"): malloc.adopt(buffer, in_parts=each.in_parts).to_bytes(8, "little")
            for each, buffer in zip(values, buffers, strict=True)
        }

        def with_new_pointers(data: bytes) -> bytes:
            return _POINTER.sub(lambda match: moved.get(match[0], match[0]), data)

        destination[:] = np.frombuffer(with_new_pointers(record), destination.dtype).reshape(destination.shape)
        is_custom = self._entry.type == CUSTOM_TYPE
        for each, buffer in zip(values, buffers, strict=True) if is_custom else ():  # Its values may hold pointers too.
            buffer[:] = np.frombuffer(with_new_pointers(each.data), np.uint8)
        if is_custom or self._entry.type == ImageField.type_name or any(each.in_parts for each in values):
            malloc.require(self.possible_features)


class _RepackedField(_CopiedField):
    """Encodes an image again. It is turned only if it was in the old file, which may have ignored EXIF data."""

    def __init__(self, entry: FieldEntry, options: SourceOptions) -> None:
        options = replace(options, mode=entry.parameters["mode"])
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
            description, self.total = storage.description, len(storage)
            kinds = (ImageField.type_name, "array", "tensor", "mask")
            known: dict[int, Any] = {
                number: load_field(storage, number)
                for number, entry in enumerate(description.fields)
                if entry.type in kinds
            }
        names = list(map(field_name, description.field_names))
        #: The fields whose values are handed on as arrays. The conversion replaces them with fields of deep images.
        self._deep = {number: field for number, field in known.items() if names[number] in options.deep_columns}
        self._images = {
            number: field
            for number, field in known.items()
            if isinstance(field, ImageField) and not (field.is_deep or number in self._deep or options.codec == "auto")
        }
        if not (self._images or options.deep_columns):
            raise UsageError(f"--codec has nothing to encode, since {storage.name} has no image field of 8 bits")
        if options.codec == "tiled-jpeg" and any(field.mode == "RGBA" for field in self._images.values()):
            raise UsageError(f"JPEG has no alpha channel, but {storage.name} has one. --codec tiled keeps it")
        super().__init__(self._fields_for(description, options), description.classes, dict(description.metadata))

    def __iter__(self) -> Iterator[Any]:
        # The files are closed before the output takes its name, which may be theirs. Windows insists on that.
        with contextlib.closing(self._open_storage()) as storage:
            order = None if self._seed is None else np.random.RandomState(self._seed).permutation(len(storage))
            for sample in storage.scan(order):
                try:
                    sample.verify()
                    key, values = sample.key(), self._values_of(sample)
                except CorruptDatasetError as error:
                    yield Unreadable(f"{sample.path}, sample {sample.position}", error.cause, error.field)
                except UsageError as error:
                    yield Unreadable(f"{sample.path}, sample {sample.position}", str(error))
                else:
                    yield values if key is None else Keyed(key, values)

    def _fields_for(self, description: Description, options: SourceOptions) -> dict[str, Any]:
        return {
            entry.name: _RepackedField(entry, options)
            if number in self._images
            else self._deep.get(number) or _CopiedField(entry, description.features)
            for number, entry in enumerate(description.fields)
        }

    def _values_of(self, sample: StoredSample) -> tuple[Any, ...]:
        copied: dict[int, list[_Value]] = {
            number: [] for number in range(len(self.fields)) if number not in self._images and number not in self._deep
        }
        offset, owner = 0, -1
        for value in sample.values():
            if value.field_number in copied:
                copied[value.field_number].append(
                    _Value(POINTER_TAG << POINTER_OFFSET_BITS | offset, bytes(value.data), False)
                )
            elif value.field_number == PARTS_FIELD and owner in copied:  # The part checksums of the value before.
                copied[owner][-1] = copied[owner][-1]._replace(in_parts=True)
            offset, owner = offset + align(VALUE_HEADER.size + len(value.data)), value.field_number
        return tuple(
            (sample.row[record_name(number)].tobytes(), copied[number])
            if number in copied
            else self._deep_image_of(sample, number)
            if number in self._deep
            else self._image_of(sample, number)
            for number in range(len(self.fields))
        )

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
        return read_array(data, record["orientation"] != 1 or formats.is_tiff(data))
