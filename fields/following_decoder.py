"""What the decoders of masks and boxes share: the moves to replay, and the size of the image that they start from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dataset_format.common.errors import CorruptDatasetError
from ..dataset_format.common.memory import Array, array_address
from ..dataset_format.layout import member_offset
from ..pipeline.jit.kernels import inline
from ..pipeline.memory import ROW
from ..pipeline.moves import Move, move_table
from ..pipeline.planning.following import Follower
from ..pipeline.simd.span import span_at
from .builtin_decoder import BuiltinDecoder
from .image.record import IMAGE_RECORD

_NO_IMAGE = -1


class FollowingDecoder(BuiltinDecoder, Follower):
    with_context = True
    _sees_bytes = True

    def _route_settings(self, moves: Sequence[Move]) -> dict[str, Any]:
        self._table = move_table(moves, self._stream)  # Kept alive for the kernel, which has its address.
        offset = _NO_IMAGE
        if self._route is not None:
            source = self._route.source
            offset = source.storage.description.record_offset(source.number) + member_offset(IMAGE_RECORD, "height")
        return {"moves": array_address(self._table), "num_moves": len(moves), "image_size_offset": offset}

    def _describe(self) -> str:
        return type(self).__name__ + ("" if self._route is None else f", following {self._route.output!r}")


@inline
def image_size_of(settings: Any, storage_state: Array, sample: int) -> tuple[int, int]:
    """The stored height and width of the image that is followed, or zeros if none is."""
    if settings.image_size_offset == _NO_IMAGE:
        return 0, 0
    size = span_at(storage_state[sample, ROW] + settings.image_size_offset, 2, np.uint32)
    if not (0 < size[0] < 2**31 and 0 < size[1] < 2**31):
        raise CorruptDatasetError("the image's record does not fit the file's description")
    return size[0], size[1]
