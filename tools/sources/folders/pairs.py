"""`--pair NAME=FOLDER`: a second image for each image, such as its high-resolution version or its depth map."""

from __future__ import annotations

import contextlib
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from ....dataset_format.common.account import Remark, report
from ....dataset_format.common.errors import UsageError
from ....fields.image.arrays import size_and_orientation, upright_size_of
from ..base import IndexedSource, SourceError, SourceOptions, Unreadable
from ..names import Names, some, without_extension
from .opening import open_tree
from .tree import OTHER_FILES, Tree, joined

#: The number of pairs from which the scale is found.
_EXAMPLES = 16
#: The parts of a name: DIV2K's mark of a scale ("x4"), Cityscapes' "8bit", and any other run of letters or digits.
_PART = re.compile(r"x\d[dmw]?(?![^\W_])|\d+bit|[^\W\d_]+?(?=x\d[dmw]?(?![^\W_]))|[^\W\d_]+|\d+")

_TURNED_ALONE = Remark(
    "warning",
    "pairs in which EXIF data turns or mirrors only one image, so that the two may not line up",
    "If both were saved the same way up, pass --no-orientation",
)


class PairedImages(IndexedSource):
    """A folder's samples, each with further images that are found by its key."""

    def __init__(self, images: IndexedSource, options: SourceOptions) -> None:
        super().__init__(dict(images.fields), images.classes, images.metadata)
        self._images, self._options, self._partners = images, options, list[_Partners]()
        for name in ("keys", "is_shareable", "warnings", "account", "label_tables", "unreadable", "columns"):
            setattr(self, name, getattr(images, name))
        assert images.keys is not None
        with contextlib.ExitStack() as stack:
            for name, path in options.pairs.items():
                if name in self.fields:
                    raise UsageError(f"--pair names the field '{name}', which the source has already. Choose another")
                tree = stack.enter_context(contextlib.closing(open_tree(path, replace(options, root=None))))
                self._add(name, _Partners(tree, images.keys))
            stack.pop_all()

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        values = self._images[index]
        others = [partners.read(index) for partners in self._partners]
        for partners, other in zip(self._partners, others, strict=True):
            self._check(values[0], other, partners.scale, partners.name_of(index))
        return (*values, *others)

    def scan(self, name: str) -> Iterator[tuple[str, Any]] | None:
        return self._images.scan(name)

    def close(self) -> None:
        self._images.close()
        for partners in self._partners:
            partners.tree.close()

    def _add(self, name: str, partners: _Partners) -> None:
        tree, options = partners.tree, self._options
        self.fields[name] = options.image_field()
        self._partners.append(partners)
        self.is_shareable &= tree.is_shareable
        self.account.merge(tree.account)
        self.unreadable += tree.unreadable
        bad = partners.first_problem() or next(iter(tree.unreadable), None)
        if bad and not options.skip_bad:
            raise bad.as_error(True)
        partners.scale = self._usual_scale(partners)
        if partners.scale != 1 and options.max_resolution is not None:
            raise UsageError(f"--max-resolution would change the scale between the images and '{name}'. Leave it out")
        self.metadata.setdefault("pair_scales", {})[name] = float(partners.scale)

    def _check(self, image: bytes, other: bytes, scale: Fraction, name: str) -> None:
        if (sizes := self._sizes(image, other)) is None:
            return
        (size, turn), (other_size, other_turn) = size_and_orientation(image), size_and_orientation(other)
        # If the sizes fit only once one image is turned, that turn was meant.
        is_in_doubt = self._options.apply_orientation and turn != other_turn and _fit(size, other_size, scale)
        if not _fit(sizes[0], sizes[1], scale):
            turned = UsageError(f"it fits {name} only until EXIF data turns one of them. {_TURNED_ALONE.flag_cure}")
            raise turned if is_in_doubt else _misfit(sizes[0], sizes[1], scale, name)
        if is_in_doubt:
            report(_TURNED_ALONE)

    def _usual_scale(self, partners: _Partners) -> Fraction:
        """How many times larger than their images most of the partners are, as a whole number or its inverse."""
        scales: Counter[Fraction] = Counter()
        for index in range(0, len(self), len(self) // _EXAMPLES + 1):
            with contextlib.suppress(UsageError):  # The writer meets the same error, and reports it.
                if sizes := self._sizes(self._images[index][0], partners.read(index)):
                    ratio = max(sizes[1]) / max(sizes[0])
                    scales[Fraction(round(ratio)) if ratio >= 1 else Fraction(1, round(1 / ratio))] += 1
        return scales.most_common(1)[0][0] if scales else Fraction(1)

    def _sizes(self, *files: bytes) -> list[tuple[int, int]] | None:
        try:
            return [upright_size_of(data, self._options.apply_orientation) for data in files]
        except UsageError:
            return None  # The field reports an unreadable file when it encodes it.


def _fit(size: tuple[int, int], other: tuple[int, int], scale: Fraction) -> bool:
    return all(side * scale == its for side, its in zip(size, other, strict=True))


def _misfit(size: tuple[int, int], other: tuple[int, int], scale: Fraction, name: str) -> UsageError:
    small, factor = (size, scale.numerator) if scale >= 1 else (other, scale.denominator)
    rule = "have one size" if scale == 1 else f"differ by a factor of exactly {factor}"
    return UsageError(
        f"it is {size[1]}x{size[0]}, and {name} is {other[1]}x{other[0]}, but the images of a pair must {rule} here. "
        f"Crop or resize {name if scale >= 1 else 'it'} to {small[1] * factor}x{small[0] * factor}"
    )


class _Partners:
    """The images of a tree that go with some keys."""

    scale: Fraction

    def __init__(self, tree: Tree, keys: Sequence[str]) -> None:
        self.tree, self._keys = tree, keys
        self._names, self._numbers = Names(), array("q")
        for folder in sorted(tree.folders):
            for name, number in tree.images_in(folder):
                self._names.append(name)
                self._numbers.append(number)
        #: For each key, the position of its partner in `_names`, or -1. `_doubts` says why, if there are candidates.
        self._places, self._doubts = _matches(keys, self._names)
        if max(self._places) < 0 and not self._doubts:
            example = f"'{self._names[0]}'" if self._names else "no images"
            raise SourceError(
                f"no image in {tree.path} is named as one of the source is: it has {example}, and the source has "
                f"'{keys[0]}'. Give the images of a pair one name, apart from a word that marks their folder"
            )
        spare = sorted(set(range(len(self._names))) - set(self._places))
        remark = Remark("warning", f"images in {tree.path} that belong to no sample, and are not stored")
        tree.account.add(remark, self._names[spare[0]] if spare else None, len(spare))
        for folder, (names, _) in tree.others.items():
            tree.account.add(OTHER_FILES, joined(folder, names[0]), len(names))
        tree.folders.clear()

    def name_of(self, index: int) -> str:
        return f"{self.tree.path}/{self._names[self._places[index]]}"

    def first_problem(self) -> Unreadable | None:
        index = next((index for index, place in enumerate(self._places) if place < 0), None)
        return None if index is None else Unreadable(self._keys[index], self._problem(index))

    def read(self, index: int) -> bytes:
        if (place := self._places[index]) < 0:
            raise UsageError(self._problem(index))
        try:
            return self.tree.read(self._names[place], self._numbers[place])
        except UsageError as error:
            raise UsageError(f"{self.name_of(index)}: {error}") from None

    def _problem(self, index: int) -> str:
        if index in self._doubts:
            return f"in {self.tree.path}, {self._doubts[index]}. Keep one, or arrange both folders in the same way"
        return f"{self.tree.path} has no image with its name. Add one"


def _matches(keys: Sequence[str], names: Sequence[str]) -> tuple[array[int], dict[int, str]]:
    """Match keys and names one to one. Return each key's position in `names` or -1, and why for some of the latter.

    Paths are compared as they are, and what is then left without the words that all paths of one side have, such as
    "x4" in 0001x4.png and "depth" in depth/depth_7.png. Folders count, unless one side has all its images in one.
    """
    sides = [[without_extension(name) for name in side] for side in (keys, names)]
    if any(len({path.rpartition("/")[0] for path in side}) == 1 for side in sides):
        sides = [[path.rpartition("/")[2] for path in side] for side in sides]
    marks = _common_words(sides[0]) | _common_words(sides[1])

    def unmarked(path: str) -> Hashable:
        return tuple(part for part in _PART.findall(path.lower()) if part not in marks) or path

    places, doubts = array("q", [-1] * len(keys)), dict[int, str]()
    forms: list[Callable[[str], Hashable]] = [str, unmarked]
    for form in forms:
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        left = [index for index, place in enumerate(places) if place < 0], sorted(set(range(len(names))) - set(places))
        for side, indices in enumerate(left):
            for index in indices:
                groups[form(sides[side][index])][side].append(index)
        for own, others in groups.values():
            if len(own) == len(others) == 1:
                places[own[0]] = others[0]
            elif own and others:
                doubt = f"{some(names[other] for other in others)} could go with {some(keys[index] for index in own)}"
                doubts.update(dict.fromkeys(own, doubt))
    return places, doubts


def _common_words(paths: list[str]) -> set[str]:
    """The parts that all the paths have. Plain numbers are left out, since they tell one pair from another."""
    common = set(_PART.findall(paths[0].lower())) if paths else set()
    for path in paths:
        common.intersection_update(_PART.findall(path.lower()))
    return {part for part in common if not part.isdigit()}
