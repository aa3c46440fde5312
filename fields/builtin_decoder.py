"""What Stoker's own decoders share."""

from __future__ import annotations

from typing import ClassVar

from ..dataset_format.common.errors import CorruptDatasetError, PipelineError
from ..dataset_format.description import FieldEntry
from ..pipeline.builtin import BuiltinOperation
from .base import Field


class BuiltinDecoder(BuiltinOperation):
    is_decoder = True
    per_sample = True

    #: The fields that it can decode.
    _field_types: ClassVar[tuple[type[Field], ...]]

    def accept_field(self, field: Field) -> None:
        if not isinstance(field, self._field_types):
            raise PipelineError(
                f"it decodes {' or '.join(kind.__name__ for kind in self._field_types)}, but the field is "
                f"{type(field).__name__}. Use {field.get_decoder_class().__name__}"
            )
        super().accept_field(field)
        self._check_size(self._entry.size_range.high, self._source.storage.size)

    def _check_size(self, size: int, most: int) -> None:
        """Sizes in the description decide how much memory a batch takes, before any sample is read."""
        if not 0 <= size <= most:
            cause = f"its description gives a value {size:,} bytes, where {most:,} is the most. Write the file again"
            raise CorruptDatasetError(cause, self._source.storage.name, field=self._entry.name)

    @property
    def _entry(self) -> FieldEntry:
        return self._source.entry
