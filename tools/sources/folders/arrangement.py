"""Which folders of a tree are its classes, and warnings for layouts that are probably not meant as classes."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Collection

from ..base import OnlyVideosError, SourceError
from ..names import IMAGE_FOLDERS, SPLITS, has_video_extension, some
from .masks import MASK_SUFFIXES
from .tree import NOT_VIDEOS, OTHER_FILES, Tree, joined

_MASK_FOLDERS = {"masks", "mask", "annotations", "labels", "segmentationclass"}
_TARGET_WORDS = {"hr", "depth", "depths", "gt", "target"}


class Arrangement:
    """Decides which folders of a tree are classes. `classes` lists each one's subfolders in torchvision's order.

    A folder whose images are all at the top has no classes.
    """

    def __init__(self, tree: Tree, known_classes: Collection[str], is_alone: bool) -> None:
        self.tree = tree
        self.top = ""
        self.classes = self._folders_by_class()
        if not tree.has_images:
            if any(has_video_extension(name) for names, _ in tree.others.values() for name in names):
                raise OnlyVideosError(f"{tree.path} holds videos, and no images")
            for folder, (names, _) in tree.others.items():
                tree.account.add(NOT_VIDEOS if tree.takes_videos else OTHER_FILES, joined(folder, names[0]), len(names))
            seen = "; ".join(entry.title() for entry in tree.account)
            raise SourceError(f"{tree.path} holds no {tree.medium}s" + (f" (it has {seen})" if seen else ""))
        for folder, (names, _) in tree.others.items() if tree.takes_videos else ():
            if folder.rpartition("/")[2] == "meta" and "info.json" in names:
                step = "Unpack the archive, and give" if tree.is_archive else "Give"
                raise SourceError(f"{tree.path} holds a LeRobot dataset. {step} the folder that has {folder} in it")
        # An archive usually has one outer folder around everything, which is not a class. Descend past it.
        while tree.is_archive and not tree.root and len(self.classes) == 1 and not tree.count_in(self.top):
            [name] = self.classes
            holds_images = tree.count_in(joined(self.top, name)) == self._count(name)
            if name in known_classes or (holds_images and not is_alone):
                break
            self.top = joined(self.top, name)
            self.classes = self._folders_by_class()
        self.empty_classes = [name for name in self.classes if not self._count(name)]
        if len(self.empty_classes) == len(self.classes):
            self.classes, self.empty_classes = {}, []

    def make_one_class(self, name: str) -> None:
        """Put all of the tree's images in one class, whatever folders they are in."""
        self.classes = {
            name: [self.top, *(folder for folders in self._folders_by_class().values() for folder in folders)]
        }
        self.empty_classes = []

    def num_loose_images(self) -> int:
        """The number of images that are beside the class folders, and so are in no class."""
        is_taken = not self.classes or any(self.top in folders[:1] for folders in self.classes.values())
        return 0 if is_taken else self.tree.count_in(self.top)

    def key_start(self) -> int:
        """Where the key begins in an image's full name."""
        return len(self.top) + bool(self.top)

    def doubts(self) -> list[str]:
        """Warnings for a layout that the user probably did not mean as classes, with the commands to use instead."""
        path, doubts = self.tree.path, []
        by_lower_case = {name.lower(): name for name in self.classes}
        splits = [name for name in self.classes if name.lower() in SPLITS]
        images, masks = by_lower_case.keys() & IMAGE_FOLDERS, by_lower_case.keys() & _MASK_FOLDERS
        if len(splits) > 1 or (splits and len(self.classes) == 1):
            first, *others = sorted(splits, key=lambda name: (not name.lower().startswith("train"), name))
            commands = [f"write_dataset {self._source(first)} {first}.stoker"]
            has_classes = any(map(self.tree.count_in, self.classes[first][1:]))
            labels = f" --classes-from {first}.stoker" if has_classes else ""
            commands += [f"write_dataset {self._source(name)} {name}.stoker{labels}" for name in others]
            doubts.append(
                f"{path} holds {some(splits)}, which look like splits but become classes. "
                f"To convert each on its own, run: {' && '.join(commands)}"
            )
        elif images and masks and self._are_paired(by_lower_case[min(images)], by_lower_case[min(masks)]):
            image_folder, mask_folder = by_lower_case[min(images)], by_lower_case[min(masks)]
            doubts.append(
                f"{path} holds {some([image_folder, mask_folder])}, which become classes. To pair images with "
                f"masks, run: write_dataset {self._source(image_folder)} OUT.stoker --masks {self._source(mask_folder)}"
            )
        elif pair := self._pair():
            doubts.append(
                f"{path} holds {some(pair)}, which become classes. To store them as pairs, run: write_dataset "
                f"{self._source(pair[0])} OUT.stoker --pair {shlex.quote(f'target={path / pair[1]}')}"
            )
        elif (
            len(self.classes) == 1 and len(folders := next(iter(self.classes.values()))) > 2 and folders[0] != self.top
        ):
            doubts.append(
                f"{path} has the one class {some(self.classes)}. If the folders in that are the classes, "
                f"run: write_dataset {self._source(folders[0][self.key_start() :])} OUT.stoker"
            )
        if self._is_yolo():
            doubts.append(
                f"{path} looks like a YOLO dataset, with images/ beside labels/. Its folders become the classes. "
                "To store its boxes, pass --annotations yolo"
            )
        if self.empty_classes:
            doubts.append(
                f"{path} has classes without {self.tree.medium}s, which keep their labels: {some(self.empty_classes)}"
            )
        return doubts

    def _are_paired(self, images: str, masks: str) -> bool:
        """Whether `--masks` would work on these two classes, judging by the first image."""
        tree = self.tree
        image_names, mask_names = (
            (name for folder in self.classes[each] for name in tree.folders[folder][0]) for each in (images, masks)
        )
        stem = next(image_names, "").rpartition(".")[0]
        stems = {stem + suffix for suffix in MASK_SUFFIXES}
        return not tree.is_archive and any(name.rpartition(".")[0] in stems for name in mask_names)

    def _pair(self) -> list[str]:
        """Two classes of one size such as LR and HR, with the one that is named as a target last. Or else nothing."""
        targets = [name for name in self.classes if _TARGET_WORDS & set(re.findall("[a-z]+", name.lower()))]
        if self.tree.is_archive or len(self.classes) != 2 or len(targets) != 1:
            return []
        pair = sorted(self.classes, key=targets.__contains__)
        return pair if self._count(pair[0]) == self._count(pair[1]) else []

    def _is_yolo(self) -> bool:
        for folder, (names, _) in self.tree.others.items():
            before, is_found, after = f"/{folder}/".rpartition("/labels/")
            images = f"{before}/images/{after}".strip("/")
            if is_found and images in self.tree.folders and any(name.endswith(".txt") for name in names):
                return True
        return False

    def _source(self, name: str) -> str:
        """The arguments that name one of the top folders as the source."""
        if self.tree.is_archive:
            root = joined(self.tree.root, joined(self.top, name))
            return f"{shlex.quote(str(self.tree.path))} --root {shlex.quote(root)}"
        return shlex.quote(str(self.tree.path / name))

    def _count(self, name: str) -> int:
        return sum(map(self.tree.count_in, self.classes[name]))

    def _folders_by_class(self) -> dict[str, list[str]]:
        classes, prefix = defaultdict(list), joined(self.top, "")
        for folder in sorted(self.tree.folders):
            if folder and folder.startswith(prefix):
                classes[folder[len(prefix) :].partition("/")[0]].append(folder)
        return dict(sorted(classes.items()))
