"""Pascal VOC as a source: an XML file for each image, lists of images for the splits, and masks."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from ....dataset_format.common.account import Remark, report
from ....dataset_format.common.errors import UsageError
from ....fields.mask.field import read_labels
from ..base import Source, SourceError, SourceOptions
from ..folders.masks import check_sizes_match, mask_field
from ..folders.opening import open_tree
from ..folders.tree import Tree, joined
from ..names import composed
from ..tables.classes import label_names
from .listing import ListedImages, Listing, choose_split, stem_of
from .objects import Annotation, Pickles, finite_numbers, stated_size

#: The classes of the Pascal VOC challenge, at the numbers that its masks give them.
_CHALLENGE_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
#: The folders of masks, by the field that each gives.
_MASK_FOLDERS = {"mask": "segmentationclass", "instances": "segmentationobject"}
#: In a mask, the pixels along the edges of objects that belong to none.
_VOID = 255
_FLAGS = ("difficult", "truncated", "occluded")
_TRUTH = {
    "1": True,
    "true": True,
    "yes": True,
    "0": False,
    "false": False,
    "no": False,
    "": False,
    "unspecified": False,
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_IN_OR_OUT = re.compile(r"\s-?[01]$")
_DECLARED_ENCODING = re.compile(rb"\s*<\?xml[^>]*encoding=[\"']([\w-]+)")

_SPARE_INSTANCES = Remark("warning", "masks of objects that no XML file lists, which are not stored")


class _Parsed(NamedTuple):
    size: tuple[int, int] | None
    names: list[str]
    boxes: list[list[float]]
    flags: list[list[bool]]
    #: The other tags in the objects, such as "pose" and "part".
    other_tags: list[str]
    is_of_challenge: bool


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    with contextlib.ExitStack() as stack:
        trees = [stack.enter_context(contextlib.closing(open_tree(path, options, reads_others=True))) for path in paths]
        source = VocSource(paths, trees, options)
        stack.pop_all()
    return source


class VocSource(ListedImages):
    """The fields are `image` and `boxes`, then `instances` and `mask` if every image of the split has them."""

    _extension = "xml"

    def __init__(self, paths: Sequence[Path], trees: Sequence[Tree], options: SourceOptions) -> None:
        super().__init__(trees, options)
        listings = [Listing(tree, options) for tree in trees]
        files = [self._find_annotations(listing, _in_folder(listing, None)) for listing in listings]
        masks = {
            listing: {
                field: listing.companions(found, _in_folder(listing, folder), [folder])
                for field, folder in _MASK_FOLDERS.items()
            }
            for listing, found in zip(listings, files, strict=True)
        }
        self._expects_annotations = any(any(found.values()) for found in files)
        if not self._expects_annotations and not any(each["mask"] for each in masks.values()):
            raise SourceError(
                f"{paths[0]} has no annotations in Pascal VOC's layout, such as Annotations/1.xml for "
                "JPEGImages/1.jpg. Give the folder that holds both"
            )
        splits = [
            _image_sets(listing, found) or self._splits_by_folder(found)
            for listing, found in zip(listings, files, strict=True)
        ]
        #: For each sample, the name and number of each of its masks, by field.
        self._masks = Pickles()
        used, mask_counts = set[str](), dict.fromkeys(_MASK_FOLDERS, 0)
        for listing, name, parsed in self._add_samples(listings, files, choose_split(splits, paths, options)):
            own = {field: found[name] for field, found in masks[listing].items() if name in found}
            self._masks.append({field: (file, listing.images[file]) for field, file in own.items()})
            mask_counts = {field: count + (field in own) for field, count in mask_counts.items()}
            used.update(parsed.names if parsed else ())
            for tag in parsed.other_tags if parsed else ():
                self.account.add(Remark("ignored", f"<{tag}> tags of objects"), name)
        for listing, found in masks.items():
            listing.used.update(file for each in found.values() for file in each.values())
        self._number_classes(listings, files, used)
        self._add_fields(mask_counts, [name for each in splits for name in each])
        self._account_for_rest(listings, files)
        self._finish(paths[0])

    def _number_classes(
        self, listings: Sequence[Listing], files: Sequence[Mapping[str, str | None]], used: set[str]
    ) -> None:
        """The classes are those of the whole dataset, so that all of its splits get the same labels."""
        given = self._options.classes or next(filter(None, map(_label_map, listings)), None)
        if given is not None and (self._options.classes or used <= set(given)):
            self.classes, self._labels = label_names(used, given, self.warnings)
            return
        found, is_of_challenge = set(used), False
        for listing, of_images in zip(listings, files, strict=True):
            for file in filter(None, of_images.values()):
                with contextlib.suppress(UsageError):  # It is reported when its own split is converted.
                    if parsed := self._parse(listing, file):
                        found.update(parsed.names)
                        is_of_challenge |= parsed.is_of_challenge
        given = _CHALLENGE_CLASSES if is_of_challenge and found <= set(_CHALLENGE_CLASSES) else None
        classes, self._labels = label_names(found, given, self.warnings)
        self.classes = classes or None

    def _add_fields(self, mask_counts: Mapping[str, int], splits: list[str]) -> None:
        is_whole = {field: count == len(self) > 0 for field, count in mask_counts.items()}
        is_whole["instances"] &= self._expects_annotations
        if self._expects_annotations:
            self._add_object_fields(dict.fromkeys(_FLAGS, "bool"), is_whole["instances"], None)
        if is_whole["mask"]:
            examples = (self._read_mask(index, "mask") for index in range(min(len(self), 32)))
            self.fields["mask"] = mask_field(self._options, examples)
        segmented = [split for split in splits if split.lower().startswith("segmentation/")]
        wanted = f"segmentation/{self._options.split}".lower()
        advised = next((split for split in segmented if split.lower() == wanted), next(iter(segmented), None))
        cure = f"--split {advised} takes only images that have them" if advised else "List those images in a split"
        for field, count in mask_counts.items():
            if count < len(self):
                what = "masks that are not stored, since other images have none"
                self.account.add(Remark("warning", what, cure), total=count, field=field)
            elif not is_whole[field]:
                self.account.add(_SPARE_INSTANCES, total=count)

    def _parse(self, listing: Listing, name: str) -> _Parsed | None:
        try:
            root = ElementTree.fromstring(_xml_text(listing, name, self._options.encoding).lstrip())
            objects = list(map(_read_object, root.findall(".//object")))
        except ElementTree.ParseError as error:
            raise UsageError(f"{listing.place(name)} is not valid XML: {error}. Correct it") from None
        except _BadObjectError as error:
            raise UsageError(f"{listing.place(name)}: {error}") from None
        if root.tag != "annotation" and not objects:
            raise UsageError(f"{listing.place(name)} has <{root.tag}> where Pascal VOC has <annotation>. Remove it")
        size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
        names, boxes, flags = map(list, zip(*objects, strict=True)) if objects else ([], [], [])
        tags = [child.tag for child in root.findall(".//object/*") if _is_other_tag(child)]
        return _Parsed(size, names, boxes, flags, tags, "VOC" in root.findtext("source/database", ""))

    def _read_mask(self, index: int, field: str) -> bytes:
        return self._trees[self._homes[index]].read(*self._masks[index][field])

    def _annotation(self, index: int) -> Annotation:
        parsed: _Parsed = self._parsed[index] or _Parsed(None, [], [], [], [], False)
        flags = {name: [row[place] for row in parsed.flags] for place, name in enumerate(_FLAGS)}
        annotation = Annotation(parsed.size, parsed.boxes, [self._labels[name] for name in parsed.names], flags)
        if "mask" in self.fields:
            annotation.values["mask"] = mask = self._read_mask(index, "mask")
            check_sizes_match(self._read_image(index), mask, self._options.apply_orientation)
        if "instances" in self.fields:
            annotation.outlines = self._instances(index, len(parsed.boxes))
        return annotation

    def _instances(self, index: int, count: int) -> list[Any]:
        """In SegmentationObject, the pixels of the XML file's first object are 1, those of the second 2, and so on."""
        try:
            numbers = read_labels(self._read_mask(index, "instances"), self._options.apply_orientation)
        except UsageError:
            raise UsageError(
                f"{self._masks[index]['instances'][0]} is damaged, or has colours and not the objects' numbers. "
                "--column instances=drop leaves out those masks"
            ) from None
        present = set(np.unique(numbers).tolist()) - {0, _VOID}
        for _ in present - set(range(1, count + 1)):
            report(_SPARE_INSTANCES)
        return [numbers == number if number in present else None for number in range(1, count + 1)]


class _BadObjectError(Exception):
    """An <object> cannot be read."""


def _read_object(element: ElementTree.Element) -> tuple[str, list[float], list[bool]]:
    name = composed(element.findtext("name", "").strip())
    texts = [element.findtext(f"bndbox/{corner}") for corner in _CORNERS]
    if not name or None in texts:
        raise _BadObjectError(f"the object '{name}' needs a <name>, and a <bndbox> with <{'>, <'.join(_CORNERS)}>")
    try:
        box = finite_numbers([str(text).replace(",", ".") for text in texts], f"the corners of '{name}'").tolist()
        flags = [_TRUTH[element.findtext(flag, "").strip().lower()] for flag in _FLAGS]
    except UsageError as error:
        raise _BadObjectError(str(error)) from None
    except KeyError as error:
        raise _BadObjectError(f"'{name}' has {error} for one of <{'>, <'.join(_FLAGS)}>. Write 0 or 1") from None
    # VOC counts pixels from 1 and includes the last, so the box starts one earlier. Some tools write 0 for the edge.
    return name, [*(max(start - 1, min(start, 0)) for start in box[:2]), *box[2:]], flags


def _is_other_tag(child: ElementTree.Element) -> bool:
    has_content = len(child) or (child.text or "").strip() not in ("", "Unspecified")
    return child.tag not in ("name", "bndbox", *_FLAGS) and bool(has_content)


def _xml_text(listing: Listing, name: str, encoding: str | None) -> str:
    """The parser itself knows few encodings, so the file is decoded here with the one that it declares."""
    data = listing.tree.read(name, listing.others[name])
    if encoding is None and (declared := _DECLARED_ENCODING.match(data)) and not data.isascii():
        with contextlib.suppress(LookupError, UnicodeError):
            listing.used.add(name)
            return data.decode(declared[1].decode())
    return listing.text(name)


def _in_folder(listing: Listing, mask_folder: str | None) -> list[str]:
    """The images in that folder of masks or, for None, in no folder of masks, such as SegmentationClassAug."""
    starts = tuple(_MASK_FOLDERS.values())

    def folder_of(name: str) -> str | None:
        return next((part for part in name.lower().split("/")[:-1] if part.startswith(starts)), None)

    return [name for name in listing.images if folder_of(name) == mask_folder]


def _image_sets(listing: Listing, images: Iterable[str]) -> dict[str, list[str]]:
    """The splits in ImageSets. Main/val.txt is "val", and Segmentation/val.txt is "Segmentation/val".

    A list with more than a name in each line is for one class or task, such as Main/cat_val.txt, and is no split.
    """
    by_stem = defaultdict(list)
    for name in images:
        by_stem[stem_of(name)].append(name)
    splits: dict[str, list[str]] = {}
    for file in listing.with_extension("txt"):
        match = re.fullmatch(r"(?i)(|.*/)ImageSets/(?:Main/)?(Segmentation/)?([^/]*)\.txt", file)
        if match is None or any(_IN_OR_OUT.search(line) and line not in by_stem for line in listing.lines(file)[:1]):
            continue
        for line in listing.lines(file):
            own_name = composed(posixpath.basename(line.replace("\\", "/")))
            named = by_stem.get(own_name) or by_stem.get(stem_of(own_name), [])
            found = [name for name in named if name.startswith(match[1])]
            exact = [name for name in found if f"/{line}." in f"/{name}."]
            splits.setdefault((match[2] or "") + match[3], []).extend(exact or found or [line])
    return splits


def _label_map(listing: Listing) -> list[str] | None:
    """CVAT lists the classes in labelmap.txt, as "name:colour::"."""
    if (name := joined(listing.top, "labelmap.txt")) not in listing.others:
        return None
    return [composed(line.partition(":")[0]) for line in listing.lines(name) if not line.startswith("#")]
