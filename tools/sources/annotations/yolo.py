"""YOLO's datasets as a source: a text file for each image, with a line for each box, polygon or pose.

The source is a data.yaml, or with `--annotations yolo` a folder or an archive. Coordinates are fractions of the image.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.lazy import import_extra
from ....dataset_format.common.memory import Array
from ....fields.box.coordinates import LARGEST_FRACTION
from ....fields.keypoint.field import KeypointField
from ..base import Source, SourceError, SourceOptions
from ..detection import YOLO, is_yolo_description, kind_of
from ..folders.opening import open_tree
from ..folders.sidecars import text_of
from ..folders.tree import Tree, joined
from ..names import SPLITS, composed, some
from ..tables.classes import is_label_number, label_names
from .listing import ListedImages, Listing, choose_split, split_of, stem_of
from .objects import Annotation, box_around, finite_numbers
from .outlines import mask_tools

_SPLIT_KEYS = ("train", "val", "valid", "test")
_NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
#: The numbers after the class: a box, and a box with a detector's confidence. More are a polygon or a pose.
_BOX, _BOX_AND_CONFIDENCE, _ORIENTED_BOX = 4, 5, 8
_VISIBLE = 2


@dataclass
class _Description:
    """What a data.yaml says. Without one, the names may come from a file such as classes.txt."""

    place: str
    names: list[str] | None = None
    #: The folders, or the text files that list images, of each split.
    splits: dict[str, list[str]] = field(default_factory=dict)
    root: str = ""
    keypoints: KeypointField | None = None
    #: The numbers in a line for each keypoint: x, y and perhaps a visibility.
    keypoint_size: int = 3


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    with contextlib.ExitStack() as stack:
        trees, described = [], []
        for path in paths:
            description = None
            if kind_of(path) == YOLO:
                description = _read_yaml(text_of(path.read_bytes(), options.encoding, str(path)), str(path))
            folder = path if description is None else _folder_of(path, description, options)
            trees.append(stack.enter_context(contextlib.closing(open_tree(folder, options, reads_others=True))))
            described.append(description)
        source = YoloSource(paths, trees, described, options)
        stack.pop_all()
    return source


class YoloSource(ListedImages):
    """The fields are `image` and `boxes`, then `instances` if there are polygons, and `keypoints` for poses."""

    _extension, _is_normalized = "txt", True

    def __init__(
        self,
        paths: Sequence[Path],
        trees: Sequence[Tree],
        given: Sequence[_Description | None],
        options: SourceOptions,
    ) -> None:
        super().__init__(trees, options)
        listings = [Listing(tree, options) for tree in trees]
        described = [each or _find_description(listing) for each, listing in zip(given, listings, strict=True)]
        for listing, description, path in zip(listings, described, paths, strict=True):
            description.names = description.names or _listed_names(listing)
            listing.used.add(os.path.relpath(path, listing.tree.path))
        self._description = first = described[0]
        for other in described:
            if other.names != first.names or _keypoint_names(other) != _keypoint_names(first):
                raise SourceError(f"{first.place} and {other.place} name different classes. Convert each on its own")
        files = [self._find_annotations(listing, list(listing.images)) for listing in listings]
        for listing, found in zip(listings, files, strict=True):
            if not any(found.values()):
                raise SourceError(
                    f"{listing.tree.path} has no labels in YOLO's layout, such as labels/1.txt for images/1.jpg. "
                    "Give the folder that holds both"
                )
        splits = [
            self._listed_splits(listing, each) or self._splits_by_folder(found)
            for listing, each, found in zip(listings, described, files, strict=True)
        ]
        #: The numbers of values after the class that the lines have, and the classes that they name.
        lengths, used = set[int](), set[int]()
        for _, _, rows in self._add_samples(listings, files, choose_split(splits, paths, options)):
            lengths.update(len(row) - 1 for row in rows or ())
            used.update(int(row[0]) for row in rows or ())
        self._number_classes(used)
        self._add_fields(lengths)
        self._account_for_rest(listings, files)
        self._finish(paths[0])
        if "instances" in self.fields:
            mask_tools("yolo")

    def _listed_splits(self, listing: Listing, description: _Description) -> dict[str, list[str]]:
        """The images of each split that the description names. Roboflow also names splits that it did not export."""
        homes = {posixpath.dirname(name) for name in listing.images}
        folders = {*homes, *(str(parent) for home in homes for parent in PurePosixPath(home).parents)}
        splits: dict[str, list[str]] = {}
        for split, entries in description.splits.items():
            for entry in entries:
                images, starts = [], _split_places(entry, listing.top)
                if file := next((name for name in starts if name in listing.others), None):
                    for line in listing.lines(file):
                        places = _places(line, posixpath.dirname(file), listing.top)
                        images.append(next((name for name in places if name in listing.images), line))
                elif folder := next((name for name in starts if name in folders), None):
                    images = [name for name in listing.images if name.startswith(f"{folder}/")]
                if images:
                    splits.setdefault(split, []).extend(images)
                else:
                    self.warnings.append(f"{description.place} has '{entry}' for '{split}', but no images are there")
        return splits

    def _number_classes(self, used: set[int]) -> None:
        names, given = self._description.names, self._options.classes
        self.classes, self._labels = given or names, {}
        if names is not None and given is not None and names != list(given):
            labels = label_names({names[number] for number in used}, given, self.warnings)[1]
            self._labels = {number: labels[names[number]] for number in used}
        elif self.classes is None:
            self.warnings.append(
                f"{self._description.place} has no names for its classes, as 'names' in a data.yaml or as a "
                "classes.txt. --classes-from takes a list"
            )

    def _add_fields(self, lengths: set[int]) -> None:
        description = self._description
        others = set() if description.keypoints else lengths - {_BOX, _BOX_AND_CONFIDENCE}
        self._has_confidence = _BOX_AND_CONFIDENCE in lengths
        attributes = {"confidence": "float32"} if self._has_confidence else {}
        self._add_object_fields(attributes, bool(others), description.keypoints)
        if len(others) == 1 and others != {_ORIENTED_BOX} and len(self) > 1:
            self.warnings.append(
                f"all long lines have {min(others)} coordinates, and are read as polygons. If they are poses, add "
                "kpt_shape to data.yaml"
            )
        if description.keypoints and not description.keypoints.flip_pairs:
            self.warnings.append(f"{description.place} swaps no keypoints in flip_idx, so a flip will exchange none")

    def _parse(self, listing: Listing, name: str) -> list[Array]:
        rows = []
        for number, line in enumerate(listing.text(name).splitlines(), 1):
            # Where spaces separate the numbers, a comma in one is the decimal mark of the computer that wrote it.
            words = re.split(r"[,;]?\s+|;", line := line.partition("#")[0].strip())
            words = [word.replace(",", ".") for word in words] if len(words) > 1 else line.split(",")
            try:
                rows += [self._checked(finite_numbers(words, "a class and its coordinates"))] if line else []
            except UsageError as error:
                raise UsageError(f"{listing.place(name)}, line {number}: {error}") from None
        return rows

    def _checked(self, row: Array) -> Array:
        description, count = self._description, len(row) - 1
        names = description.names or self._options.classes
        if not (row[0].is_integer() and 0 <= row[0] < (len(names) if names else 2**31)):
            known = f"one of the {len(names)} classes, which are numbered from 0" if names else "a whole number from 0"
            raise UsageError(f"the class is {row[0]:g}, but must be {known}. Correct it, or the list of names")
        if description.keypoints:
            wanted = _BOX + len(description.keypoints.names) * description.keypoint_size
            if count not in (_BOX, wanted):
                raise UsageError(
                    f"it has {count} numbers after the class, but kpt_shape asks for {wanted}. Correct one"
                )
        elif count < _BOX or (count > _BOX_AND_CONFIDENCE and count % 2):
            raise UsageError(
                f"it has {count} numbers after the class, but a box has 4 and a polygon two for each point. "
                "Correct it or, if it is a pose, add kpt_shape to data.yaml"
            )
        coordinates = row[1:] if count > _BOX_AND_CONFIDENCE and not description.keypoints else row[1 : 1 + _BOX]
        if description.keypoints:
            points = _with_visibility(row[1 + _BOX :].reshape(-1, description.keypoint_size))
            coordinates = np.append(coordinates, points[points[:, 2] > 0, :2])
        if (largest := np.abs(coordinates).max()) >= LARGEST_FRACTION:
            raise UsageError(
                f"it has the coordinate {largest:g}, but YOLO's are fractions of the image. Divide pixels by the "
                "image's width and height or, if it is a pose, add kpt_shape to data.yaml"
            )
        return row

    def _annotation(self, index: int) -> Annotation:
        rows, description = self._parsed[index] or [], self._description
        boxes, outlines = [], []
        keypoints = np.zeros((len(rows), len(description.keypoints.names), 3)) if description.keypoints else None
        for number, row in enumerate(rows):
            is_polygon = keypoints is None and len(row) - 1 > _BOX_AND_CONFIDENCE
            centre, half = row[1:3], row[3:5] / 2
            boxes.append(box_around(row[1:].reshape(-1, 2)) if is_polygon else [*(centre - half), *(centre + half)])
            outlines.append([row[1:]] if is_polygon else None)
            if keypoints is not None and len(row) - 1 > _BOX:
                keypoints[number] = _with_visibility(row[1 + _BOX :].reshape(-1, description.keypoint_size))
        confidence = [row[-1] if len(row) - 1 == _BOX_AND_CONFIDENCE else np.nan for row in rows]
        labels = [self._labels.get(int(row[0]), int(row[0])) for row in rows]
        return Annotation(
            None, boxes, labels, {"confidence": confidence} if self._has_confidence else {}, outlines, keypoints
        )


def _with_visibility(points: Array) -> Array:
    """Without a visibility, a keypoint that is not labelled is written as (0, 0) or with a negative coordinate."""
    if points.shape[1] == 3:
        return points
    is_labelled: Any = (points >= 0).all(axis=1) & points.any(axis=1)
    return np.column_stack([points * is_labelled[:, None], _VISIBLE * is_labelled])


def _places(written: str, *folders: str) -> list[str]:
    """Where a path may lead in the tree. Its first folders are often those of the machine that it was written on."""
    parts = posixpath.normpath(written.replace("\\", "/")).split("/")
    return [joined(folder, "/".join(parts[start:])) for start in range(len(parts)) for folder in (*folders, "")]


def _split_places(entry: str, *folders: str) -> list[str]:
    """Where a split's entry may lead. Cut down to "images", a missing valid/images would find another split's."""
    parts = entry.replace("\\", "/").lower().rstrip("/").split("/")
    places = _places(entry, *folders)
    return places[: -len(folders) - 1] if SPLITS.intersection(parts[-2:-1]) else places


def _folder_of(path: Path, description: _Description, options: SourceOptions) -> Path:
    """The folder that holds what a data.yaml names: `--root`, or its `path` if that exists, or else its own."""
    if options.root is not None:
        if not os.path.isdir(options.root):
            raise UsageError(f"--root {options.root} is not a folder")
        return Path(options.root)
    # Ultralytics starts a relative `path` from its folder "datasets".
    roots = [path.parent / start / os.path.expanduser(description.root) for start in ("", "datasets", "../datasets")]
    root = Path(os.path.abspath(next((root for root in roots if root.is_dir()), path.parent)))
    # An entry may lead out of that folder. Its labels are then beside its folder of images.
    entries = [os.path.abspath(root / entry) for entries in description.splits.values() for entry in entries]
    homes = [re.sub(r"(.*)[/\\]images([/\\].*)?$", r"\1", entry) for entry in entries if os.path.isdir(entry)]
    written = [entry for entries in description.splits.values() for entry in entries]
    if written and not any((root / place).exists() for entry in written for place in _split_places(entry)):
        cure = "--root names the folder that those start from"
        # Looking through all that lies around the file could find another dataset's images.
        raise UsageError(f"{path} has its images in {some(written)}, but {root} has none of those. {cure}")
    outside = [home for home in homes if not Path(home).is_relative_to(root)]
    return Path(os.path.commonpath(homes)) if outside else root


def _find_description(listing: Listing) -> _Description:
    """Read the tree's data.yaml, or else find Darknet's lists of images, such as train.txt."""
    found = [name for name in listing.with_extension("yaml", "yml") if is_yolo_description(listing.text(name))]
    listing.used.intersection_update(found)
    if len(found) > 1:
        raise UsageError(f"{listing.tree.path} has the descriptions {some(found)}. Give the one to use as the source")
    description = (
        _read_yaml(listing.text(found[0]), listing.place(found[0])) if found else _Description(str(listing.tree.path))
    )
    for name in [] if found else listing.with_extension("txt"):
        if posixpath.dirname(name) == listing.top and stem_of(name).isalpha() and (split := split_of(stem_of(name))):
            description.splits[split] = [name]
    return description


def _listed_names(listing: Listing) -> list[str] | None:
    """The class names in a file such as classes.txt, whose line n names the class n."""
    files = [name for name in listing.others if name.endswith(".names") or posixpath.basename(name) in _NAME_FILES]
    lists = {tuple(listing.lines(name)): name for name in files}
    if len(lists) > 1:
        raise SourceError(f"{listing.tree.path} has differing lists of classes, {some(lists.values())}. Keep one")
    for names, file in lists.items():
        lines = [line.strip() for line in listing.text(file).rstrip().splitlines()]
        if names not in (tuple(lines), tuple(lines[::2])):  # Line ends that were converted twice double the spacing.
            raise SourceError(
                f"{listing.place(file)}, line {lines.index('') + 1} is empty, so the numbers of the classes after it "
                "are in doubt. Remove the line or, if it stands for a class, write a name in it"
            )
    return [composed(name) for names in lists for name in names] or None


def _read_yaml(text: str, place: str) -> _Description:
    yaml = import_extra("yaml", "yolo", "reading data.yaml")
    try:
        # This loader leaves all values as text. Others would turn classes named "no" and "010" into False and 8.
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise SourceError(f"{place} is not valid YAML: {' '.join(str(error).split())}. Correct it") from None
    if not isinstance(content, dict):
        raise SourceError(f"{place} must have keys such as 'train' and 'names' at its top level")
    description = _Description(place, _class_names(content.get("names"), place))
    description.root = content["path"] if isinstance(content.get("path"), str) else ""
    for split in _SPLIT_KEYS:
        entries = content.get(split) if isinstance(content.get(split), list) else [content.get(split)]
        if entries := [entry for entry in entries or () if isinstance(entry, str) and entry not in ("", "null", "~")]:
            description.splits[split] = entries
    if content.get("kpt_shape"):
        try:
            _read_pose(content, description)
        except (TypeError, ValueError) as error:
            raise SourceError(
                f"{place} must have a kpt_shape such as [17, 3], and a flip_idx of that length ({error})"
            ) from None
    return description


def _class_names(names: Any, place: str) -> list[str] | None:
    if isinstance(names, dict) and names and all(map(is_label_number, names)):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number.get(number, str(number)) for number in range(max(by_number) + 1)]
    if names and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise SourceError(f"in {place}, 'names' must be a list of names, or have lines such as '0: person'")
    return list(map(composed, names)) if names else None


def _read_pose(content: dict[str, Any], description: _Description) -> None:
    count, description.keypoint_size = map(int, content["kpt_shape"])
    flips = [int(other) for other in content.get("flip_idx") or ()]
    if description.keypoint_size not in (2, 3) or len(flips) not in (0, count):
        raise ValueError(f"they are [{count}, {description.keypoint_size}] and {len(flips)} numbers")
    lists = list(content["kpt_names"].values()) if isinstance(content.get("kpt_names"), dict) else []
    names = lists[0] if len(lists) == 1 and len(lists[0]) == count else count
    for number, other in enumerate(flips):
        if not 0 <= other < count or flips[other] != number:
            raise ValueError(f"flip_idx must swap pairs, but takes {number} to {other}, and not that back")
    pairs = [(number, other) for number, other in enumerate(flips) if number < other] if flips else None
    description.keypoints = KeypointField(names, flip_pairs=pairs)


def _keypoint_names(description: _Description) -> list[str] | None:
    return description.keypoints.names if description.keypoints else None
