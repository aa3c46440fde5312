"""Pairing images with the masks in another folder, by their file names without the extension (their stems)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ....dataset_format.common.account import Account, Remark
from ....dataset_format.common.errors import StokerError, UsageError
from ....fields.base import Field
from ....fields.image import pillow
from ....fields.image.arrays import upright_size_of
from ....fields.mask.field import MaskField
from ..base import SourceError, SourceOptions
from ..names import Names, without_extension
from .tree import OTHER_FILES, Tree, joined

_MISSING, _AMBIGUOUS = -1, -2
_EXAMPLES = 32
MASK_SUFFIXES = ("", "_mask", "-mask", "_seg")


def mask_field(options: SourceOptions, examples: Iterable[bytes | None]) -> Field:
    """The field for masks. It is uint16 if `--mask-dtype` says so, or if one of the example files has 16 bits."""
    dtype = options.mask_dtype or ("uint16" if any(map(_is_deep, examples)) else "uint8")
    return MaskField(dtype, max_resolution=options.max_resolution, apply_orientation=options.apply_orientation)


class MaskFinder:
    """Finds each image's mask. That of `cat/1.jpg` is `cat/1.*` or, if either folder has no subfolders, `1.*`."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._names = Names()
        self._by_path: dict[str, int] = {}
        self._by_stem: dict[str, int] = {}
        for folder in sorted(tree.folders):
            for name, _ in tree.images_in(folder):
                path = without_extension(name)
                for table, stem in ((self._by_path, path), (self._by_stem, path.rpartition("/")[2])):
                    table[stem] = _AMBIGUOUS if stem in table else len(self._names)
                self._names.append(name)
        self._uses = bytearray(len(self._names))
        self._shared: list[str] = []
        self._is_ambiguous = False
        tree.folders.clear()

    def find(self, image_name: str) -> int:
        """Return the number by which `read` finds the image's mask. If there is no single mask, `read` raises."""
        path = without_extension(image_name)
        folder, _, stem = path.rpartition("/")
        for suffix in MASK_SUFFIXES:
            number = self._by_path.get(path + suffix, _MISSING)
            if number == _MISSING:
                number = self._by_stem.get(stem + suffix, _MISSING)
                # A mask in another class's folder belongs to another image of the same name.
                if folder and number != _MISSING and (number == _AMBIGUOUS or "/" in self._names[number]):
                    continue
            if number >= 0:
                if self._uses[number]:
                    self._shared.append(self._names[number])
                self._uses[number] = 1
            self._is_ambiguous |= number == _AMBIGUOUS
            if number != _MISSING:
                return number
        return _MISSING

    def finish(self) -> Account:
        """Check the pairing after the last `find`, and return the account of the files that were not used."""
        if not any(self._uses) and not self._is_ambiguous:
            example = f"one there is '{self._names[0]}'" if self._names else "it holds no images"
            raise SourceError(
                f"no mask in {self.tree.path} is named as an image is, such as 1.png for 1.jpg: {example}"
            )
        if self._shared:
            raise SourceError(
                f"several images have the stem of the mask {self.tree.path / self._shared[0]}. "
                "Rename them, or arrange the masks in the same folders as the images"
            )
        self._by_path, self._by_stem = {}, {}
        account = self.tree.account
        if num_spare := self._uses.count(0):
            account.add(Remark("ignored", "masks without an image"), self._names[self._uses.index(0)], num_spare)
        for folder, (names, _) in self.tree.others.items():
            account.add(OTHER_FILES, joined(folder, names[0]), len(names))
        return account

    def examples(self) -> Iterator[bytes]:
        for number in range(0, len(self._names), len(self._names) // _EXAMPLES + 1):
            with contextlib.suppress(UsageError):
                yield self.read(number)

    def read(self, number: int) -> bytes:
        if number == _MISSING:
            raise UsageError(f"{self.tree.path} has no mask with its stem")
        if number == _AMBIGUOUS:
            raise UsageError(f"{self.tree.path} has several masks with its stem. Keep one")
        try:
            return self.tree.read(self._names[number], 0)
        except UsageError as error:
            raise UsageError(f"its mask {self._names[number]}: {error}") from None


def check_sizes_match(image: bytes, mask: bytes, apply_orientation: bool) -> None:
    """Refuse a mask whose size differs from its image's, once both are turned as their EXIF data says."""
    try:
        image_size, mask_size = (upright_size_of(data, apply_orientation) for data in (image, mask))
    except StokerError:
        return  # The field reports an unreadable file when it encodes it.
    if image_size != mask_size:
        is_turned = apply_orientation and upright_size_of(image, False) == upright_size_of(mask, False)
        advice = "If the mask was drawn without regard to EXIF, pass --no-orientation" if is_turned else "Resize one"
        raise UsageError(
            f"the image is {image_size[1]}x{image_size[0]}, but its mask is {mask_size[1]}x{mask_size[0]}. {advice}"
        )


def _is_deep(mask: bytes | None) -> bool:
    try:
        return pillow.open_image(mask or b"").mode.startswith("I")
    except StokerError:
        return False
