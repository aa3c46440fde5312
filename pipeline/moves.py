"""`Move`: one geometric step, such as a crop or a flip, described by plain numbers.

The kernel that moves an image, and the decoders of its masks and boxes, all compute their geometry from the same
move and the same random key, with the same functions. So they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..dataset_format.common.memory import Array
from .sizes import Side

(
    # The kinds of move. These resize a box of the image and place it on the output; see `imaging.frames`.
    WHOLE,
    CENTRE,
    RANDOM,
    LETTERBOX,
    SHORTER_SIDE,
    CHOSEN,  # The box and its place were chosen beforehand, and are in the sample's frame; see `sizes`.
    # These shift, flip or warp the image, or decide whether later moves happen; see `imaging.moving`.
    SHIFT,
    FLIP_ACROSS,
    FLIP_DOWN,
    AFFINE,
    GATE,
) = range(11)

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)

Pair = tuple[float, float]


class Move(NamedTuple):
    """A step's kind and its parameters. Unless noted, a pair is a range (low, high) from which a value is drawn."""

    kind: int
    #: The size of the output. A side that varies is a `Side`.
    height: int = 0
    width: int = 0
    #: A flip happens if the sample's first draw is in this range. If a gate's is not, the next `skip` moves are
    #: skipped.
    chance: Pair = (0.0, 0.0)
    skip: int = 0
    #: RANDOM: a share of the area. CENTRE: a share of the shorter side. AFFINE: a factor.
    scale: Pair = (1.0, 1.0)
    ratio: Pair = (1.0, 1.0)
    shorter_side: int = 0
    #: CHOSEN: the number of the output whose frame it is.
    slot: int = 0
    #: How far the content moves right and down.
    shift_x: Pair = (0.0, 0.0)
    shift_y: Pair = (0.0, 0.0)
    padding_mode: int = CONSTANT
    angle: Pair = (0.0, 0.0)
    shear_x: Pair = (0.0, 0.0)
    shear_y: Pair = (0.0, 0.0)
    #: The point (x, y) that a warp turns about, and a fixed shift (x, y) that is not rounded to whole pixels.
    centre: Pair = (0.0, 0.0)
    offset: Pair = (0.0, 0.0)
    #: The operation's random stream.
    stream: int = 0

    def settings(self) -> dict[str, Any]:
        """The move as an operation's settings.

        Their types are the same for any values, so a change compiles nothing.
        """
        return {
            name: value if isinstance(value, Side) else np.array(value, MOVE[name].base)
            for name, value in self._asdict().items()
        }


def _member_type(name: str) -> Any:
    if isinstance(Move._field_defaults.get(name), tuple):
        return "f8", (2,)
    return "u8" if name == "stream" else "i8"


MOVE = np.dtype([(name, _member_type(name)) for name in Move._fields])


def move_table(moves: Sequence[Move], stream: int) -> Array:
    """The moves as an array of records, for the decoder of a mask or boxes whose own stream is `stream`.

    That decoder gets the random key of a move as its own key XOR the record's `stream`. A size that varies is given as
    zero: it is in the sample's frame or, for a flip, is the size before the move.
    """
    moves = [move._replace(height=0, width=0) if isinstance(move.height, Side) else move for move in moves]
    return np.array([tuple(move._replace(stream=move.stream ^ stream)) for move in moves], MOVE)
