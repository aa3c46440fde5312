"""Turning class names into labels: in sorted order, or in the order that `--classes-from` gives."""

from __future__ import annotations

import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...dataset_format.common.errors import UsageError
from .base import SourceError
from .names import composed, some
from .text import decode_file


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


class TableLabels:
    """Numbers the labels of a table's column, whose values are either class names or numbers.

    Call `observe` with each value as text, then `settle` once, and then `label_of` for each sample.
    """

    def __init__(self, given: Sequence[str] | None) -> None:
        self._given = given
        self._found: set[str] = set()
        self._labels: dict[str, int] = {}
        self.are_names = False

    def observe(self, name: str) -> None:
        if name:
            self._found.add(composed(name))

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
        classes, self._labels = label_names(self._found, self._given, warnings)
        return classes

    def label_of(self, value: Any) -> Any:
        if value is None or value == "":
            raise UsageError("it has no label")
        if self.are_names:
            return self._labels[composed(str(value))]
        # Negative labels stay, since -1 commonly marks a sample of no known class.
        if self._given is not None and value >= len(self._given):
            raise UsageError(f"its label is {value}, but --classes-from has only {len(self._given)} classes")
        return value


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


def _warn_of_lookalikes(classes: list[str], warnings: list[str]) -> None:
    """Warn of names such as "cat" and "Cat". They are not merged: among handwritten letters, "a" and "A" differ."""
    first: dict[str, str] = {}
    pairs = []
    for name in classes:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))
        twin = first.setdefault(letters if any(map(str.isalpha, letters)) else name, name)
        if twin != name:
            pairs.append(f"{twin}' and '{name}")
    if pairs:
        warnings.append(
            f"some classes differ only in letter case, punctuation or the form of a letter: {some(pairs, 3)}. "
            "They get different labels; spell them alike if they are one class"
        )
