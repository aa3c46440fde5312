"""Single entries of COCO's lists of images and annotations: which keys they have, and what those say of an object."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ....dataset_format.common.account import Remark, report
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.memory import Array
from ..tables import columns
from .coco_file import identifier
from .objects import box_around, finite_numbers
from .outlines import mask_of_runs, polygons_of

#: The keys that the fields are made from. Any other is stored as an attribute or a column, or else is in the account.
IMAGE_KEYS = {"id", "file_name", "filename", "height", "width"}
OBJECT_KEYS = {"image_id", "category_id", "bbox", "segmentation", "keypoints", "iscrowd", "area"}
NOTE_KEYS = {"image_id", "category_id", "caption"}
_NOT_ATTRIBUTES = {"boxes", "labels", "canvas_size"}
_NO_BOX = Remark("warning", "objects without a box, which get the one around their outline or keypoints")


class KeyTally:
    """Counts the values under each key of some dicts, and notes their types. Empty values do not count."""

    def __init__(self, known: set[str]) -> None:
        self._known, self.total = known, 0
        self.counts: Counter[str] = Counter()
        self._types: dict[str, set[type]] = defaultdict(set)

    def observe(self, entry: dict[str, Any]) -> None:
        self.total += 1
        for key, value in entry.items():
            if key not in self._known and (value or isinstance(value, int | float)):
                self.counts[key] += 1
                self._types[key].add(str if type(value) is int and abs(value) >= 2**63 else type(value))

    def dtype_of(self, key: str) -> str | None:
        """The dtype that holds all the values, with NaN for the missing ones, or None if they are not all numbers."""
        types = self._types[key]
        if not types <= {bool, int, float} or key in _NOT_ATTRIBUTES:
            return None
        return "float64" if float in types or self.counts[key] < self.total else "int64" if int in types else "bool"


def is_object(entry: dict[str, Any]) -> bool:
    return bool(entry.get("bbox") or outline_of(entry) or entry.get("keypoints"))


def outline_of(entry: dict[str, Any]) -> Any:
    """Converters write "no outline" as null, [] or [[]]."""
    outline = entry.get("segmentation")
    return outline if outline and outline != [[]] else None


def identity_of(entry: dict[str, Any]) -> str:
    """What an object has in every file. Files that were exported apart can use one id for different objects."""
    place = entry.get("bbox") or outline_of(entry)
    parts = entry.get("id"), entry.get("category_id"), *(place if isinstance(place, list) else [place])
    return repr(list(map(identifier, parts)))


def flattened(entry: dict[str, Any]) -> dict[str, Any]:
    """CVAT keeps further keys, such as "occluded", in a dict of their own."""
    if not isinstance(inner := entry.get("attributes"), dict):
        return entry
    outer = {key: value for key, value in entry.items() if key != "attributes"}
    return outer | {columns.free_name(key, outer.keys() | OBJECT_KEYS): value for key, value in inner.items()}


def box_of(entry: dict[str, Any], keypoints: Array) -> list[float]:
    if entry.get("bbox"):
        box = finite_numbers(entry["bbox"], "bbox")
        if box.shape != (4,):
            raise UsageError(f"bbox must be left, top, width and height, not {entry['bbox']!r:.80}. Correct it")
        return [*box[:2], *(box[:2] + box[2:])]
    report(_NO_BOX)
    points = keypoints[keypoints[:, 2] > 0, :2]
    try:
        if isinstance(outline := outline_of(entry), list):
            points = np.concatenate(polygons_of(outline))
        elif outline is not None:
            pixels = np.argwhere(mask_of_runs(outline))[:, ::-1]
            points = np.concatenate([pixels, pixels + 1])
    except UsageError as error:
        raise UsageError(f"its outline {error}. Correct it") from None
    return box_around(points) if len(points) else [0, 0, 0, 0]


def title_of(entry: dict[str, Any]) -> str:
    return f"annotation {entry['id']}" if "id" in entry else "an annotation"
