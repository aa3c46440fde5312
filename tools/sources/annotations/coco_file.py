"""One of COCO's JSON files: parsing it in bounded memory, finding its images, and numbering its categories."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....dataset_format.common.errors import UsageError
from ....fields.keypoint.field import KeypointField
from ..base import SourceError, SourceOptions
from ..names import composed, some
from ..tables.classes import is_label_number, label_names
from ..tables.columns import PathFinder
from .mounts import Mounts
from .objects import Pickles

#: The number of a file's images that are looked for in each folder that may hold them.
_IMAGES_TRIED = 16


class _Packed(int):
    """Stands in the parsed document for an annotation that is in the `Pickles` under this index."""


def identifier(value: Any) -> str:
    """An id as text, so that 7, 7.0 and "7" are the same."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


class CocoFile:
    """The annotations go into `records` while they are parsed. As Python objects they take six times the file."""

    def __init__(self, path: Path, options: SourceOptions, mounts: Mounts, records: Pickles) -> None:
        self.path, self._mounts, self._records = path, mounts, records
        self.document = document = self._parse(options.encoding)
        if not isinstance(document, dict) or not document.get("images"):
            raise SourceError(f"{path} lists no images. COCO's format has them under the key 'images'")
        self.images, self._annotations, self.categories = map(self._list, ("images", "annotations", "categories"))
        for kind, entries in (("image", self.images), ("category", self.categories)):
            for number in [number for number, entry in enumerate(entries) if entry.get("id") is None][:1]:
                raise SourceError(f"{path}: {kind} {number}, {entries[number]!r:.80}, has no 'id'. Give it one")
        #: The label of each category, by its id. `number_categories` fills it.
        self.labels: dict[str, int] = {}
        #: The name of each category, by its id.
        self.names: dict[str, str] = {}
        for category in self.categories:
            key, name = identifier(category["id"]), composed(str(category.get("name", category["id"])))
            if self.names.setdefault(key, name) != name:
                raise SourceError(f"{path} gives the id {key} to '{self.names[key]}' and to '{name}'. Change one")

    def annotations(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each annotation with its index in the records. The file forgets them afterwards."""
        entries, self._annotations = self._annotations, []
        for entry in entries:
            if isinstance(entry, _Packed):
                yield entry, self._records[entry]
            else:
                yield self._records.append(entry), entry

    def image_files(self, options: SourceOptions) -> Iterator[tuple[str, str, str | None]]:
        """Yield each image's key, its path, and why it cannot be found if it cannot."""
        names = list(map(_file_name, self.images))
        finder, names = max(self._ways_to_find(names, options), key=lambda way: _count_found(*way))
        for image, name in zip(self.images, names, strict=True):
            try:
                yield *finder.find(name), None
            except UsageError as error:
                yield name or f"image {image['id']}", "", f"{self.path} lists it, but {error}"

    def _ways_to_find(self, names: list[str], options: SourceOptions) -> Iterator[tuple[PathFinder, list[str]]]:
        """The folders in which downloads and exports keep the images, each with the names to look for there."""
        here, split = Path(os.path.abspath(self.path)).parent, self.path.stem.rpartition("_")[2]
        tops = [here, here.parent] if options.root is None else [Path(options.root)]
        if options.root is not None and os.path.isfile(options.root):  # An archive usually has one outer folder.
            tops += [tops[0] / name for name in self._mounts.folders_in(tops[0])]
        roots = [top / inner for top in tops for inner in ("", split, f"images/{split}", "images", "data")]
        # Labelling tools write the folders of their own server into the names.
        own_names = list(map(posixpath.basename, names))
        for spelling in [names, own_names] if len(set(own_names)) == len(set(names)) else [names]:
            for root in [roots[0], *filter(self._mounts.is_folder, roots[1:])]:
                yield PathFinder(self.path, replace(options, root=str(root)), self._mounts.is_file), spelling

    def _parse(self, encoding: str | None) -> Any:
        try:
            data = self._mounts.read(self.path)
        except UsageError as error:
            raise SourceError(f"{self.path}: {error}") from None
        try:
            text = data.decode(encoding := encoding or json.detect_encoding(data))
            del data
            return json.loads(text, object_hook=self._pack, parse_constant=lambda name: None)
        except UnicodeError:
            raise SourceError(
                f"{self.path} is not valid {encoding}. Save it as UTF-8, or name its encoding, as in --encoding cp1252"
            ) from None
        except ValueError as error:
            raise SourceError(f"{self.path} is not valid JSON: {error}. Correct it, or download it again") from None

    def _pack(self, entry: dict[str, Any]) -> Any:
        is_object = "image_id" in entry and ("bbox" in entry or "segmentation" in entry) and "file_name" not in entry
        return _Packed(self._records.append(entry)) if is_object else entry

    def _list(self, key: str) -> list[Any]:
        entries = self.document.pop(key, None) or []
        allowed = dict | _Packed if key == "annotations" else dict
        if not isinstance(entries, list) or not all(isinstance(entry, allowed) for entry in entries):
            raise SourceError(f"{self.path}: '{key}' must be a list of objects, as in COCO's format")
        return entries


def _file_name(image: dict[str, Any]) -> str:
    """LVIS has no file names, but the end of its URLs is the path in COCO's download: train2017/1.jpg."""
    name = str(image.get("file_name") or image.get("filename") or image.get("coco_url") or "").replace("\\", "/")
    return "/".join(name.split("/")[-2:]) if "://" in name else name


def _count_found(finder: PathFinder, names: list[str]) -> int:
    count = 0
    for name in names[:: len(names) // _IMAGES_TRIED + 1]:
        with contextlib.suppress(UsageError):
            count += bool(finder.find(name))
    return count


def number_categories(
    files: Sequence[CocoFile], used: set[str], given: Sequence[str] | None, warnings: list[str]
) -> list[str] | None:
    """Fill each file's `labels`, and return the class names. `used` has the ids that annotations name.

    A category's label is its id, as pretrained models and COCO's evaluation expect. `given` is from `--classes-from`.
    """
    if not any(file.names for file in files) and used:
        warnings.append(f"{files[0].path} lists no categories, so the classes are named by their ids")
        for file in files:
            file.names = {key: key for key in sorted(used)}
    if given is not None:
        for file in files:
            wanted = {key: name for key, name in file.names.items() if key in used}
            labels = label_names(set(wanted.values()), given, warnings)[1]
            # Roboflow can give two categories one name. Each keeps its id if the list has that name there.
            own = {str(label): composed(name) for label, name in enumerate(given)}
            file.labels = {key: int(key) if own.get(key) == name else labels[name] for key, name in wanted.items()}
        return list(given) if used or any(file.names for file in files) else None
    names: dict[str, str] = {}
    for file in files:
        for key, name in file.names.items():
            if names.setdefault(key, name) != name:
                raise SourceError(
                    f"the category {key} is '{name}' in {file.path}, but '{names[key]}' in an earlier file. "
                    "To match them by name, give --classes-from a list of all their names"
                )
    labels = {key: int(key) for key in names if is_label_number(key)}
    if len(set(labels.values())) < len(names):
        labels = {key: label for label, key in enumerate(names)}
        warnings.append(
            f"the categories' ids ({some(names, 3)}) cannot be labels, so the categories are numbered in their order. "
            "Dataset.metadata has their ids"
        )
    for file in files:
        file.labels = labels
    by_label = {label: names[key] for key, label in labels.items()}
    return [by_label.get(label, str(label)) for label in range(max(by_label) + 1)] if by_label else None


def keypoint_layout(files: Sequence[CocoFile], most: int) -> tuple[KeypointField, list[dict[str, list[int]]]]:
    """The field for the keypoints of all categories, and for each file the places in it of each category's own.

    `most` is the largest number of keypoints in an annotation, which is used if no category names its keypoints.
    """
    places: dict[str, int] = {}
    skeleton: dict[tuple[int, int], None] = {}
    layouts: list[dict[str, list[int]]] = [{} for _ in files]
    for file, layout in zip(files, layouts, strict=True):
        for category in file.categories:
            if isinstance(names := category.get("keypoints"), list) and names:
                own = [places.setdefault(name, len(places)) for name in _distinct(list(map(str, names)))]
                layout[identifier(category["id"])] = own
                skeleton |= dict.fromkeys(_joints(category.get("skeleton"), own))
    return KeypointField(list(places) or most, skeleton=skeleton), layouts


def _distinct(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} {number}" for number, name in enumerate(names)]


def _joints(skeleton: Any, places: list[int]) -> list[tuple[int, int]]:
    """COCO counts a skeleton's keypoints from 1, and some exporters from 0. Only previews use the result."""
    try:
        pairs = [(int(first), int(second)) for first, second in skeleton]
        start = min(1, *map(min, pairs))
        return [(places[first - start], places[second - start]) for first, second in pairs]
    except (TypeError, ValueError, IndexError, OverflowError):
        return []
