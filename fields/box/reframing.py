"""`ReframingDecoder`: an image decoder joined with the IoU crop, zoom-out, resize and crop that come after it.

These steps only change a sample's frame (`pipeline.sizes`). So the image is decoded once, only as far as it stays
visible, and resized once, and whatever follows it needs to know nothing of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...pipeline.branching import RandomApply
from ...pipeline.builtin import is_unmodified
from ...pipeline.clips import field_of_samples
from ...pipeline.imaging.painting import fill_pixel
from ...pipeline.jit.draws import derive_key
from ...pipeline.moves import Move
from ...pipeline.operation import Operation
from ...pipeline.planning.chains import Chain
from ...pipeline.sizes import FrameRequest
from ...pipeline.state import Allocation, State
from ...pipeline.transforms.crop import RandomCrop, RandomVerticalFlip
from ...pipeline.transforms.flip import RandomHorizontalFlip
from ...pipeline.transforms.reframing import FixedSizeCrop, RandomIoUCrop, RandomZoomOut, Reframing, ScaleJitter
from ...pipeline.transforms.resize import Resize
from ..image.decoders import SimpleRGBImageDecoder
from ..image.framed_decoders import FramedDecoder, PaddedRGBImageDecoder, Problem
from . import reframing_rules as rules
from .field import BoxField

#: The stages of the steps that are joined. Only the first may have several.
_UNRESIZED, _RESIZE, _CROP = range(3)


def with_reframing(chain: Chain, chains: Sequence[Chain]) -> Chain:
    """The chain with its decoder and the steps after it joined, if one of those needs that.

    Flips among them are done afterwards. That changes no distribution, except before a `FixedSizeCrop`, whose padding
    is on one side.
    """
    decoder, *later = chain.operations
    if not (isinstance(decoder, SimpleRGBImageDecoder | PaddedRGBImageDecoder) and is_unmodified(decoder)):
        return chain
    steps: list[Operation] = []
    flips: list[Operation] = []
    next_stage = _UNRESIZED
    for operation in later:
        stage = _stage_of(operation)
        if isinstance(operation, RandomHorizontalFlip | RandomVerticalFlip):
            flips.append(operation)
        elif stage is None or stage < next_stage or (flips and isinstance(operation, FixedSizeCrop)):
            break
        else:
            steps.append(operation)
            next_stage = stage + (stage != _UNRESIZED)
    if not any(isinstance(step, Reframing | RandomApply) for step in steps):
        return chain
    boxes = sorted({other.source.entry.name for other in chains if isinstance(other.source.field, BoxField)})
    joined = ReframingDecoder(decoder, steps, boxes)
    return chain._replace(operations=[joined, *flips, *later[len(steps) + len(flips) :]])


def _stage_of(operation: Operation) -> int | None:
    if not is_unmodified(operation):
        return None
    steps = operation.transforms if isinstance(operation, RandomApply) else [operation]
    if all(isinstance(step, RandomZoomOut | RandomIoUCrop) and is_unmodified(step) for step in steps):
        return _UNRESIZED
    if isinstance(operation, ScaleJitter) or (isinstance(operation, Resize) and operation.takes_any_size):
        return _RESIZE
    if isinstance(operation, RandomCrop):
        is_plain = operation.pad_if_needed and operation.padding_mode == "constant" and not np.any(operation.padding)
        return _CROP if is_plain else None
    return _CROP if isinstance(operation, FixedSizeCrop) else None


class ReframingDecoder(FramedDecoder, builtin="ReframingDecoder"):
    """Stands in for a `decoder` of whole images and the `steps` after it. `boxes` names the loaded BoxFields."""

    def __init__(self, decoder: Operation, steps: Sequence[Any], boxes: Sequence[str]) -> None:
        self.decoder, self.steps, self.boxes = decoder, steps, boxes

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._steps: list[Any] = []
        #: For each of those, the probability of the `RandomApply` around it, or 1, and the stream of that draw.
        self._gates: list[tuple[float, int]] = []
        for given in (step._planned_copy() for step in self.steps):
            is_gate = isinstance(given, RandomApply)
            steps = [step._planned_copy() for step in given.transforms] if is_gate else [given]
            self._gates += [(given.p if is_gate else 1.0, derive_key("gate", len(self._steps)))] * len(steps)
            self._steps += steps
        self.multiple_of = getattr(self.decoder, "multiple_of", 1)
        given = [step.fill for step in self._steps if hasattr(step, "fill")]
        fills = {fill_pixel(fill, self.field.channels, self.field.dtype).tobytes(): fill for fill in given}
        if len(fills) > 1:
            raise PipelineError(f"its steps paint one border, but have the fills {list(fills.values())}. Give them one")
        self.fill = next(iter(fills.values()), 0)
        self.interpolation = next(
            (step.interpolation for step in self._steps if hasattr(step, "interpolation")), "bilinear"
        )
        # As for any operation, a step's draws stay the same when a step of another kind is added.
        names = [step.stream_name for step in self._steps]
        self._streams = [derive_key(name, names[:number].count(name)) for number, name in enumerate(names)]
        self._rules = [self._rule_of(step) for step in self._steps]
        return super().declare_state_and_memory(previous_state)

    def _size(self) -> tuple[int, int]:
        size, last = self._largest_canvas(*self._largest_stored()), self._steps[-1]
        if isinstance(last, ScaleJitter):
            size = tuple(math.ceil(side * last.scale_range[1]) for side in last.target_size[::-1])
        elif not isinstance(last, RandomZoomOut | RandomIoUCrop):
            return int(last.size[0]), int(last.size[1])
        return self._padded(*size)

    def _largest_canvas(self, tallest: int, widest: int) -> tuple[int, ...]:
        """The most that an image of this size grows to before it is resized."""
        factor = math.prod(step.side_range[1] for step in self._steps if isinstance(step, RandomZoomOut))
        return math.ceil(tallest * factor), math.ceil(widest * factor)

    def _most_scale(self, tallest: int, widest: int) -> float:
        """Rounding the canvas, and then the image's edges, to whole pixels can each make a thin side shrink more."""
        height, width = self._largest_canvas(tallest, widest)
        for step in self._steps:
            if isinstance(step, ScaleJitter):
                return 4 * max(height / step.target_size[1], width / step.target_size[0]) / step.scale_range[0]
            if isinstance(step, Resize):
                return 2 * float(np.divide((height, width), step.size).max())  # type: ignore[arg-type]
        return 1.0

    def _move(self) -> Move:
        return super()._move()._replace(needs_centres=any(isinstance(step, RandomIoUCrop) for step in self._steps))

    def _rule_of(self, step: Any) -> tuple[Any, Any, int | None]:
        """The kernel for a step, its settings, and the number of the field of boxes if it reads one."""
        if isinstance(step, RandomIoUCrop):
            ranges = step.min_scale, step.max_scale, step.min_aspect_ratio, step.max_aspect_ratio
            return rules.crop_by_overlap, (*ranges, step.trials, *step.sampler_options), self._boxes_field(step.boxes)
        if isinstance(step, RandomZoomOut):
            return rules.zoom_out, (step.p, *step.side_range), None
        if isinstance(step, ScaleJitter):
            return rules.resize_canvas, (*step.target_size, *step.scale_range), None
        if isinstance(step, Resize):
            return rules.resize_canvas, (*np.ravel(step.size), 0, 0), None  # type: ignore[arg-type]
        return rules.crop_canvas, (*step.size, isinstance(step, FixedSizeCrop)), None

    def _boxes_field(self, name: str | None) -> int:
        """The number of the field. It must be among the outputs, since only those are read and verified."""
        found = [each for each in self.boxes if name in (None, each)]
        if len(found) != 1:
            raise PipelineError(
                f"RandomIoUCrop(boxes={name!r}) needs one BoxField that the loader has as an output, but it has "
                f"{', '.join(map(repr, self.boxes)) or 'none'}. Load the boxes too, and name them if there are several"
            )
        return field_of_samples(self._source).storage.description.field_number(found[0])

    def _apply_rule(self, request: FrameRequest) -> Problem | None:
        storage = field_of_samples(self._source).storage
        for stream, (p, gate), (rule, settings, field) in zip(self._streams, self._gates, self._rules, strict=True):
            boxes: tuple[Any, ...] = ()
            if field is not None:
                boxes = request.states_by_lane[storage.lane_number(field)], storage.description.record_offset(field)
            changed = request.frames.copy()
            rule(changed, request.keys ^ np.uint64(stream), np.array(settings, np.float64), *boxes)
            rules.adopt_by_chance(request.frames, request.keys ^ np.uint64(gate), changed, float(p))
        return None

    def _describe(self) -> str:
        names = " + ".join(type(step).__name__ for step in (self.decoder, *self.steps))
        return super()._describe().replace(type(self).__name__, names)
