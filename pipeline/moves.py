"""`Move`: one geometric step, such as a crop or a flip, described by plain numbers.

The kernel that moves an image, and the decoders of its masks and boxes, all compute their geometry from the same
move and the same random key, with the same functions. So they cannot disagree.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..dataset_format.common.arguments import image_size, probability, real_number, whole_number
from ..dataset_format.common.errors import UsageError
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
    MOSAIC,  # It joins four images of a batch; see `imaging.placing`.
) = range(12)

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)

#: The number of draws, and of parameters, that the function of `Move.matrix` gets.
MATRIX_NUMBERS = 8

Pair = tuple[float, float]


class Move(NamedTuple):
    """One geometric step, which `Operation.declare_geometry` returns so that masks and boxes can repeat it.

    Make one with `Move.flip`, `Move.shift` or `Move.matrix`. Its members are not public.
    """

    # Unless noted, a pair is a range (low, high) from which a value is drawn.
    kind: int
    # The size of the output. A side that varies is a `Side`.
    height: int = 0
    width: int = 0
    # A flip happens if the sample's first draw is in this range. If a gate's is not, the next `skip` moves are
    # skipped.
    chance: Pair = (0.0, 0.0)
    skip: int = 0
    # RANDOM: a share of the area. CENTRE: a share of the shorter side. AFFINE: a factor.
    scale: Pair = (1.0, 1.0)
    ratio: Pair = (1.0, 1.0)
    shorter_side: int = 0
    # CHOSEN: the number of the output whose frame it is.
    slot: int = 0
    # How far the content moves right and down.
    shift_x: Pair = (0.0, 0.0)
    shift_y: Pair = (0.0, 0.0)
    padding_mode: int = CONSTANT
    angle: Pair = (0.0, 0.0)
    shear_x: Pair = (0.0, 0.0)
    shear_y: Pair = (0.0, 0.0)
    # The point (x, y) that a warp turns about, and a fixed shift (x, y) that is not rounded to whole pixels.
    centre: Pair = (0.0, 0.0)
    offset: Pair = (0.0, 0.0)
    # The operation's random stream.
    stream: int = 0
    # For an image that is this many times larger than the one it follows. The draws are made at that one's size.
    zoom: int = 1
    # AFFINE: the address of a user's function that gives the matrix, if any, and the numbers to pass to it.
    function: int = 0
    parameters: tuple[float, ...] = (0.0,) * MATRIX_NUMBERS
    # CHOSEN: whether a box is dropped if its centre is outside the box of the image that is kept.
    needs_centres: bool = False
    # MOSAIC: whether the images are letterboxed, and their borders are to be left out.
    trims: bool = False

    @classmethod
    def flip(cls, p: float, *, vertical: bool = False) -> Move:
        """The image is mirrored, from left to right or else `vertical`ly, if `context.uniform(sample, 0) < p`."""
        return cls(FLIP_DOWN if vertical else FLIP_ACROSS, chance=(0.0, probability("p", p)))

    @classmethod
    def shift(cls, size: tuple[int, int], down: tuple[int, int], right: tuple[int, int]) -> Move:
        """The image's top left pixel lands on an output of `size` at a random place: a crop, a padding or a shift.

        Its row is `context.integer(sample, 0, *down)` and its column `context.integer(sample, 1, *right)`. These are
        negative for a crop.
        """
        (top, bottom), (left, end) = ([whole_number("down and right", n) for n in pair] for pair in (down, right))
        if bottom <= top or end <= left or max(map(abs, (top, bottom, left, end))) > 2**31:
            raise UsageError(f"down and right must be ranges (low, high) with low < high, not {down} and {right}")
        return cls(SHIFT, *image_size("size", size), shift_y=(top, bottom - 1), shift_x=(left, end - 1))

    @classmethod
    def matrix(cls, size: tuple[int, int], function: Callable[..., Any], parameters: Sequence[float] = ()) -> Move:
        """Any affine map to an output of `size`. Pixel (x, y) covers the square from (x, y) to (x + 1, y + 1).

        `function(draws, parameters)` returns (a, b, c, d, e, f), which take (x, y) to (ax + by + c, dx + ey + f).
        It gets two arrays of 8 floats: `draws[n]` is `context.uniform(sample, n)`, and `parameters` starts with
        those given here. numba compiles it once, so keep numbers that change in `parameters`.
        """
        from .jit.user_matrix import matrix_address

        numbers = [real_number("each of parameters", number) for number in parameters]
        numbers += [0.0] * (MATRIX_NUMBERS - whole_number("the number of parameters", len(numbers), 0, MATRIX_NUMBERS))
        address = matrix_address(function, MATRIX_NUMBERS)
        return cls(AFFINE, *image_size("size", size), function=address, parameters=tuple(numbers))

    def _settings(self) -> dict[str, Any]:
        """The move as an operation's settings.

        Their types are the same for any values, so a change compiles nothing.
        """
        return {
            name: value if isinstance(value, Side) else np.array(value, MOVE[name].base)
            for name, value in self._asdict().items()
        }


# The members may change, so `help` and the reference do not offer them as arguments.
Move.__signature__ = inspect.Signature([inspect.Parameter("members", inspect.Parameter.VAR_POSITIONAL)])  # type: ignore[attr-defined]


def _member_type(name: str) -> Any:
    if isinstance(default := Move._field_defaults.get(name), tuple):
        return "f8", (len(default),)
    return "u8" if name == "stream" else "i8"


MOVE = np.dtype([(name, _member_type(name)) for name in Move._fields])


def move_table(moves: Sequence[Move], stream: int) -> Array:
    """The moves as an array of records, for the decoder of a mask or boxes whose own stream is `stream`.

    That decoder gets the random key of a move as its own key XOR the record's `stream`. A size that varies is given as
    zero: it is in the sample's frame or, for a flip, is the size before the move.
    """
    moves = [move._replace(height=0, width=0) if isinstance(move.height, Side) else move for move in moves]
    return np.array([tuple(move._replace(stream=move.stream ^ stream)) for move in moves], MOVE)
