"""COCO's JSON as a source: boxes, instances, keypoints and captions, also as LVIS, CVAT and Roboflow write them.

Several files give one sample for each image, so the instances, keypoints and captions of a split can be joined.
"""

from __future__ import annotations

import contextlib
import math
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ....dataset_format.common.account import Remark, report
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.limits import FIELDS
from ....dataset_format.common.memory import Array
from ....dataset_format.common.progress import progress_bar
from ....fields import KeypointField, MultiLabelField
from ..base import Source, SourceError, SourceOptions, Unreadable
from ..detection import COCO, kind_of
from ..names import Names, extension_of, has_image_extension, is_system_file, native
from ..tables import columns
from ..tables.manifest_rows import decoded_start, is_coco
from .coco_entries import (
    IMAGE_KEYS,
    NOTE_KEYS,
    OBJECT_KEYS,
    KeyTally,
    box_of,
    flattened,
    identity_of,
    is_object,
    outline_of,
    title_of,
)
from .coco_file import CocoFile, identifier, keypoint_layout, number_categories
from .listing import choose_split, innermost_split
from .mounts import Mounts
from .objects import AnnotatedImages, Annotation, Pickles, finite_numbers, stated_size
from .outlines import mask_tools

#: Keys that say where something came from. They are left out without a warning.
_RECORD_KEEPING = {"id", "license", "coco_url", "flickr_url", "date_captured", "extra", "rights_holder"}
_COLUMN_KINDS = ("int", "float", "text", "json")

_REPEATED = Remark("ignored", "repeated entries of an image")
_SHARED_FILE = Remark("warning", "images that are listed under several ids, and are stored once for each")
_UNLISTED = Remark("ignored", "images in the same folders that the annotations do not list")
_OTHER_LISTS = Remark("warning", "lists beside the images and annotations, which are not stored")
_ROTATED = Remark("warning", "rotated boxes, which are stored upright with the angle in the attribute 'rotation'")
_NO_PLACE = Remark("warning", "annotations without a box, an outline or keypoints, which go into the field 'label'")
_NO_AREA = Remark("warning", "objects without an area, which get that of their box")


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    with contextlib.ExitStack() as stack:
        mounts = stack.enter_context(contextlib.closing(Mounts(options)))
        if options.root is not None and not os.path.isdir(options.root):
            if not os.path.isfile(options.root):
                raise UsageError(f"--root {options.root} is not a folder or an archive")
            mounts.mount(Path(options.root))
        if kind_of(paths[0]) != COCO:
            chosen = choose_split([_files_by_split(path, mounts) for path in paths], paths, options)
            paths = [path / native(name) for path, names in zip(paths, chosen, strict=True) for name in names]
        source = CocoSource(paths, options, mounts)
        stack.pop_all()
    return source


def _files_by_split(path: Path, mounts: Mounts) -> dict[str, list[str]]:
    """The names of COCO's files in a folder or an archive, such as train/_annotations.coco.json under "train"."""
    splits: dict[str, list[str]] = defaultdict(list)
    for name in mounts.mount(path, reads_others=True):
        if extension_of(name) == "json" and is_coco(decoded_start(mounts.read(path / native(name)))):
            splits[innermost_split(name) or "other"].append(name)
    if not splits:
        raise SourceError(f"{path} has no JSON file in COCO's format, which lists 'images' and 'annotations'")
    return splits


class CocoSource(AnnotatedImages):
    """The fields are `image`; `boxes`, `instances`, `keypoints`, `captions` and `label` if there are any; `image_id`.

    An annotation is an *object* if it has a box, an outline or keypoints. Otherwise it is a *note* on the whole image:
    a caption, or a class as in iNaturalist.
    """

    def __init__(self, paths: list[Path], options: SourceOptions, mounts: Mounts) -> None:
        super().__init__(options)
        self._mounts, self.is_shareable = mounts, all(tree.is_shareable for tree in mounts.trees)
        self._paths, self._images, self._records = Names(), Pickles(), Pickles()
        self._tallies = {"image": KeyTally(IMAGE_KEYS), "object": KeyTally(OBJECT_KEYS)}
        self._tallies["note"] = KeyTally(NOTE_KEYS)
        #: For each annotation: its sample, its file's number, and its index in `_records`.
        self._places = array("q")
        #: What the annotations have, such as "instances", and the most keypoints in one.
        self._found: set[str] = set()
        self._most_keypoints = 0
        files = [CocoFile(path, options, mounts, self._records) for path in paths]
        samples = self._add_images(files)
        used: set[str] = set()
        notes = [self._add_annotations(file, number, samples[number], files, used) for number, file in enumerate(files)]
        self.classes = number_categories(files, used, options.classes, self.warnings)
        self._labels = [file.labels for file in files]
        self._add_fields(files, [sample for each in notes for sample in each])
        self._keep_header(files)
        places = np.array(self._places, np.int64).reshape(-1, 3)
        self._rows = places[np.argsort(places[:, 0], kind="stable")]
        self._starts = np.searchsorted(self._rows[:, 0], np.arange(len(self) + 1))
        del self._places
        self._finish(paths[0], [key for tally in self._tallies.values() for key in tally.counts])
        if "instances" in self.fields:
            mask_tools()

    def close(self) -> None:
        self._mounts.close()

    def _add_images(self, files: list[CocoFile]) -> list[dict[str, int]]:
        """Make a sample of each image. For each file, return the samples by the images' ids."""
        samples: dict[tuple[str, str], int] = {}
        result: list[dict[str, int]] = []
        for file in files:
            result.append(by_id := dict[str, int]())
            for image, (key, path, problem) in zip(file.images, file.image_files(self._options), strict=True):
                own_id = identifier(image["id"])
                sample = samples.setdefault((path or key, own_id), len(self))
                if own_id in by_id and by_id[own_id] != sample:
                    raise SourceError(
                        f"{file.path} gives the id {own_id} to {self._keys[by_id[own_id]]} and to {key}, so their "
                        "annotations cannot be told apart. Give each image an id of its own"
                    )
                self.account.add(_REPEATED, key, total=own_id in by_id)
                by_id[own_id] = sample
                if sample == len(self):
                    self._keys.append(key)
                    self._paths.append(path)
                    self._images.append(image)
                    self._tallies["image"].observe(image)
                    self._problems |= {sample: problem} if problem else {}
        self._are_ids_numbers = all(_is_int64(own_id) for _, own_id in samples)
        self._account_for_files(Counter(filter(None, self._paths)))
        return result

    def _account_for_files(self, uses: Counter[str]) -> None:
        for path in (path for path, count in uses.items() if count > 1):
            self.account.add(_SHARED_FILE, os.path.basename(path))
        for folder in sorted(set(map(os.path.dirname, uses))):
            with contextlib.suppress(OSError):  # A folder may allow reading its files, but not listing them.
                for name in self._mounts.names_in(folder):
                    if (
                        os.path.join(folder, name) not in uses
                        and has_image_extension(name)
                        and not is_system_file(name)
                    ):
                        self.account.add(_UNLISTED, name)

    def _add_annotations(
        self, file: CocoFile, number: int, samples: dict[str, int], files: list[CocoFile], used: set[str]
    ) -> list[int]:
        """Give the file's annotations to their samples, and add their categories to `used`.

        Return the sample of each note that is a class.
        """
        classified, has_categories = [], any(each.names for each in files)
        with progress_bar("scanning", None, self._options.progress, " annotations") as bar:
            for record, entry in file.annotations():
                bar.update()
                if "segments_info" in entry:
                    raise SourceError(
                        f"{file.path} is in COCO's panoptic format, which is not read. Give the file of instances"
                    )
                sample = samples.get(identifier(entry.get("image_id")))
                if sample is None:
                    cause = f"its image_id, {entry.get('image_id')!r}, is not among the images. Add that, or remove it"
                    self.unreadable.append(Unreadable(f"{file.path}: {title_of(entry)}", cause))
                    continue
                self._places.extend((sample, number, record))
                describes_object = self._observe(flattened(entry), sample)
                if entry.get("category_id") is None and not (describes_object and has_categories):
                    continue
                category = identifier(entry.get("category_id"))
                if has_categories and category not in file.names:
                    self._problems.setdefault(
                        sample,
                        f"{title_of(entry)} in {file.path} has the category_id {category}, which is not among the "
                        "categories. Add it there, or remove the annotation",
                    )
                    continue
                used.add(category)
                classified += [] if describes_object else [sample]
        return classified

    def _observe(self, entry: dict[str, Any], sample: int) -> bool:
        """Note what an annotation has, and return whether it is an object."""
        describes_object = is_object(entry)
        self._tallies["object" if describes_object else "note"].observe(entry)
        if outline_of(entry):
            self._found.add("instances")
        if isinstance(points := entry.get("keypoints"), list) and points:
            self._most_keypoints = max(self._most_keypoints, len(points) // 3 if len(points) > 2 else 1)
        if not describes_object and entry.get("caption") is not None:
            self._found.add("captions")
        if describes_object and entry.get("rotation"):
            self.account.add(_ROTATED, self._keys[sample])
        return describes_object

    def _add_fields(self, files: list[CocoFile], classified: list[int]) -> None:
        options, objects = self._options, self._tallies["object"]
        FIELDS.check(sum(len(tally.counts) for tally in self._tallies.values()), f"the keys in {files[0].path} make")
        self._attributes = {
            key: dtype
            for key in sorted(objects.counts)
            if (dtype := objects.dtype_of(key)) and columns.forced_type(key, options) is None
        }
        self._keypoints: KeypointField | None = None
        self._layouts: list[dict[str, list[int]]] = []
        if self._most_keypoints:
            self._keypoints, self._layouts = keypoint_layout(files, self._most_keypoints)
            if len(self._keypoints.names) > 1 and not self._keypoints.flip_pairs:
                self.warnings.append(
                    f"no two keypoints in {files[0].path} are named as left and right, so a flip will exchange none. "
                    "If it should, give their category a list of 'keypoints' with names such as left_eye and right_eye"
                )
        if objects.total or not self._tallies["note"].total:
            attributes = {"iscrowd": "bool", "area": "float32"} | self._attributes
            self._add_object_fields(attributes, "instances" in self._found, self._keypoints)
        if "captions" in self._found:
            self.fields["captions"] = columns.make_field("json", options)
        self._has_one_class_each = sorted(classified) == list(range(len(self)))
        if classified and self.classes:
            self.account.add(_NO_PLACE, self._keys[classified[0]], len(classified) if objects.total else 0)
            is_single = self._has_one_class_each
            self.fields["label"] = (
                columns.make_field("int", options) if is_single else MultiLabelField(len(self.classes))
            )
        self.fields["image_id"] = columns.make_field("int" if self._are_ids_numbers else "text", options)
        #: For each field that `--column` asks for: whether its key is that of an image, object or note, and the key.
        self._extras: dict[str, tuple[str, str]] = {}
        for owner, tally in self._tallies.items():
            for key in sorted(tally.counts.keys() - (self._attributes if owner == "object" else ())):
                self._add_column(owner, key, tally.counts[key])

    def _add_column(self, owner: str, key: str, count: int) -> None:
        kind = columns.forced_type(key, self._options)
        if kind == "drop":
            self.account.add(columns.DROPPED_COLUMNS, key)
        elif kind is None:
            what = f"values of '{key}' in the {'images' if owner == 'image' else 'annotations'}"
            cure = f"{columns.column_flag(key, 'json')} stores these values"
            self.account.add(Remark("ignored" if key in _RECORD_KEEPING else "warning", what, cure), total=count)
        elif kind not in _COLUMN_KINDS or (owner != "image" and kind != "json"):
            raise UsageError(f"'{key}' cannot be stored as {kind}. {columns.column_flag(key, 'json')} takes any value")
        else:
            name = columns.free_name(key, self.fields)
            self.fields[name], self._extras[name] = columns.make_field(kind, self._options), (owner, key)

    def _keep_header(self, files: list[CocoFile]) -> None:
        """Put the categories, `info` and `licenses` into the metadata. Of several files, the first to have one wins."""
        header: dict[str, Any] = {}
        categories: dict[tuple[str, str], dict[str, Any]] = {}
        for file in files:
            for key, value in file.document.items():
                if isinstance(value, list) and value and key != "licenses":
                    self.account.add(_OTHER_LISTS, key)
                else:
                    header.setdefault(key, value)
            for category in file.categories:
                key = identifier(category["id"])
                known = categories.get((key, file.names[key]), {})
                categories[key, file.names[key]] = category | known | {"label": file.labels.get(key)}
        self.metadata["coco"] = header | {"categories": list(categories.values())}

    def _read_image(self, index: int) -> bytes:
        return self._mounts.read(self._paths[index])

    def _annotation(self, index: int) -> Annotation:
        image, entries = self._images[index], self._entries(index)
        objects = [(file, entry) for file, entry in entries if is_object(entry)]
        notes = [(file, entry) for file, entry in entries if not is_object(entry)]
        annotation = Annotation(stated_size(image.get("height"), image.get("width")))
        self._read_objects(annotation, objects)
        classes = self._labels_of((file, entry) for file, entry in notes if entry.get("category_id") is not None)
        annotation.values = {
            "captions": [str(entry["caption"]) for _, entry in notes if entry.get("caption") is not None],
            "label": classes[0] if self._has_one_class_each else sorted(set(classes)),
            "image_id": (int if self._are_ids_numbers else str)(identifier(image["id"])),
        }
        for name, (owner, key) in self._extras.items():
            rows = objects if owner == "object" else notes
            annotation.values[name] = image.get(key) if owner == "image" else [entry.get(key) for _, entry in rows]
        return annotation

    def _entries(self, index: int) -> list[tuple[int, dict[str, Any]]]:
        """A sample's annotations, each with its file's number. One that a later file repeats is merged with that."""
        entries: list[tuple[int, dict[str, Any]]] = []
        #: The positions of the objects that are alike, and how many of those each file has listed so far.
        alike: dict[str, list[int]] = defaultdict(list)
        listed: Counter[tuple[int, str]] = Counter()
        for _, file, record in self._rows[self._starts[index] : self._starts[index + 1]].tolist():
            entry = flattened(self._records[record])
            if len(self._labels) == 1 or not is_object(entry):
                entries.append((file, entry))
                continue
            identity = identity_of(entry)
            places, number = alike[identity], listed[file, identity]
            listed[file, identity] += 1
            if number == len(places):
                places.append(len(entries))
                entries.append((file, entry))
            else:
                # The file that has the keypoints is the one whose categories name them.
                earlier_file, earlier = entries[places[number]]
                filled = {key: value for key, value in entry.items() if value or key not in earlier}
                entries[places[number]] = file if entry.get("keypoints") else earlier_file, earlier | filled
        return entries

    def _read_objects(self, annotation: Annotation, objects: list[tuple[int, dict[str, Any]]]) -> None:
        boxes, areas, crowds = [], [], []
        keypoints = np.zeros((len(objects), len(self._keypoints.names) if self._keypoints else 0, 3))
        for (file, entry), points in zip(objects, keypoints, strict=True):
            try:
                if entry.get("keypoints"):
                    self._read_keypoints(points, file, entry)
                boxes.append(box := box_of(entry, points))
                if (area := entry.get("area")) is None:
                    report(_NO_AREA)
                    area = abs((box[2] - box[0]) * (box[3] - box[1]))
                area, is_crowd = finite_numbers([area, entry.get("iscrowd") or 0], "area and iscrowd").tolist()
            except UsageError as error:
                raise UsageError(f"{title_of(entry)}: {error}") from None
            areas.append(area)
            crowds.append(bool(is_crowd))
        annotation.boxes, annotation.labels = boxes, self._labels_of(objects)
        annotation.attributes = {"iscrowd": crowds, "area": areas} | {
            key: [value if isinstance(value := entry.get(key), int | float) else math.nan for _, entry in objects]
            for key in self._attributes
        }
        annotation.outlines = [outline_of(entry) for _, entry in objects]
        annotation.keypoints = keypoints if self._keypoints else None

    def _read_keypoints(self, points: Array, file: int, entry: dict[str, Any]) -> None:
        places = self._layouts[file].get(identifier(entry.get("category_id")), range(len(points)))
        numbers = finite_numbers(entry["keypoints"], "keypoints")
        if numbers.size != 3 * len(places):
            raise UsageError(
                f"it has {numbers.size} numbers for {len(places)} keypoints, but each takes x, y and a visibility. "
                "Correct it, or its category's list of keypoints"
            )
        points[places] = numbers.reshape(-1, 3)

    def _labels_of(self, entries: Iterable[tuple[int, dict[str, Any]]]) -> list[int]:
        """Only in a file without categories can an object lack one. Its label is then 0."""
        return [self._labels[file].get(identifier(entry.get("category_id")), 0) for file, entry in entries]


def _is_int64(text: str) -> bool:
    """Whether an id is a number. "007" is not, since its zeros would be lost."""
    digits = text.removeprefix("-")
    return digits.isascii() and digits.isdigit() and not columns.is_code(digits)
