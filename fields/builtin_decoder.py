"""The base of Stoker's own decoders, and that of the decoders of masks and boxes, which follow an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..dataset_format.common.errors import CorruptDatasetError, PipelineError
from ..dataset_format.common.memory import Array, array_address
from ..dataset_format.description import FieldEntry
from ..dataset_format.layout import member_offset
from ..pipeline.builtin import BuiltinOperation
from ..pipeline.jit.kernels import inline
from ..pipeline.memory import ROW
from ..pipeline.moves import Move, move_table
from ..pipeline.planning.following import Follower
from ..pipeline.simd.scalars import i64
from ..pipeline.simd.span import span_at
from .base import BUILTIN_FIELDS, Field
from .image.record import IMAGE_RECORD

#: Stands in for the offset of an image's size in its record, where the size is in the settings instead.
_NO_RECORD = -1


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
            raise PipelineError(
                f"it decodes {' or '.join(kind.__name__ for kind in kinds)}, but the field is "
                f"{type(field).__name__}. Use {field.get_decoder_class().__name__}"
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

    with_context = True
    _sees_bytes = True

    def _following_settings(self, moves: Sequence[Move]) -> dict[str, Any]:
        """The settings from which the kernel finds the moves, and the stored size of the image that they start from."""
        self._table = move_table(moves, self._stream)  # The kernel has only its address, so it is kept here.
        offset, size = _NO_RECORD, (0, 0)
        if self._followed is not None and self._followed.size is not None:
            size = self._followed.size
        elif self._followed is not None:
            source = self._followed.source
            offset = source.storage.description.record_offset(source.number) + member_offset(IMAGE_RECORD, "height")
        image = {"image_size_offset": offset, "image_height": size[0], "image_width": size[1]}
        return {"moves": array_address(self._table), "num_moves": len(moves), **image}

    def _describe(self) -> str:
        return type(self).__name__ + ("" if self._followed is None else f", following {self._followed.output!r}")


@inline
def image_size_of(settings: Any, storage_state: Array, sample: int) -> tuple[int, int]:
    """The stored height and width of the image that is followed, or zeros if none is."""
    if settings.image_size_offset == _NO_RECORD:
        return settings.image_height, settings.image_width
    size = span_at(storage_state[sample, ROW] + settings.image_size_offset, 2, np.uint32)
    if not (0 < size[0] < 2**31 and 0 < size[1] < 2**31):
        raise CorruptDatasetError("the image's record does not fit the file's description")
    return i64(size[0]), i64(size[1])
