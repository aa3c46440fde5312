"""The base of Stoker's own decoders, and that of the decoders of masks and boxes, which follow an image."""

from __future__ import annotations

from typing import ClassVar

from ..dataset_format.common.errors import CorruptDatasetError, PipelineError
from ..dataset_format.description import FieldEntry
from ..pipeline.builtin import BuiltinOperation
from ..pipeline.planning.follower import Follower
from .base import BUILTIN_FIELDS, Field


class MixedSizesError(PipelineError, TypeError):
    """Values of different sizes cannot share a batch. FFCV raises a `TypeError` for that, which programs catch."""


class BuiltinDecoder(BuiltinOperation):
    is_decoder = True
    per_sample = True

    #: The `type_name` of each field that it can decode. Fields import their decoders, so decoders do not import fields.
    _field_types: ClassVar[tuple[str, ...]]

    def accept_field(self, field: Field) -> None:
        kinds = tuple(BUILTIN_FIELDS[name] for name in self._field_types)
        if not isinstance(field, kinds):
            takes_frames = isinstance(field, BUILTIN_FIELDS["video"]) and self._field_types == ("image",)
            cure = " around it: [ClipDecoder(steps[0]), *steps[1:]]" if takes_frames else ""
            raise PipelineError(
                f"it decodes {' or '.join(kind.__name__ for kind in kinds)}, but the field is "
                f"{type(field).__name__}. Use {field.get_decoder_class().__name__}{cure}"
            )
        super().accept_field(field)
        self._check_size(self._entry.size_range.high, self._source.storage.size)

    def _check_size(self, size: int, most: int) -> None:
        """Refuse an impossible size in the file's description. Memory is allocated by it before any sample is read."""
        if not 0 <= size <= most:
            cause = f"its description gives a value {size:,} bytes, where {most:,} is the most. Write the file again"
            raise CorruptDatasetError(cause, self._source.storage.name, field=self._entry.name)

    @property
    def _entry(self) -> FieldEntry:
        return self._source.entry


class FollowingDecoder(BuiltinDecoder, Follower):
    """A decoder whose kernel repeats the geometric steps of an image on its own values."""

    _sees_bytes = True

    def _describe(self) -> str:
        return type(self).__name__ + ("" if self._followed is None else f", following {self._followed.output!r}")
