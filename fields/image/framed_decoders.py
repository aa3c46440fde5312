"""The image decoders that choose each sample's crop and size before they decode it; see `pipeline.sizes`.

They run the kernel of all image decoders, which decodes only the crop.
"""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from ...dataset_format.common.arguments import image_size, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError, UsageError, describe_exception
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import member_offset
from ...pipeline.clips import field_of_samples
from ...pipeline.compiler import Compiler
from ...pipeline.imaging.options import Fill, fill_values, interpolation_code
from ...pipeline.jit.draws import seed_generators
from ...pipeline.jit.kernels import COMPILE_ERRORS, compile_for
from ...pipeline.memory import STATE_COLUMNS
from ...pipeline.moves import CHOSEN, Move
from ...pipeline.sizes import FRAME, FrameRequest, Patching, Side
from . import framing
from .decoders import ImageDecoder
from .framing import NONE_FOUND

#: The position of a sample in its batch, and why it cannot have a frame.
Problem: TypeAlias = tuple[int, str | BaseException]

_LONGEST_SIDE = 1 << 20


class FramedDecoder(ImageDecoder):
    """The base of these decoders. A subclass names the kernel that chooses its frames, and that kernel's settings."""

    #: What the sides of a padded batch are multiples of.
    multiple_of = 1

    _chooses_frames = True
    #: If this is set, a batch that would need padding is an error, and this is the advice.
    _padding_refusal = ""
    _rule: ClassVar[Callable[[Array, Array, Array], None] | None] = None

    @abstractmethod
    def _size(self) -> tuple[int, int]:
        """The height and the width of a sample. Where they vary, they are `Side`s."""

    def _rule_settings(self, request: FrameRequest) -> Sequence[int]:
        return ()

    def _move(self) -> Move:
        return Move(CHOSEN, *self._size(), slot=self._slot)

    def settings(self) -> dict[str, Any]:
        frames, integers = np.empty(0, FRAME), np.empty(0, np.int64)
        compile_for(framing.start_frames, frames, integers.reshape(0, STATE_COLUMNS), 0, 0, 0)
        compile_for(framing.finish_frames, frames, 0, 0, 0)
        if (rule := type(self)._rule) is not None:
            compile_for(rule, frames, integers.view(np.uint64), integers)
        source = field_of_samples(self._source)
        offset = source.storage.description.record_offset(source.number)
        self._stored = offset + member_offset(source.entry.record_type, "height"), *self._largest_stored()
        self._limits = self.multiple_of, *map(int, self._size())
        return super().settings()

    def _choose_frames(self, request: FrameRequest) -> Problem | None:
        frames = request.frames
        if (sample := framing.start_frames(frames, request.storage_state, *self._stored)) != NONE_FOUND:
            return sample, CorruptDatasetError("the image's record does not fit the file's description")
        if (problem := self._apply_rule(request)) is not None:
            return problem
        if (sample := framing.finish_frames(frames, *self._limits)) != NONE_FOUND:
            box = frames[["top", "left", "box_height", "box_width"]][sample].tolist()
            return sample, (
                f"the box (top, left, height, width) = {box} does not lie within the image, which has a height of "
                f"{frames[sample]['source_height']} and a width of {frames[sample]['source_width']}. "
                "Choose a box of at least one pixel inside the image"
            )
        if self._padding_refusal and (is_padded := frames["area"] < frames["batch_area"]).any():
            sample = int(is_padded.argmax())
            size = frames[["height", "width"]][sample].tolist()
            return sample, f"its size, {size}, differs from others in its batch. {self._padding_refusal}"
        return None

    def _apply_rule(self, request: FrameRequest) -> Problem | None:
        if (rule := type(self)._rule) is not None:
            rule(request.frames, request.keys, np.array(self._rule_settings(request), np.int64))
        return None

    def _largest_stored(self) -> tuple[int, int]:
        return self._sides("height").high, self._sides("width").high

    def _varying(self, tallest: int, widest: int) -> tuple[Side, Side]:
        return Side(tallest, self._slot, "height"), Side(widest, self._slot, "width")

    def _padded(self, tallest: int, widest: int) -> tuple[Side, Side]:
        """Sides that differ within a batch, and are padded to the largest in it."""
        sides = self._varying(tallest, widest)
        for side in sides:
            side.padded = Side(side + -side % self.multiple_of, self._slot, f"batch_{side.member}")
        return sides

    def _set_interpolation(self, interpolation: Any) -> None:
        interpolation_code(interpolation)
        self.interpolation = interpolation


class RandomCropRGBImageDecoder(FramedDecoder, builtin="RandomCropRGBImageDecoder"):
    """Decodes a random box at the image's own resolution, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        resize_size: A length to resize the shorter side to first, as torchvision's `Resize` does.
        pad_if_needed: Whether an image that is smaller than that is put at a random place, as torchvision's
            `RandomCrop` does. Otherwise it raises an error.
        fill: The level around such an image, or one for each channel. A mask's is set by `MaskDecoder`.
        interpolation: For `resize_size`: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    _rule = framing.crop_at_random
    _is_central = False

    def __init__(
        self,
        output_size: int | tuple[int, int],
        *,
        resize_size: int | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        interpolation: Any = "bilinear",
    ) -> None:
        fill_values(fill)
        self._set_interpolation(interpolation)
        self.resize_size = None if resize_size is None else whole_number("resize_size", resize_size, 1, _LONGEST_SIDE)
        self.output_size, self.pad_if_needed, self.fill = image_size("output_size", output_size), pad_if_needed, fill

    def _size(self) -> tuple[int, int]:
        return self.output_size

    def _rule_settings(self, request: FrameRequest) -> Sequence[int]:
        return *self.output_size, self.resize_size or 0, self._is_central

    def _most_scale(self, tallest: int, widest: int) -> float:
        return 2 * min(tallest, widest) / self.resize_size if self.resize_size else 1.0

    def _apply_rule(self, request: FrameRequest) -> Problem | None:
        super()._apply_rule(request)
        (height, width), frames = self.output_size, request.frames
        is_small = (frames["resized_height"] < height) | (frames["resized_width"] < width)
        if self.pad_if_needed or not is_small.any():
            return None
        sample, kind = int(is_small.argmax()), "resized" if self.resize_size else "source"
        size = frames[[f"{kind}_height", f"{kind}_width"]][sample].tolist()
        return sample, (
            f"the image's height and width are {size}{' after resizing' * bool(self.resize_size)}, so a crop of "
            f"{self.output_size} does not fit in it. Pass pad_if_needed=True, choose a smaller crop, or leave the "
            "sample out with the loader's indices="
        )


class PaddedRGBImageDecoder(FramedDecoder, builtin="PaddedRGBImageDecoder"):
    """Decodes whole images, unresized, as uint8 of shape (B, H, W, C), where H and W are the largest in the batch.

    Transforms see each image at its own size. It is then padded with zeros at the right and the bottom, so the
    padding is zero even after normalising. `PixelMaskDecoder` tells where it is.

    Args:
        multiple_of: H and W are rounded up to multiples of this.
    """

    def __init__(self, *, multiple_of: int = 1) -> None:
        self.multiple_of = whole_number("multiple_of", multiple_of, 1, _LONGEST_SIDE)

    def _size(self) -> tuple[int, int]:
        return self._padded(*self._largest_stored())

    def _most_scale(self, tallest: int, widest: int) -> float:
        return 1.0


class ShortestSideRGBImageDecoder(FramedDecoder, builtin="ShortestSideRGBImageDecoder"):
    """Resizes whole images by their shorter side, as DETR does, and pads them as `PaddedRGBImageDecoder` does.

    Args:
        min_size: The length of the shorter side, or several lengths, of which one is drawn for each image.
        max_size: An image whose longer side would exceed this is made smaller. None sets no limit.
        multiple_of: The batch's height and width are rounded up to multiples of this.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    _rule = framing.resize_shortest_side

    def __init__(
        self,
        min_size: int | Sequence[int] = 800,
        max_size: int | None = 1333,
        *,
        multiple_of: int = 1,
        interpolation: Any = "bilinear",
    ) -> None:
        choices: Any = min_size if isinstance(min_size, Iterable) else [min_size]
        self.min_size = tuple(whole_number("min_size", size, 1, _LONGEST_SIDE) for size in choices)
        if not self.min_size:
            raise UsageError("min_size must be a length, or a list of at least one")
        self.max_size = None if max_size is None else whole_number("max_size", max_size, 1, _LONGEST_SIDE)
        self.multiple_of = whole_number("multiple_of", multiple_of, 1, _LONGEST_SIDE)
        self._set_interpolation(interpolation)

    def _size(self) -> tuple[int, int]:
        heights, widths = self._sides("height"), self._sides("width")
        ratios = heights.high / widths.low, widths.high / heights.low
        longest = (math.ceil(max(self.min_size) * max(ratio, 1)) for ratio in ratios)
        return self._padded(*(min(side, self.max_size or side) for side in longest))

    def _rule_settings(self, request: FrameRequest) -> Sequence[int]:
        return self.max_size or 0, *self.min_size

    def _most_scale(self, tallest: int, widest: int) -> float:
        return 2 * max(min(tallest, widest) / min(self.min_size), max(tallest, widest) / (self.max_size or math.inf))


class BucketRGBImageDecoder(FramedDecoder, builtin="BucketRGBImageDecoder"):
    """Resizes each image until it just covers its batch's bucket and crops it to that, as uint8 of shape (B, H, W, C).

    The loader's order must be an `AspectBucketOrder`.

    Args:
        random_crop: Whether the crop is at a random place. Otherwise it is in the centre.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    _rule = framing.fit_and_crop

    def __init__(self, random_crop: bool = False, *, interpolation: Any = "bilinear") -> None:
        if not isinstance(random_crop, bool | np.bool_):
            raise UsageError(f"random_crop is True or False, not {random_crop!r}. The sizes go in AspectBucketOrder")
        self.random_crop = random_crop
        self._set_interpolation(interpolation)

    def _size(self) -> tuple[int, int]:
        if not self._buckets:
            raise PipelineError(
                "it takes each batch's size from the loader's order. Give the loader "
                f"order=AspectBucketOrder({self._entry.name!r}, area=512 * 512), or one with your own sizes="
            )
        return self._varying(*map(max, zip(*self._buckets, strict=True)))

    def _rule_settings(self, request: FrameRequest) -> Sequence[int]:
        # A preview or a filter takes samples in another order. Its batch gets the bucket that suits the first image.
        ratio = request.frames[0]["box_width"] / request.frames[0]["box_height"]
        bucket = request.bucket or min(self._buckets, key=lambda size: abs(math.log(size[1] / size[0] / ratio)))
        return *bucket, *bucket, False, self.random_crop

    def _most_scale(self, tallest: int, widest: int) -> float:
        return 2 * max(min(tallest / height, widest / width) for height, width in self._buckets)


class PatchRGBImageDecoder(FramedDecoder, builtin="PatchRGBImageDecoder"):
    """Resizes each image, at nearly its own aspect ratio, to as many square patches as are allowed (NaFlex).

    A batch is uint8 of shape (B, max_patches, patch_size * patch_size * C), as from SigLIP 2's processor. Transforms
    see the image before it is cut, and unused places are zeros. After `ToTorchImage`, each patch has its channels
    first. `PixelMaskDecoder` tells which places are used, and `GeometryDecoder(values="grid")` the grid's shape.

    Args:
        patch_size: The side of a patch, in pixels.
        max_patches: The most patches in an image.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    _rule = framing.fit_patches
    #: False in a preview, which shows the images as they are before they are cut.
    _cuts = True

    def __init__(self, patch_size: int = 16, max_patches: int = 256, *, interpolation: Any = "bilinear") -> None:
        self.patch_size = whole_number("patch_size", patch_size, 1, _LONGEST_SIDE)
        self.max_patches = whole_number("max_patches", max_patches, 1, _LONGEST_SIDE)
        self._set_interpolation(interpolation)

    def _size(self) -> tuple[int, int]:
        heights, widths = self._sides("height"), self._sides("width")
        # A side of n patches is over n - 1 patches long before rounding, which bounds the other side from below.
        ratios = heights.high / widths.low, widths.high / heights.low
        counts = (min(math.ceil(math.sqrt(self.max_patches * ratio)) + 1, self.max_patches) for ratio in ratios)
        tallest, widest = (count * self.patch_size for count in counts)
        if not self._cuts:
            return self._padded(tallest, widest)
        sides = self._varying(tallest, widest)
        for side in sides:
            side.patching = Patching(self.patch_size, self.max_patches)
        return sides

    def _rule_settings(self, request: FrameRequest) -> Sequence[int]:
        return self.patch_size, self.max_patches

    def _most_scale(self, tallest: int, widest: int) -> float:
        by_area, by_side = math.sqrt(tallest * widest / self.max_patches), max(tallest, widest) / self.max_patches
        return 4 * max(by_area, by_side) / self.patch_size


class CustomCropRGBImageDecoder(FramedDecoder, builtin="CustomCropRGBImageDecoder"):
    """Decodes only the box that your function picks, and resizes it, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        choose_box: `choose_box(height, width, index)` gets an image's size and its sample's index, and returns the
            whole numbers (top, left, height, width). It is compiled with numba. Its draws from `np.random` and
            `random` follow the loader's seed.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    def __init__(
        self, output_size: int | tuple[int, int], choose_box: Callable[..., Any], *, interpolation: Any = "bilinear"
    ) -> None:
        if isinstance(choose_box, type) or not hasattr(getattr(choose_box, "py_func", choose_box), "__code__"):
            raise UsageError(f"choose_box must be a plain function of (height, width, index), not {choose_box!r}")
        self.output_size, self.choose_box = image_size("output_size", output_size), choose_box
        self._identity = object()
        self._set_interpolation(interpolation)

    def _planned_copy(self) -> Self:
        planned = super()._planned_copy()
        planned._identity = self._identity
        return planned

    def settings(self) -> dict[str, Any]:
        self._choose_boxes = _box_chooser(self.choose_box, Compiler.is_enabled, self._identity)
        return super().settings()

    def _size(self) -> tuple[int, int]:
        return self.output_size

    def _apply_rule(self, request: FrameRequest) -> Problem | None:
        frames, reached = request.frames, np.zeros(1, np.int64)
        try:
            self._choose_boxes(frames, request.keys, request.indices.copy(), reached)
        except Exception as error:
            return int(reached[0]), error
        frames["resized_height"] = frames["height"] = self.output_size[0]
        frames["resized_width"] = frames["width"] = self.output_size[1]
        return None


@functools.lru_cache(maxsize=32)
def _box_chooser(
    function: Callable[..., Any], compiles: bool, decoder: object
) -> Callable[[Array, Array, Array, Array], None]:
    """A function that has the user's one choose the boxes of a batch. It notes which sample it has reached.

    It is remembered, so that later epochs compile nothing. Another `decoder` gets its own, since numba freezes the
    arrays that the function reads, and the user may have replaced them.
    """
    choose_box = Compiler.compile(function)

    def choose_boxes(frames: Array, keys: Array, indices: Array, reached: Array) -> None:
        for sample in range(len(frames)):
            reached[0], frame = sample, frames[sample]
            seed_generators(keys[sample])
            top, left, height, width = choose_box(frame["source_height"], frame["source_width"], indices[sample])
            if top % 1 or left % 1 or height % 1 or width % 1:
                raise PipelineError("choose_box must return whole numbers of pixels. Round them")
            frame["top"], frame["left"], frame["box_height"], frame["box_width"] = top, left, height, width

    chooser, integers = Compiler.compile(choose_boxes), np.empty(0, np.int64)
    if compiles:
        try:
            chooser(np.empty(0, FRAME), integers.view(np.uint64), integers, integers)
        except COMPILE_ERRORS as error:
            raise PipelineError(
                "numba cannot compile choose_box(height, width, index) to return (top, left, height, width): "
                f"{describe_exception(error)}\nTo run it as Python, call Compiler.set_enabled(False)"
            ) from error
    return chooser  # type: ignore[no-any-return]
