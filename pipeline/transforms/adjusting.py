"""What the colour transforms share: one kernel, which runs any sequence of them as one step."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.arguments import probability
from ...dataset_format.layout import Array
from ..builtin import BuiltinOperation, Role
from ..context import Context
from ..draws import integer, uniform
from ..imaging.adjust import adjust, open_picture, scratch_size
from ..imaging.tones import apply_tables
from ..kernels import kernel
from ..simd.span import span_of
from ..state import Allocation, AllocationQuery, State
from .image_state import image_shape, require_bytes

_MOST_CHANGES = 4
#: One transform. `stream` turns the step's key into that transform's own.
_TRANSFORM = np.dtype(
    [
        ("stream", np.uint64),
        ("probability", np.float64),
        ("count", np.int64),
        ("changes", np.float64, (_MOST_CHANGES, 3)),
    ]
)


class Change(NamedTuple):
    """An adjustment, and the range that its amount is drawn from."""

    kind: int
    low: float = 0.0
    high: float = 0.0


class PixelTransform(BuiltinOperation):
    """Changes gray or RGB images in place, with a `Picture`'s scratch as its `dst`."""

    per_sample = True
    with_context = True
    _role = Role.PIXELS

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_bytes(previous_state)
        self._shape = image_shape(previous_state)
        return previous_state, AllocationQuery((scratch_size(previous_state.nbytes),), np.uint8)


class Adjusting(PixelTransform):
    """With probability `p`, makes its changes in a random order."""

    keeps_geometry = True
    p = 1.0

    _absorbed: tuple[Adjusting, ...] = ()

    @abstractmethod
    def _changes(self) -> list[Change]:
        """Checks the arguments, since they may be set again between epochs."""

    def generate_code(self) -> Callable[..., Any]:
        return adjust_images

    def settings(self) -> Array:
        rows = []
        for transform in (self, *self._absorbed):
            changes = transform._changes()
            padded = [*changes, *[Change(0)] * (_MOST_CHANGES - len(changes))]
            rows.append((transform._stream ^ self._stream, probability("p", transform.p), len(changes), padded))
        return np.array(rows, _TRANSFORM)

    def _absorb(self, following: BuiltinOperation, state: State) -> bool:
        if isinstance(following, Adjusting):
            self._absorbed = (*self._absorbed, following)
        return isinstance(following, Adjusting)

    def _describe(self) -> str:
        return " + ".join(type(transform).__name__ for transform in (self, *self._absorbed))


@kernel
def adjust_images(images: Array, dst: Array, context: Context) -> Array:
    transforms = span_of(context.settings)
    for sample in range(len(images)):
        picture = open_picture(span_of(images[sample]), images.shape[2], images.shape[3], span_of(dst[sample]))
        pending = False
        for number in range(len(transforms)):
            transform = transforms[number]
            key, changes = context.keys[sample] ^ transform.stream, span_of(transform.changes)
            if uniform(key, 0) >= transform.probability:
                continue
            waiting = 0x3210  # The numbers of the changes to come, in four bits each.
            for left in range(transform.count, 0, -1):
                place = 4 * integer(key, _MOST_CHANGES + left, 0, left)
                chosen = waiting >> place & 15
                waiting = waiting >> place + 4 << place | waiting & (1 << place) - 1
                kind, low, high = changes[3 * chosen], changes[3 * chosen + 1], changes[3 * chosen + 2]
                pending = adjust(picture, pending, int(kind), low + (high - low) * uniform(key, 1 + chosen))
        if pending:
            apply_tables(picture.tables, picture.pixels)
    return images
