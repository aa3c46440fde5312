"""Finding the type of a column of text or JSON values from all of those values, and converting them to it."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from typing import Any

from ....dataset_format.common.errors import UsageError
from ..base import SourceError
from ..names import composed, has_image_extension, has_video_extension
from .columns import MISSING, ArrayShape, column_flag, is_code, is_mask_name, read_number

_TRUTH = {"true": 1, "false": 0}
#: With more different numbers than this, labels are measurements and not classes.
_MOST_SPELLINGS = 100_000
#: Numbers that are more often codes: a telephone number, and a hexadecimal one whose only letter is an E.
_LIKE_A_CODE = re.compile(r"\+\d{7,}|\d+[eE]\d+")


class Column:
    """Finds the type of one column and converts its values.

    Call `observe` with every value, then `settle` once, and then `convert` for each value. `is_typed` is true for JSON,
    where a string stays text even if it looks like a number.
    """

    def __init__(self, name: str, is_typed: bool, is_label: bool = False) -> None:
        self.name, self._is_typed, self._is_label = name, is_typed, is_label
        self.kind, self.shape = "text", ArrayShape()
        self._counts: Counter[str] = Counter()
        #: For messages: the first value in each category of `_sorts_of`, with its line and column.
        self._first: dict[str, str] = {}
        self._decimal = "."
        #: For labels: the first spelling of each number.
        self._spellings: dict[float, str] = {}

    def observe(self, value: Any, place: str) -> None:
        if isinstance(value, list):
            self.shape.observe(value)
        for sort in self._sorts_of(value):
            if sort not in self._counts:
                self._first[sort] = f"{place}, column '{self.name}': '{value!s:.60}'"
            self._counts[sort] += 1

    def decimal_marks(self) -> set[str]:
        """The decimal marks that this column proves the file to use, as "1,5" proves the comma."""
        return set() if self._counts["text"] else {mark for mark in ".," if self._counts[f"only {mark}"]}

    def settle(self, num_rows: int, forced: str | None, decimal: str | None, warnings: list[str]) -> None:
        """Choose the column's type. `forced` is the type from `--column`, and `decimal` the file's decimal mark."""
        counts = self._counts
        missing = num_rows - sum(counts[sort] for sort in ("number", "truth", "text", "list", "object"))
        self.kind = forced or self._infer(missing, warnings)
        if self.kind in ("int", "float"):
            self._decimal = decimal = self._find_decimal(decimal)
            if not forced and counts["number"]:
                is_whole = not counts[f"fraction {decimal}"]
                is_int = is_whole if self._is_label else not (counts[f"float {decimal}"] or missing)
                self.kind = "int" if is_int else "float"
            if missing and self.kind == "float" and not self._is_label:
                warnings.append(f"column '{self.name}' lacks a number in {missing:,} of its rows, which get NaN")
        if not forced:
            self._warn_of_changes(warnings)

    def _warn_of_changes(self, warnings: list[str]) -> None:
        """Warn of values that the inferred type does not give back as they were written."""
        is_number, first = self.kind in ("int", "float"), self._first
        changes = {
            "long": self.kind == "float" and "is rounded to a float",
            "like a code": is_number and "is read as a number",
            "respelled": is_number and "is the same number as a label that is written differently",
        }
        for sort in [sort for sort, change in changes.items() if change and sort in first][:1]:
            warnings.append(
                f"{first[sort]} {changes[sort]}. {column_flag(self.name, 'text')} keeps it as it is written"
            )
        if self.kind == "text" and "nan" in first and not self._is_label:
            warnings.append(f"{first['nan']} is stored as the text 'NaN'. For a missing value, write null")

    def convert(self, value: Any) -> Any:
        if self.kind in ("int", "float"):
            return self._as_number(value)
        if self.kind == "array":
            return value
        if self.kind == "json":
            return value if self._is_typed else _parse_json(value)
        text = "" if value is None else composed(value) if isinstance(value, str) else json.dumps(value)
        return text.encode() if self.kind == "bytes" else text

    def _sorts_of(self, value: Any) -> list[str]:
        """The categories that a value is counted in, such as "number", "text" and "path". A missing value has none."""
        if isinstance(value, list | dict):
            return ["list" if isinstance(value, list) else "object"]
        if value is None or (isinstance(value, str) and value.lower() in MISSING):
            return []
        if isinstance(value, bool):
            return ["truth"]
        if isinstance(value, float) and math.isnan(value):
            return [*self._number_sorts(value, value), "nan"]
        if not isinstance(value, str):
            return self._number_sorts(value, value) if abs(value) < 2**63 or type(value) is float else ["object"]
        if not self._is_typed or self._is_label:
            if value.lower() in _TRUTH:
                return ["truth"]
            with_point, with_comma = read_number(value, "."), read_number(value, ",")
            if with_point is not None or with_comma is not None:
                marks = ["code"] * (is_code(value) and not self._is_label) + ["comma"] * ("," in value)
                marks += ["like a code"] * bool(_LIKE_A_CODE.fullmatch(value))
                marks += ["respelled"] * self._is_respelled(value, with_point)
                return self._number_sorts(with_point, with_comma) + marks
        elif read_number(value, ".") is not None and not is_code(value):
            return ["text", "quoted number"]
        return (
            ["text", "path"]
            if has_image_extension(value)
            else ["text", "video"]
            if has_video_extension(value)
            else ["text"]
        )

    def _is_respelled(self, text: str, number: float | None) -> bool:
        """Whether two labels, such as "1.1" and "1.10" or "7" and "007", become one number. "7.0" is only "7"."""
        if not self._is_label or number is None or len(self._spellings) > _MOST_SPELLINGS:
            return False
        text = re.sub(r"\.0*$", "", text)
        return self._spellings.setdefault(number, text) != text

    @staticmethod
    def _number_sorts(with_point: float | None, with_comma: float | None) -> list[str]:
        """The categories of a number, given its value with each decimal mark, or None where it has none.

        "only ," is a number only with a decimal comma, and "either" has a different value with each mark. "long" is an
        integer that a float cannot hold exactly.
        """
        sorts = ["number", "long"] if isinstance(with_point, int) and abs(with_point) > 2**53 else ["number"]
        if with_point is not with_comma and with_point != with_comma:
            sorts.append("only ," if with_point is None else "only ." if with_comma is None else "either")
        for mark, number in ((".", with_point), (",", with_comma)):
            if isinstance(number, float):
                is_whole = number.is_integer() and abs(number) < 2**63
                sorts += [f"float {mark}"] if is_whole else [f"float {mark}", f"fraction {mark}"]
        return sorts

    def _infer(self, missing: int, warnings: list[str]) -> str:
        counts = self._counts
        if counts["list"] or counts["object"]:
            is_array = counts["list"] and not any(counts[sort] for sort in ("number", "truth", "text", "object"))
            return "array" if is_array and not missing and self.shape.field() else "json"
        if counts["path"] and counts["path"] == counts["text"] and is_mask_name(self.name) and not missing:
            return "mask"
        if counts["quoted number"] == counts["text"] > 0 and not counts["number"]:
            warnings.append(
                f"{self._first['text']} is in quotes, and stays text unless {column_flag(self.name, 'float')}"
            )
        # A column with gaps is stored as floats, which would round long identifiers, so those stay text.
        if counts["code"] or (counts["long"] and missing) or not (counts["number"] or counts["truth"]):
            return "text"
        if not counts["text"]:
            return "float" if missing and not self._is_label else "int"
        if counts["number"] >= counts["text"]:
            if not self._is_label:
                raise SourceError(
                    f"{self._first['text']} is not a number, as most of that column's values are. "
                    f"Correct it, or pass {column_flag(self.name, 'text')}"
                )
            warnings.append(f"{self._first['text']} is not a number, so all labels are taken as names of classes")
        return "text"

    def _find_decimal(self, decimal: str | None) -> str:
        counts = self._counts
        if decimal is None and (counts["either"] or counts["only ,"]):
            labels = ". If it is several labels, pass --label-separator ," if self._is_label and counts["comma"] else ""
            raise SourceError(
                f"{self._first['either' if counts['either'] else 'only ,']} can be read in more than one way. "
                "Say which mark starts a fraction, with --decimal . or --decimal , "
                f"or pass {column_flag(self.name, 'text')}" + labels
            )
        return decimal or "."

    def holds_image_names(self) -> bool:
        return self._counts["path"] == self._counts["text"] > 0

    def holds_video_names(self) -> bool:
        return self._counts["video"] == self._counts["text"] > 0

    def holds_lists(self) -> bool:
        return self._counts["list"] > 0 and not self._counts["object"]

    def needs_decimal(self) -> bool:
        """Whether some numbers have commas, so that reading them depends on knowing the file's decimal mark."""
        return bool(self._counts["comma"])

    def _as_number(self, value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.lower() in MISSING):
            if self.kind == "int" or self._is_label:
                raise UsageError(f"column '{self.name}' has no value")
            return math.nan
        if not isinstance(value, str):
            return int(value) if isinstance(value, bool) else value
        number = _TRUTH.get(value.lower(), read_number(value, self._decimal))
        if number is None:
            raise UsageError(
                f"'{value:.60}' in column '{self.name}' is no number with the decimal mark '{self._decimal}'"
            )
        return number


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"'{text:.60}' is not JSON: {error}") from None
