"""`RandomHorizontalFlip`. After an image decoder it is usually fused into that, and this kernel does not run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...dataset_format.common.arguments import probability
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Finish, Role
from ..context import Context
from ..imaging.values import copy_pixel
from ..jit.draws import uniform
from ..jit.kernels import inline, kernel
from ..moves import FLIP_ACROSS, Move
from ..simd.access import load, store
from ..simd.loops import keep_rolled
from ..simd.shuffles import reverse_pixels
from ..simd.span import Span, copy, span_of
from ..state import Allocation, AllocationQuery, State
from .base import image_shape, is_deep_field, pixel_layout, require_cpu

#: Pixels of one or three bytes are mirrored with vectors, this many at a time.
_PIXELS = 16


class RandomHorizontalFlip(BuiltinOperation, builtin="RandomHorizontalFlip"):
    """Mirrors each image from left to right with probability `flip_prob`, which torchvision calls `p`."""

    per_sample = True
    with_context = True
    takes_any_size = True
    _role = Role.PIXELS
    _sees_bytes = True

    def __init__(self, flip_prob: float = 0.5, *, p: float | None = None) -> None:
        self.flip_prob = probability("flip_prob", flip_prob) if p is None else probability("p (or flip_prob)", p)

    @property
    def p(self) -> float:
        return self.flip_prob

    @p.setter
    def p(self, value: float) -> None:
        self.flip_prob = value

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        self._width, self._pixel_size = image_shape(previous_state)[1], pixel_layout(previous_state)[1]
        return previous_state, AllocationQuery(previous_state.shape, previous_state.dtype)

    def generate_code(self) -> Callable[..., Any]:
        return flip_wide_pixels if is_deep_field(self) else flip_images

    def settings(self) -> dict[str, Any]:
        return {"probability": float(self.flip_prob), "width": self._width, "pixel_size": self._pixel_size}

    def _move(self) -> Move:
        return Move(FLIP_ACROSS, chance=(0.0, float(self.flip_prob)))

    def _extend_finish(self, finish: Finish) -> Finish | None:
        if finish.flip_probability is not None:
            return None
        return replace(finish, flip_probability=float(self.flip_prob), flip_stream=self._stream)


@kernel
def flip_images(images: Array, dst: Array, context: Context) -> Array:
    settings = context.settings
    for sample in range(len(images)):
        source, target = span_of(images[sample]), span_of(dst[sample])
        if uniform(context.keys[sample], 0) >= settings.probability:
            copy(source, target)
        elif settings.pixel_size == 3:  # A constant size saves much of the work for each short row.
            _mirror_rows(source, target, settings.width, 3)
        else:
            _mirror_rows(source, target, settings.width, settings.pixel_size)
    return dst


@kernel
def flip_wide_pixels(images: Array, dst: Array, context: Context) -> Array:
    """The same for deep images, whose pixels would be slow to copy byte by byte."""
    size, row_size = context.settings.pixel_size, context.settings.width * context.settings.pixel_size
    for sample in range(len(images)):
        source, target = span_of(images[sample]), span_of(dst[sample])
        if uniform(context.keys[sample], 0) >= context.settings.probability:
            copy(source, target)
            continue
        for start in range(0, len(source), row_size):
            for at in range(0, row_size, size):
                copy_pixel(source, start + row_size - size - at, target, start + at, size)
    return dst


@inline
def _mirror_rows(source: Span, target: Span, width: int, pixel_size: int) -> None:
    row_size = width * pixel_size
    for start in range(0, len(source), max(row_size, 1)):
        keep_rolled()
        mirror_row(source[start : start + row_size], target[start:], width, pixel_size)


@inline
def mirror_row(source: Span, target: Span, width: int, pixel_size: int) -> None:
    if width < _PIXELS or (pixel_size != 1 and pixel_size != 3):
        for x in range(width):
            for byte in range(pixel_size):
                target[x * pixel_size + byte] = source[(width - 1 - x) * pixel_size + byte]
        return
    for start in range(0, width, _PIXELS):
        keep_rolled()
        x = min(start, width - _PIXELS)  # The last step overlaps the one before.
        left, right = target[x * pixel_size :], source[(width - _PIXELS - x) * pixel_size :]
        if pixel_size == 1:
            store(left, 0, reverse_pixels((load(right, 0, _PIXELS),))[0])
        else:
            parts = reverse_pixels((load(right, 0, _PIXELS), load(right, 16, _PIXELS), load(right, 32, _PIXELS)))
            store(left, 0, parts[0])
            store(left, 16, parts[1])
            store(left, 32, parts[2])
