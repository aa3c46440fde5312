"""NumPy types as JSON, without pickling and without anything that only NumPy could read."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .layout import member_offset

_SCALAR = re.compile(r"[<|][biufcSUV][0-9]{1,9}")


def type_to_json(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return {"element": type_to_json(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None:
        members = [[name, member_offset(dtype, name), type_to_json(dtype[name])] for name in dtype.names]
        return {"size": dtype.itemsize, "members": members}
    return _checked_scalar(dtype.str)


def type_from_json(entry: Any) -> np.dtype[Any]:
    if isinstance(entry, str):
        return np.dtype(_checked_scalar(entry))
    if "element" in entry:
        return np.dtype((type_from_json(entry["element"]), tuple(entry["shape"])))
    members = entry["members"]
    return np.dtype(
        {
            "names": [name for name, _, _ in members],
            "offsets": [offset for _, offset, _ in members],
            "formats": [type_from_json(member) for _, _, member in members],
            "itemsize": entry["size"],
        }
    )


def _checked_scalar(name: str) -> str:
    if not _SCALAR.fullmatch(name):
        raise ValueError(f"{name!r} is not a little-endian number or a string of fixed width")
    return name
