"""`KeypointField`: the joints or landmarks of any number of objects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.write.encoder import Malloc
from ...pipeline.operation import Operation
from ..base import Read
from ..box.coordinates import LARGEST_FRACTION, CoordinateField, as_numbers, canvas_of, check_coordinates, parts_of

_MOST_KEYPOINTS = 65535
#: COCO's number for a keypoint that is labelled and can be seen.
_VISIBLE = 2
#: A side as a word of a name, as in "left_eye", "LeftEye", "l_ankle" or "hip.R". The second finds a left side
#: that is run together with the rest, as in "lwrist", "eyeL" or "lefthip".
_SIDE_WORD = re.compile(r"(?<![A-Za-z])(left|right|LEFT|RIGHT|[lrLR])(?![a-z])|(Left|Right)(?![a-z])")
_ANY_LEFT = re.compile(r"^(left|Left|LEFT|l|L)|L(?![a-z])|l$")
_RIGHT = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_OTHER_SIDE = _RIGHT | {right: left for left, right in _RIGHT.items()}


class KeypointField(CoordinateField):
    """The same K keypoints for each of any number of objects.

    A value has the shape (N, K, 3), with x, y and a visibility that is 0 for a keypoint that is not labelled (COCO
    uses 1 for a hidden one and 2 for a visible one). It may also be (N, K, 2), where all are visible but those
    that are NaN; COCO's flat (N, 3 * K); or (K, 2) or (K, 3) for one object. As for `BoxField`, a dict with
    "keypoints" and "canvas_size" says which size the pixels refer to, and torchvision's `KeyPoints` bring their own.
    `Dataset` gives such a dict, with float32 of shape (N, K, 3).

    Args:
        names: The keypoints' names, or just their number.
        flip_pairs: The pairs of keypoints that change places in a mirrored image, by name or by number from 0. By
            default, those whose names differ only in "left" and "right", or in "l" and "r".
        skeleton: The pairs of keypoints that a preview joins with a line.
        normalized: Whether coordinates are fractions of the image's width and height.
    """

    type_name = "keypoints"

    def __init__(
        self,
        names: Sequence[str] | int,
        *,
        flip_pairs: Iterable[Sequence[str | int]] | None = None,
        skeleton: Iterable[Sequence[str | int]] = (),
        normalized: bool = False,
    ) -> None:
        self.names, self.normalized = _checked_names(names), normalized
        self.flip_pairs = self._numbered("flip_pairs", self._named_pairs() if flip_pairs is None else flip_pairs)
        self.skeleton = self._numbered("skeleton", skeleton)
        paired = [number for pair in self.flip_pairs for number in pair]
        if len(set(paired)) != len(paired):
            name = self.names[int(np.bincount(paired).argmax())]
            raise UsageError(f"flip_pairs has the keypoint {name!r} more than once. List each pair once")

    def parameters(self) -> dict[str, Any]:
        return {"names": self.names, "flip_pairs": self.flip_pairs, "skeleton": self.skeleton}

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        parts = parts_of(value, "keypoints")
        for key in sorted(parts.keys() - {"keypoints", "canvas_size"}, key=str)[:1]:
            raise UsageError(f"{key!r} would not be stored. Visibility is the third number of each keypoint")
        points = self._points(parts["keypoints"])
        canvas = self._canvas(parts, "keypoints", len(points))
        pointer, buffer = malloc(points.nbytes)
        buffer[:] = points.reshape(-1).view(np.uint8)
        destination[0] = pointer, len(points), *canvas

    def decode(self, record: Any, read: Read) -> Any:
        data, shape = read(record["data_ptr"]), (int(record["count"]), len(self.names), 3)
        if len(data) != 4 * np.prod(shape):
            raise CorruptDatasetError("the keypoints' data does not fit their number")
        return {"keypoints": data.copy().view("<f4").reshape(shape), "canvas_size": canvas_of(record)}

    def get_decoder_class(self) -> type[Operation]:
        from .decoder import KeypointDecoder

        return KeypointDecoder

    def _points(self, given: Any) -> Array:
        """Any form of value as float32 of shape (N, K, 3)."""
        values, count = as_numbers("keypoints", given).astype(np.float64), len(self.names)
        if not values.size:
            values = np.zeros((0, count, 3))
        elif values.ndim <= 2 and values.shape[-1:] == (3 * count,):
            values = values.reshape(-1, count, 3)
        if values.ndim > 3 or values.shape[-2:] not in ((count, 2), (count, 3)):
            raise UsageError(
                f"the field has {count} keypoints, so a value has the shape (N, {count}, 3) or (N, {count}, 2), not "
                f"{values.shape}. Give a keypoint that is not labelled as (0, 0, 0)"
            )
        points = np.full((values.size // (count * values.shape[-1]), count, 3), _VISIBLE, np.float64)
        points[..., : values.shape[-1]] = values
        points[np.isnan(points[..., :2]).any(axis=2)] = 0
        check_coordinates(points[..., :2])
        for visibility in points[..., 2][~((points[..., 2] >= 0) & (points[..., 2] < 2.0**31))][:1]:
            raise UsageError(
                f"a visibility is 0 for a keypoint that is not labelled, or else above 0, not {visibility}"
            )
        if self.normalized and (largest := np.abs(points[..., :2]).max(initial=0)) > LARGEST_FRACTION:
            raise UsageError(f"normalized keypoints hold fractions, not {largest}. Use normalized=False")
        return points.astype("<f4")

    def _named_pairs(self) -> list[tuple[str, str]]:
        """A mirror changes every side in a name: the left eye's right corner becomes the right eye's left corner."""
        pairs, unpaired = [], set(self.names)
        for name in self.names:
            if (first := _SIDE_WORD.search(name)) and first[0] in _RIGHT:
                others = [_SIDE_WORD.sub(lambda match: _OTHER_SIDE[match[0]], name)]
            else:
                matches = [] if first else _ANY_LEFT.finditer(name)
                others = [name[: each.start()] + _RIGHT[each[0]] + name[each.end() :] for each in matches]
            if name in unpaired and (other := next((other for other in others if other in unpaired), None)):
                pairs.append((name, other))
                unpaired -= {name, other}
        return pairs

    def _numbered(self, argument: str, pairs: Iterable[Sequence[str | int]]) -> list[list[int]]:
        numbers: dict[Any, int] = {name: number for number, name in enumerate(self.names)}
        numbers |= {number: number for number in range(len(self.names))}
        result = []
        for pair in pairs:
            try:
                first, second = pair
                result.append([numbers[first], numbers[second]])
            except (KeyError, TypeError, ValueError):
                raise UsageError(
                    f"{argument} must hold pairs of the keypoints' names, or of numbers from 0 to "
                    f"{len(self.names) - 1}, not {pair!r}"
                ) from None
        return result


def _checked_names(names: Any) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [str(number) for number in range(whole_number("the number of keypoints", names, 1, _MOST_KEYPOINTS))]
    names = list(names)
    whole_number("the number of keypoints", len(names), 1, _MOST_KEYPOINTS)
    if not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise UsageError(f"names must be texts that differ from each other, not {names!r}")
    return [str(name) for name in names]
