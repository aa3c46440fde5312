"""The colour transforms. They take uint8 images, gray or RGB, and give what torchvision gives on PIL images.

Each describes itself as a list of changes. Neighbours in a pipeline are fused, and one kernel makes all their changes.
"""

from __future__ import annotations

import numbers
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ...dataset_format.common.arguments import probability, real_number, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Role
from ..context import Context
from ..imaging import colours
from ..imaging.colours import adjust, open_picture, scratch_size
from ..imaging.tones import apply_tables
from ..jit.draws import integer, uniform
from ..jit.kernels import kernel
from ..simd.span import span_of
from ..state import Allocation, AllocationQuery, State
from .base import image_shape, is_deep_field, require_bytes

Jitter: TypeAlias = float | Sequence[float] | None

#: Factors are limited to this. It is far beyond any use, and a level times it is still finite in float32.
_LARGEST_FACTOR = 1e30
#: `ColorJitter` makes the most changes of any one transform.
_MOST_CHANGES = 4
#: One transform of a fused step, as the kernel reads it. The step's key XOR `stream` is that transform's own key.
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
    """The base of transforms that change gray or RGB images in place. Their `dst` is only scratch memory."""

    per_sample = True
    with_context = True
    _role = Role.PIXELS

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_bytes(previous_state, is_deep=is_deep_field(self))
        self._shape = image_shape(previous_state)
        return previous_state, AllocationQuery((scratch_size(previous_state.nbytes),), np.uint8)


class Adjusting(PixelTransform):
    """The base of the colour transforms. With probability `p`, one makes all its changes, in a random order."""

    keeps_geometry = True
    takes_any_size = True
    p = 1.0

    _absorbed: tuple[Adjusting, ...] = ()

    @abstractmethod
    def _changes(self) -> list[Change]:
        """The changes to make. This also checks the settings, since users may assign new ones between epochs."""

    def generate_code(self) -> Callable[..., Any]:
        return adjust_images

    def settings(self) -> Array:
        rows = []
        for transform in (self, *self._absorbed):
            changes = transform._changes()
            padded = [*changes, *[Change(0)] * (_MOST_CHANGES - len(changes))]
            rows.append((transform._stream ^ self._stream, probability("p", transform.p), len(changes), padded))
        return np.array(rows, _TRANSFORM)

    def _absorb(self, following: BuiltinOperation) -> bool:
        if isinstance(following, Adjusting):
            self._absorbed = (*self._absorbed, following)
        return isinstance(following, Adjusting)

    def _describe(self) -> str:
        return " + ".join(type(transform).__name__ for transform in (self, *self._absorbed))


class ColorJitter(Adjusting, builtin="ColorJitter"):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: A range (low, high) of factors, or a number `x` for the range `max(0, 1 - x)` to `1 + x`.
        contrast: Likewise.
        saturation: Likewise.
        hue: A range of turns of the colour wheel, within -0.5 to 0.5, or a number `x` for `-x` to `x`.
    """

    def __init__(
        self, brightness: Jitter = None, contrast: Jitter = None, saturation: Jitter = None, hue: Jitter = None
    ) -> None:
        self.brightness, self.contrast, self.saturation, self.hue = brightness, contrast, saturation, hue
        self._changes()

    def _changes(self) -> list[Change]:
        return [
            *_jitter(colours.BRIGHTNESS, "brightness", self.brightness),
            *_jitter(colours.CONTRAST, "contrast", self.contrast),
            *_jitter(colours.SATURATION, "saturation", self.saturation),
            *_jitter(colours.HUE, "hue", self.hue),
        ]


def _jitter(kind: int, name: str, value: Any) -> list[Change]:
    """The change for one argument of `ColorJitter`, or none if that argument leaves images as they are."""
    centre, least, most = (0, -0.5, 0.5) if kind == colours.HUE else (1, 0, None)
    if value is None or isinstance(value, numbers.Number):
        reach = real_number(name, value or 0, 0, most)
        low, high = max(centre - reach, least), centre + reach
    else:
        try:
            low, high = value
        except (TypeError, ValueError):
            raise UsageError(f"{name} must be a number or a pair (low, high), not {value!r}") from None
        if real_number(name, low, least, most) > real_number(name, high, least, most):
            raise UsageError(f"{name} must be a pair with low <= high, not {value!r}")
    return [] if low == high == centre else [Change(kind, min(low, _LARGEST_FACTOR), min(high, _LARGEST_FACTOR))]


class Occasional(Adjusting):
    """The base of the transforms that make one change, with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability("p", p)
        self._changes()


class RandomGrayscale(Occasional, builtin="RandomGrayscale"):
    """Turns each image gray with probability `p`. It keeps its number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _changes(self) -> list[Change]:
        return [Change(colours.SATURATION)]


class RandomSolarize(Occasional, builtin="RandomSolarize"):
    """With probability `p`, inverts the levels of at least `threshold`, which runs from 0 to 256."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = threshold
        super().__init__(p)

    def _changes(self) -> list[Change]:
        threshold = real_number("threshold", self.threshold, 0, 256)
        if 0 < threshold < 1:
            raise UsageError(
                f"threshold={threshold} looks like one for pixels from 0 to 1, but these run from 0 to 255. "
                f"Give {threshold * 255:g}"
            )
        return [Change(colours.SOLARIZE, threshold, threshold)]


class RandomPosterize(Occasional, builtin="RandomPosterize"):
    """With probability `p`, keeps only the highest `bits` of each level, from 0 to 8."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = bits
        super().__init__(p)

    def _changes(self) -> list[Change]:
        bits = whole_number("bits", self.bits, 0, 8)
        return [Change(colours.POSTERIZE, bits, bits)]


class RandomInvert(Occasional, builtin="RandomInvert"):
    """Turns each image into its negative with probability `p`."""

    def _changes(self) -> list[Change]:
        return [Change(colours.SOLARIZE)]


class RandomAutocontrast(Occasional, builtin="RandomAutocontrast"):
    """With probability `p`, stretches each channel so that its levels run from 0 to 255."""

    def _changes(self) -> list[Change]:
        return [Change(colours.AUTOCONTRAST)]


class RandomEqualize(Occasional, builtin="RandomEqualize"):
    """With probability `p`, flattens the histogram of each channel."""

    def _changes(self) -> list[Change]:
        return [Change(colours.EQUALIZE)]


class RandomAdjustSharpness(Occasional, builtin="RandomAdjustSharpness"):
    """With probability `p`, changes the sharpness: a factor of 0 blurs, 1 changes nothing, and 2 sharpens."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = sharpness_factor
        super().__init__(p)

    def _changes(self) -> list[Change]:
        factor = min(real_number("sharpness_factor", self.sharpness_factor, 0), _LARGEST_FACTOR)
        return [Change(colours.SHARPNESS, factor, factor)]


class _RandomFactor(Occasional):
    """The base of FFCV's colour transforms, each of which makes one of `ColorJitter`'s changes."""

    _kind: ClassVar[int]

    def __init__(self, magnitude: float, p: float = 0.5) -> None:
        self.magnitude = magnitude
        super().__init__(p)

    def _changes(self) -> list[Change]:
        return _jitter(self._kind, "magnitude", real_number("magnitude", self.magnitude, 0))


class RandomBrightness(_RandomFactor, builtin="RandomBrightness"):
    """With probability `p`, scales the brightness by a factor from `max(0, 1 - magnitude)` to `1 + magnitude`."""

    _kind = colours.BRIGHTNESS


class RandomContrast(_RandomFactor, builtin="RandomContrast"):
    """With probability `p`, scales the contrast by a factor from `max(0, 1 - magnitude)` to `1 + magnitude`."""

    _kind = colours.CONTRAST


class RandomSaturation(_RandomFactor, builtin="RandomSaturation"):
    """With probability `p`, scales the saturation by a factor from `max(0, 1 - magnitude)` to `1 + magnitude`."""

    _kind = colours.SATURATION


@kernel
def adjust_images(images: Array, dst: Array, context: Context) -> Array:
    transforms = span_of(context.settings)
    for sample in range(len(images)):
        picture = open_picture(span_of(images[sample]), images.shape[2], images.shape[3], span_of(dst[sample]))
        pending = False  # Whether look-up tables hold changes that have not been applied to the pixels yet.
        for number in range(len(transforms)):
            transform = transforms[number]
            key, changes = context.keys[sample] ^ transform.stream, span_of(transform.changes)
            if uniform(key, 0) >= transform.probability:
                continue
            # The changes are shuffled by drawing them one at a time from `waiting`, which lists their numbers
            # in four bits each, so that no array is needed.
            waiting = 0x3210
            for left in range(transform.count, 0, -1):
                place = 4 * integer(key, _MOST_CHANGES + left, 0, left)
                chosen = waiting >> place & 15
                waiting = waiting >> place + 4 << place | waiting & (1 << place) - 1
                kind, low, high = changes[3 * chosen], changes[3 * chosen + 1], changes[3 * chosen + 2]
                pending = adjust(picture, pending, int(kind), low + (high - low) * uniform(key, 1 + chosen))
        if pending:
            apply_tables(picture.tables, picture.pixels)
    return images
