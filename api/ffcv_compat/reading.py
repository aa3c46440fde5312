"""`ffcv.reader.Reader`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..dataset_format.layout import Array
from ..dataset_format.opening import DatasetSource, open_storage
from ..dataset_format.storage import Storage
from ..fields import RGBImageField
from ..fields.base import Field
from ..fields.image.field import ImageField
from ..fields.registry import load_field
from .helpers import ARG_TYPE
from .image_decoders import ffcv_image_records

__all__ = ["Reader"]


class Reader:
    """What a dataset holds: `num_samples`, `num_fields`, `field_names`, each field in `handlers`, and `metadata`."""

    def __init__(self, fname: DatasetSource, custom_handlers: Mapping[str, Any] | None = None) -> None:
        self._describe(fname, open_storage(fname), custom_handlers)

    def _describe(self, fname: DatasetSource, storage: Storage, custom_handlers: Mapping[str, Any] | None) -> None:
        self._fname, self._storage = fname, storage
        self.field_names = list(storage.description.field_names)
        self.num_samples, self.num_fields = len(storage), len(self.field_names)
        # FFCV ignores a class that is given for a field which the file lacks.
        given = {name: kind for name, kind in (custom_handlers or {}).items() if name in self.field_names}
        self._custom_fields: dict[str, Any] = {name: _Padding(kind) for name, kind in given.items()}
        self.handlers: dict[str, Field] = {}
        for number, name in enumerate(self.field_names):
            field = load_field(storage, number, self._custom_fields)
            self.handlers[name] = RGBImageField(mode=field.mode) if type(field) is ImageField else field

    @property
    def file_name(self) -> DatasetSource:
        return self._fname

    @cached_property
    def metadata(self) -> Array:
        """A row for each sample, with the fields' records under "f0", "f1" and so on."""
        columns = [
            ffcv_image_records(self._storage.records(n)) if isinstance(field, ImageField) else self._storage.records(n)
            for n, field in enumerate(self.handlers.values())
        ]
        row_type = np.dtype([(f"f{n}", column.dtype, column.shape[1:]) for n, column in enumerate(columns)], align=True)
        rows = np.zeros(self.num_samples, row_type)
        for number, column in enumerate(columns):
            rows[f"f{number}"] = column
        rows.flags.writeable = False
        return rows

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return self.metadata.dtype


class _Padding:
    """Stands in for a field's class. FFCV always gives `from_binary` 1024 bytes."""

    def __init__(self, kind: type[Field]) -> None:
        self._kind = kind

    def from_binary(self, binary: Array) -> Field:
        return self._kind.from_binary(np.pad(binary, (0, max(ARG_TYPE.itemsize - len(binary), 0))))
