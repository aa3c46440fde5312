"""`FollowingImageDecoder`, for a second image, a depth map or an array that belongs to another output's pixels.

It only stands for other steps. An `ImageField` is decoded by the kernel of all image decoders, with the frame of the
leader's decoder, so only the crop is decoded. The remaining moves are repeated by `pipeline.transforms.repeating`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ...pipeline.imaging.frames import placement_of, zoomed
from ...pipeline.imaging.options import Fill, fill_values, interpolation_code
from ...pipeline.imaging.replay import MoveTable, image_size_of
from ...pipeline.jit.kernels import brief_kernel
from ...pipeline.memory import FRAMES
from ...pipeline.moves import GATE, MOVE, SHIFT, WHOLE, Move
from ...pipeline.planning.chains import OperationUse
from ...pipeline.planning.follower import FollowedImage, Follower
from ...pipeline.planning.following import repeating_uses
from ...pipeline.simd.span import span_at
from ...pipeline.sizes import FrameRequest, scaled_side
from ...pipeline.state import Allocation, State, checked_layout
from ...pipeline.transforms.repeating import is_plain_image
from ..array.decoders import NDArrayDecoder
from ..array.field import NDArrayField
from ..builtin_decoder import BuiltinDecoder
from .framed_decoders import FramedDecoder, Problem
from .framing import NONE_FOUND

_LARGEST_SCALE = 1024


class FollowingImageDecoder(BuiltinDecoder, Follower, builtin="FollowingImageDecoder"):
    """Decodes a second image, or an array, and crops, resizes, flips and warps it as another output's image is.

    The field is an `ImageField`, or an array of two axes or of three with a stated layout. Colour transforms are not
    repeated. A crop at the images' own resolution gives the stored pixels exactly.

    Args:
        follow: The name of the image output. True is the only other one.
        scale: How many times larger than that image it is, along each side, both as stored and as it comes out.
        interpolation: "nearest", "bilinear" or "bicubic". By default an 8-bit image is resized as the image that it
            follows, and anything else, such as depth, takes the nearest value.
        fill: The value of what padding or a warp uncovers, or one for each channel.
        layout: For an array of three axes, "hwc" or "chw", if its field does not state that.
    """

    _field_types = ("image", "array")

    def __init__(
        self,
        follow: str | bool = True,
        *,
        scale: int = 1,
        interpolation: Any = None,
        fill: Fill = 0,
        layout: str | None = None,
    ) -> None:
        self._set_follow(follow)
        if isinstance(scale, float) and 0 < scale < 1:
            raise UsageError(
                f"scale must be a whole number, not {scale}, so that crops fall on the pixels of both images. Give the "
                f"smaller image the crop, and let the larger follow it with scale={round(1 / scale)}"
            )
        self.scale, self.layout = whole_number("scale", scale, 1, _LARGEST_SCALE), checked_layout(layout)
        self.interpolation, self.fill = interpolation, fill
        interpolation_code("nearest" if interpolation is None else interpolation)
        fill_values(fill)

    @property
    def _image_scale(self) -> int:  # type: ignore[override]
        return self.scale

    def declare_state_and_memory(self, previous_state: State) -> NoReturn:
        raise PipelineError("it is a decoder, so it must be the first step of a Loader's pipeline")

    def generate_code(self) -> Callable[..., Any]:
        raise NotImplementedError

    def _expansion(self, use: OperationUse) -> list[OperationUse]:
        if (followed := self._followed) is None:
            raise PipelineError("it follows no image. Give follow= the name of an image output, or use another decoder")
        first = followed.moves[0] if followed.moves else Move(GATE)
        decoder: Any
        if isinstance(self.field, NDArrayField):
            decoder, size = self._array_decoder(followed)
            is_plain = is_plain_image(self.field.shape, self.field.dtype, decoder.layout or "hwc")
            start = int(first.kind == WHOLE and size == (first.height * self.scale, first.width * self.scale))
        else:
            is_plain = is_plain_image((0, 0, self.field.channels), getattr(self.field, "dtype", np.uint8), "hwc")
            start = int(first.kind < SHIFT)
            own = followed.interpolations[0] if start and is_plain else "nearest"
            decoder = _FollowingCrop(self.scale, own if self.interpolation is None else self.interpolation, self.fill)
        interpolation = "nearest" if self.interpolation is None and not is_plain else self.interpolation
        later = repeating_uses(followed, start, self.scale, interpolation, self.fill, is_plain)
        return [OperationUse(decoder, self._stream), *later]

    def _array_decoder(self, followed: FollowedImage) -> tuple[Any, tuple[int, ...]]:
        """The decoder of an array, and the array's height and width, which are checked."""
        shape, layout = self.field.shape, self.layout or self.field.layout
        if len(shape) not in (2, 3) or self.field._is_ragged:
            raise PipelineError(
                f"it follows with arrays of one shape, of two or three axes, but the field has {shape}. Store images "
                "of different sizes in an ImageField"
            )
        if len(shape) == 3 and layout is None:
            raise PipelineError(f"nothing says which axis of {shape} holds the channels. Pass layout='hwc' or 'chw'")
        heights, widths = (followed.source.entry.range_of(side) for side in ("height", "width"))
        sizes = [followed.size] if followed.size else [(heights.low, widths.low), (heights.high, widths.high)]
        own = shape[1:] if len(shape) == 3 and layout == "chw" else shape[:2]
        for size in sizes if len(followed.source.storage) else ():
            if own != (size[0] * self.scale, size[1] * self.scale):
                raise PipelineError(_misfit(own, size, self.scale, followed.output))
        return NDArrayDecoder(layout=layout), own


def _misfit(own: tuple[int, ...], leader: tuple[int, ...], scale: int, name: str) -> str:
    expected, fitting = (leader[0] * scale, leader[1] * scale), own[0] // max(leader[0], 1)
    cure = f"Store it at that size, for example by cutting off its spare rows and columns, or resizing {name!r}"
    if own == (leader[0] * fitting, leader[1] * fitting):
        cure = f"Pass scale={fitting}"
    elif 0 < own[0] < leader[0] and own[0] * leader[1] == own[1] * leader[0] and leader[0] % own[0] == 0:
        cure = f"Give the smaller image the crop, and let {name!r} follow it with scale={leader[0] // own[0]}"
    elif own == expected[::-1]:
        cure = "If EXIF data turned only one of the two, write both with apply_orientation=False"
    return f"its height and width are {own}, but {name!r} has {leader}, so scale={scale} needs {expected}. {cure}"


class _FollowingCrop(FramedDecoder, Follower, builtin="FollowingCrop"):
    """Decodes an image with the frames that the leader's first move gives, times `zoom`."""

    _followed: FollowedImage

    def __init__(self, zoom: int, interpolation: Any, fill: Fill) -> None:
        self.zoom, self.interpolation, self.fill = zoom, interpolation, fill

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        moves, entry = self._followed.moves, self._followed.source.entry
        # Without a move that resizes, the leader's decoder gives images as they are stored, all of one size.
        stored = self._followed.size or (entry.range_of("height").high, entry.range_of("width").high)
        self._first = moves[0] if moves and moves[0].kind < SHIFT else Move(WHOLE, *stored)
        self._leader = MoveTable(**self._following_settings([self._first]))
        return super().declare_state_and_memory(previous_state)

    def _move(self) -> Move:
        return super()._move()._replace(needs_centres=self._first.needs_centres)

    def _size(self) -> tuple[int, int]:
        return scaled_side(self._first.height, self.zoom), scaled_side(self._first.width, self.zoom)

    def _most_scale(self, tallest: int, widest: int) -> float:
        height, width = self._followed.size or (tallest // self.zoom + 1, widest // self.zoom + 1)
        if self._followed.size is not None:
            return max(height / self._first.height, width / self._first.width)
        return float(self._followed.decoder._most_scale(height, width))

    def _apply_rule(self, request: FrameRequest) -> Problem | None:
        frames, found = request.frames, np.zeros(2, np.int64)
        sample = follow_frames(frames, request.keys, request.storage_state, self._leader, self.zoom, found)
        if sample == NONE_FOUND:
            return None
        own = frames[["source_height", "source_width"]][sample].tolist()
        return sample, _misfit(own, tuple(found.tolist()), self.zoom, self._followed.output)

    def _describe(self) -> str:
        steps = super()._describe().replace(type(self).__name__, "FollowingImageDecoder")
        return f"{steps}, following {self._followed.output!r}"


@brief_kernel
def follow_frames(frames: Array, keys: Array, storage_state: Array, leader: MoveTable, zoom: int, found: Array) -> int:
    """Returns the first sample whose two sizes do not fit, and then leaves its leader's size in `found`."""
    for sample in range(len(frames)):
        frame, move = frames[sample], span_at(leader.moves, leader.num_moves, MOVE)[0]
        height, width = image_size_of(leader, storage_state, sample)
        if frame.source_height != height * zoom or frame.source_width != width * zoom:
            found[0], found[1] = height, width
            return sample
        placed = placement_of(move, height, width, keys[sample] ^ move.stream, storage_state[sample, FRAMES])
        frame.top, frame.box_height, frame.resized_height, frame.offset_y = zoomed(placed[0], zoom)
        frame.left, frame.box_width, frame.resized_width, frame.offset_x = zoomed(placed[1], zoom)
        frame.height, frame.width = placed[2] * zoom, placed[3] * zoom
    return NONE_FOUND
