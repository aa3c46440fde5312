"""`Move`: a geometric step as plain numbers.

An image's kernel and the decoders of its masks and boxes all work from the same move and the same
random key, through the same functions, so they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..dataset_format.common.memory import Array

(
    # These resize a box of the image and place it on the output; see `imaging.frames`.
    WHOLE,
    CENTRE,
    RANDOM,
    LETTERBOX,
    SHORTER_SIDE,
    # And these do not; see `imaging.moving`.
    SHIFT,
    FLIP_ACROSS,
    FLIP_DOWN,
    AFFINE,
    GATE,
) = range(10)

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)

Pair = tuple[float, float]


class Move(NamedTuple):
    """Pairs are ranges to draw from, unless noted."""

    kind: int
    #: The size of the output.
    height: int = 0
    width: int = 0
    #: Flips and gates act if draw 0 is in this range. A gate that stays shut skips the next `skip` moves.
    chance: Pair = (0.0, 0.0)
    skip: int = 0
    #: RANDOM: a share of the area. CENTRE: a share of the shorter side. AFFINE: a factor.
    scale: Pair = (1.0, 1.0)
    ratio: Pair = (1.0, 1.0)
    shorter_side: int = 0
    #: How far the content moves right and down.
    shift_x: Pair = (0.0, 0.0)
    shift_y: Pair = (0.0, 0.0)
    padding_mode: int = CONSTANT
    angle: Pair = (0.0, 0.0)
    shear_x: Pair = (0.0, 0.0)
    shear_y: Pair = (0.0, 0.0)
    #: (x, y), and a shift that is not rounded to whole pixels.
    centre: Pair = (0.0, 0.0)
    offset: Pair = (0.0, 0.0)
    #: The operation's random stream.
    stream: int = 0

    def settings(self) -> dict[str, Any]:
        """With the same types for any values, so that nothing is compiled again."""
        return {name: np.array(value, MOVE[name].base) for name, value in self._asdict().items()}


def _member_type(name: str) -> Any:
    if isinstance(Move._field_defaults.get(name), tuple):
        return "f8", (2,)
    return "u8" if name == "stream" else "i8"


MOVE = np.dtype([(name, _member_type(name)) for name in Move._fields])


def move_table(moves: Sequence[Move], stream: int) -> Array:
    """Records for an operation of the given stream: its key XOR a record's `stream` is that move's key."""
    return np.array([tuple(move._replace(stream=move.stream ^ stream)) for move in moves], MOVE)
