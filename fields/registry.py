"""Builds the `Field` that a file's description names. No name in a file ever causes an import."""

from __future__ import annotations

import base64
from collections.abc import Mapping

import numpy as np

from ..dataset_format.common.errors import CorruptDatasetError, UsageError, describe_exception, newer_file_error
from ..dataset_format.read.storage import Storage
from .base import BUILTIN_FIELDS as BUILTIN_FIELDS
from .base import CUSTOM_TYPE, Field


def load_field(storage: Storage, number: int, custom_fields: Mapping[str, type[Field]] | None = None) -> Field:
    entry, custom_fields = storage.description.fields[number], custom_fields or {}
    for name in custom_fields:
        storage.description.field_number(name)
    place = f"{storage.name}, field {entry.name!r}"
    if entry.type == CUSTOM_TYPE:
        class_name = entry.parameters.get("class")
        if entry.name not in custom_fields:
            raise UsageError(
                f"{place} has the custom type {class_name!r}. Pass its class: custom_fields={{{entry.name!r}: ...}}"
            )
        try:
            binary = np.frombuffer(base64.b64decode(entry.parameters["binary"]), np.uint8).copy()
            field = custom_fields[entry.name].from_binary(binary)
        except Exception as error:
            raise UsageError(f"{place}: from_binary failed: {describe_exception(error)}") from error
        if np.dtype(field.metadata_type) != entry.record_type:
            raise UsageError(
                f"{place} was written by {class_name!r} with records of {entry.record_type}, but "
                f"{type(field).__name__} has {field.metadata_type}. Pass the class that wrote it"
            )
        return field
    if entry.type not in BUILTIN_FIELDS:
        raise newer_file_error(place, f"the type {entry.type!r}")
    entry.check_codecs(BUILTIN_FIELDS[entry.type].last_codec, storage.name)
    try:
        field = BUILTIN_FIELDS[entry.type].from_parameters(entry.parameters)
        if field.metadata_type != entry.record_type:
            raise ValueError(f"records of {entry.record_type}")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"its schema does not fit its type ({describe_exception(error)}). Write the file again"
        raise CorruptDatasetError(cause, storage.name, field=entry.name) from None
    return field
