"""Turning class names into labels: in sorted order, by number, or in the order that `--classes-from` gives."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ....dataset_format.common.errors import UsageError
from ....fields import Field, MultiLabelField
from ..base import SourceError
from ..names import composed, some
from .manifest_rows import decode_file

#: Names that are larger numbers are identifiers, and not labels.
_LARGEST_LABEL = 100_000
#: What copying leaves around a name: a terminal's colour codes, and HTML's tags and spaces.
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;")
_LABEL_SEPARATORS = ",|;/+ "
#: What pandas, databases and spreadsheets write for a missing value. "none" and "na" are often real classes.
_MISSING = ("nan", "<na>", "null", "\\n", "n/a", "#n/a", "#ref!", "#value!", "#name?", "#div/0!")
#: Names of classes with this many words on average, of which none repeats, are more likely captions.
_WORDS_OF_A_CAPTION = 4


def label_names(
    found: Collection[str], given: Sequence[str] | None, warnings: list[str]
) -> tuple[list[str], dict[str, int]]:
    """Return the class names to store, and the label of each name in `found`. `given` is from `--classes-from`."""
    if given is None:
        classes = sorted(found)
        _warn_of_lookalikes(classes, warnings)
        return classes, {name: label for label, name in enumerate(classes)}
    # An exact match wins over one that differs in how its accents are written.
    known = {composed(name): label for label, name in enumerate(given)} | {name: i for i, name in enumerate(given)}
    if unknown := sorted(name for name in found if composed(name) not in known):
        raise SourceError(
            f"these classes are not among those of --classes-from: {some(unknown)}. "
            f"It has {some(given)}. Rename or remove them"
        )
    return list(given), {name: known.get(name, known[composed(name)]) for name in found}


def renumbering(names: Sequence[str], given: Sequence[str], warnings: list[str]) -> list[int]:
    """The label in `given` of each of a file's declared classes. A name may stand twice, as ImageNet's "crane" does."""
    if list(names) == list(given):
        return list(range(len(names)))
    counts = Counter(given)
    if repeated := sorted({name for name in names if counts[name] > 1}):
        raise SourceError(f"{some(repeated)} could be either of two classes of that name. Give each a name of its own")
    labels = label_names(names, given, warnings)[1]
    return [labels[name] for name in names]


def numbered_classes(found: Collection[str]) -> list[str]:
    """For `--numeric-labels`: a list of classes in which each name is at the position that it spells."""
    if others := sorted(name for name in found if not is_label_number(name)):
        raise UsageError(f"--numeric-labels needs classes named 0 to {_LARGEST_LABEL:,}, but there is {some(others)}")
    by_number = {int(name): name for name in found}
    if twins := sorted(set(found) - set(by_number.values())):
        raise UsageError(f"--numeric-labels would give '{twins[0]}' the same label as '{by_number[int(twins[0])]}'")
    return [by_number.get(number, str(number)) for number in range(max(by_number) + 1)]


def warn_of_numbered_classes(labels: dict[str, int], warnings: list[str]) -> None:
    """Names are sorted as text, as torchvision sorts them, so "10" comes before "2"."""
    if all(map(is_label_number, labels)) and len(set(map(int, labels))) == len(labels):
        for name in [name for name, label in labels.items() if int(name) != label][:1]:
            warnings.append(
                f"the classes are numbered in the order of their names as text, as in torchvision, so '{name}' gets "
                f"the label {labels[name]}. --numeric-labels gives each class the number that it is named by"
            )


def is_label_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 20 and int(name) <= _LARGEST_LABEL


class TableLabels:
    """Numbers the labels of a table's column, whose values are either class names or numbers.

    Call `observe` with each value as text, then `settle` once, and then `label_of` for each sample.
    """

    def __init__(self, given: Sequence[str] | None) -> None:
        self._given = given
        self._found: set[str] = set()
        self._labels: dict[str, int] = {}
        self._count = 0
        self.are_names = False

    def observe(self, name: str) -> None:
        if name:
            self._found.add(composed(name))
            self._count += 1

    def settle(self, is_text: bool, warnings: list[str]) -> list[str] | None:
        """Decide whether the values are names, and return the class names to store.

        Numbers count as names if `--classes-from` lists every one of them, as it does after converting class folders
        that are named "1" to "10".
        """
        self.are_names = is_text or (self._given is not None and self._found <= set(self._given))
        if not self.are_names:
            if self._given and any(name.isdigit() and name != str(label) for label, name in enumerate(self._given)):
                warnings.append(
                    f"--classes-from has numbers as names ({some(self._given)}), but not all of these labels. "
                    "They are kept as written, as positions in that list"
                )
            return None if self._given is None else list(self._given)
        if self._given is None and (gaps := sorted(name for name in self._found if _is_missing(name))):
            warnings.append(f"'{gaps[0]}' becomes a class of its own. If it marks a missing label, remove those rows")
        num_words = sum(name.count(" ") + 1 for name in self._found)
        if self._given is None and 1 < len(self._found) == self._count <= num_words / _WORDS_OF_A_CAPTION:
            warnings.append(
                f"each sample gets a class of its own, such as '{min(self._found):.60}'. "
                "If these are captions, name their column 'caption' in a header"
            )
        classes, self._labels = label_names(self._found, self._given, warnings)
        return classes

    def warn_of_combinations(self, warnings: list[str]) -> None:
        """Warn if the names look like combinations of fewer labels, as "fog", "rain" and "fog rain" do."""
        for separator in (mark for mark in _LABEL_SEPARATORS if any(mark in name for name in self._found)):
            split = {name: LabelLists.split(name, separator) for name in sorted(self._found)}
            parts = Counter(part for each in split.values() for part in set(each))
            combined = [name for name, each in split.items() if len(each) > 1]
            # "golden retriever" shares a word with other breeds, so a space needs more evidence than a bar does.
            is_evident = len(parts) < len(split) or separator in "|;" or any(name.startswith("[") for name in combined)
            examples = [
                name
                for name in combined
                if set(split[name]) <= self._found or (is_evident and any(parts[part] > 1 for part in split[name]))
            ]
            if examples:
                warnings.append(
                    f"'{examples[0]}' becomes a class of its own, but looks like several labels. "
                    f"For multi-label data, pass --label-separator {shlex.quote(separator)}"
                )
                return

    def label_of(self, value: Any) -> Any:
        if value is None or value == "":
            raise UsageError("it has no label")
        if self.are_names:
            return self._labels[composed(str(value))]
        # Negative labels stay, since -1 commonly marks a sample of no known class.
        if self._given is not None and value >= len(self._given):
            raise UsageError(f"its label is {value}, but --classes-from has only {len(self._given)} classes")
        return value


class LabelLists:
    """Numbers the labels of a column whose cells hold any number of them. It is used as `TableLabels` is."""

    def __init__(self, given: Sequence[str] | None, separator: str | None) -> None:
        self._labels, self._separator = TableLabels(given), separator
        self._has_names, self._largest = False, 0

    @staticmethod
    def split(cell: Any, separator: str | None) -> list[str]:
        """The different labels in a list, in a list that pandas or JSON wrote as text, or between separators."""
        if isinstance(cell, str) and cell.startswith("["):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = ast.literal_eval(cell)
        if not isinstance(cell, list):
            cell = [] if cell is None else str(cell).split(separator) if separator else [cell]
        return list(dict.fromkeys(name for part in cell if part is not None and (name := composed(str(part).strip()))))

    def observe(self, cell: Any) -> None:
        for name in self.split(cell, self._separator):
            self._labels.observe(name)
            if is_label_number(name):
                self._largest = max(self._largest, int(name))
            else:
                self._has_names = True

    def settle(self, warnings: list[str]) -> tuple[Field, list[str] | None]:
        """Return the field, and the class names to store."""
        classes = self._labels.settle(self._has_names, warnings)
        return MultiLabelField(len(classes) if classes else self._largest + 1), classes

    def labels_of(self, cell: Any) -> list[int]:
        names = self.split(cell, self._separator)
        return [self._labels.label_of(name if self._labels.are_names else int(name)) for name in names]


def read_class_list(path: Path) -> list[str]:
    """Read the class names in a text file, which has one on each line or is a JSON list."""
    text = decode_file(path).strip()
    try:
        names = json.loads(text) if text.startswith(("[", "{")) else [line.strip() for line in text.splitlines()]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--classes-from {path} is not valid JSON: {error}") from None
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"--classes-from {path} must list class names in label order: one a line, or as a JSON list")
    names = [name for name in names if name]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"--classes-from {path} lists {some(repeated)} more than once. Give each class one name")
    return names


def _is_missing(name: str) -> bool:
    return name == "NA" or name.lower() in _MISSING  # R writes NA.


def _warn_of_lookalikes(classes: list[str], warnings: list[str]) -> None:
    """Warn of names such as "cat" and "Cat". They are not merged: among handwritten letters, "a" and "A" differ."""
    first: dict[str, str] = {}
    pairs = []
    for name in classes:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", _MARKUP.sub("", name)).casefold()))
        twin = first.setdefault(letters if any(map(str.isalpha, letters)) else name, name)
        if twin != name:
            pairs.append(f"{twin}' and '{name}")
    if pairs:
        warnings.append(
            f"some classes differ only in letter case, punctuation, markup or the form of a letter: {some(pairs, 3)}. "
            "They get different labels; spell them alike if they are one class"
        )
