"""An ImageFolder, on disk or in archives: torchvision's order and labels, with paths as keys."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...dataset_format.errors import UsageError
from ...fields.scalar_fields import IntField
from .arrangement import Arrangement
from .base import IndexedSource, SourceOptions
from .classes import label_names
from .masks import MaskFinder, check_sizes_match, mask_field
from .names import Names, portable
from .tree import Tree, joined


class _Part(NamedTuple):
    tree: Tree
    top: str
    key_prefix: str


class ImageFolder(IndexedSource):
    """Several trees follow each other and share their classes. Their keys then start with the tree's name."""

    def __init__(self, trees: Sequence[Tree], options: SourceOptions, masks: MaskFinder | None = None) -> None:
        super().__init__({"image": options.image_field()})
        self._trees, self._masks, self._apply_orientation = trees, masks, options.apply_orientation
        for tree in [*trees, *([masks.tree] if masks else [])]:
            self.unreadable += tree.unreadable
        if self.unreadable and not options.skip_bad:
            raise self.unreadable[0].as_error()
        arrangements = [Arrangement(tree, options.classes or (), len(trees) == 1) for tree in trees]
        labels = self._number_classes(arrangements, options)
        if labels:
            self.fields["label"] = IntField()
        if masks:
            self.fields["mask"] = mask_field(options, masks.examples())
        self.is_shareable = all(tree.is_shareable for tree in trees)
        self.keys = self._keys = Names()
        self._labels, self._numbers, self._mask_numbers = array("i"), array("q"), array("q")
        self._starts: list[int] = []
        self._parts: list[_Part] = []
        for arrangement, prefix in zip(arrangements, _key_prefixes(trees), strict=True):
            self._add(arrangement, prefix, labels)
        if masks:
            self.ignored += masks.finish()
        elif len(trees) == 2 and not labels and any("mask" in tree.path.name.lower() for tree in trees):
            self.warnings.append("both folders are stored as images. To pair images with masks, pass --masks FOLDER")

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        part = self._parts[bisect_right(self._starts, index) - 1]
        name = joined(part.top, self._keys[index][len(part.key_prefix) :])
        image = part.tree.read(name, self._numbers[index])
        values = (image, self._labels[index]) if "label" in self.fields else (image,)
        if self._masks is None:
            return values
        mask = self._masks.read(self._mask_numbers[index])
        check_sizes_match(image, mask, self._apply_orientation)
        return (*values, mask)

    def close(self) -> None:
        for tree in self._trees:
            tree.close()

    def _number_classes(self, arrangements: list[Arrangement], options: SourceOptions) -> dict[str, int]:
        flat = [each.tree.path for each in arrangements if not each.classes]
        if len(flat) == len(arrangements):
            return {}
        if flat:
            raise UsageError(f"{flat[0]} has no class folders, but other sources have. Convert it on its own")
        # A folder without images needs no label from `--classes-from`, but has one from torchvision.
        found = {
            name
            for each in arrangements
            for name in each.classes.keys() - (each.empty_classes if options.classes is not None else ())
        }
        self.classes, labels = label_names(found, options.classes, self.warnings)
        return labels

    def _add(self, arrangement: Arrangement, key_prefix: str, labels: dict[str, int]) -> None:
        tree, start = arrangement.tree, arrangement.key_start()
        self._starts.append(len(self))
        self._parts.append(_Part(tree, arrangement.top, key_prefix))
        for class_name, folders in (arrangement.classes or {"": [arrangement.top]}).items():
            for folder in folders:
                for name, number in tree.images_in(folder):
                    self._keys.append(key_prefix + name[start:])
                    self._numbers.append(number)
                    self._labels.append(labels.get(class_name, 0))
                    if self._masks:
                        self._mask_numbers.append(self._masks.find(name[start:]))
        self.warnings += arrangement.doubts()
        self.ignored += tree.ignored
        if arrangement.classes:
            self.ignored["images outside class folders"] += tree.count_in(arrangement.top)
        tree.folders.clear()


def _key_prefixes(trees: Sequence[Tree]) -> list[str]:
    if len(trees) == 1:
        return [""]
    names = [portable(tree.path.resolve().name) for tree in trees]
    are_distinct = len(set(names)) == len(names)
    return [f"{name}/" if are_distinct else f"{name}-{number}/" for number, name in enumerate(names)]
