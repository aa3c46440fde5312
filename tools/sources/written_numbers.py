"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re

#: What stands for an absent number.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})

_PLAIN_FORMS = {0x2212: "-", 0xA0: "'", 0x202F: "'", 0x2009: "'", 0x2019: "'"} | {
    0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)
}


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    # An ordinary space does not group digits: "100 200" is more often two numbers.
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}']\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_INFINITY = re.compile(r"[+-]?inf(inity)?")
_LONGEST = 400


def read_number(text: str, decimal: str) -> int | float | None:
    """The number that `text` is where fractions follow `decimal`, or None."""
    text = (text if text.isascii() else text.translate(_PLAIN_FORMS)).lower()
    if len(text) > _LONGEST or not _PATTERNS[decimal].fullmatch(text):
        return float(text) if _INFINITY.fullmatch(text) else None
    text = text.replace("'", "").replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(text) if "." in text or "e" in text else int(text)


def is_code(text: str) -> bool:
    """Digits that a number would not keep, as in "007" or an identifier of twenty figures."""
    return text.isascii() and text.isdigit() and len(text) > 1 and (text[0] == "0" or text.zfill(40) >= _PAST_INT64)


_PAST_INT64 = str(2**63).zfill(40)
