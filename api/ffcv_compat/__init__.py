"""Importing this makes `ffcv` and its submodules resolve to Stoker, with FFCV's defaults.

Import it before anything imports `ffcv`, or give pytest `-p stoker.ffcv_compat`. Whatever `ffcv`
has is also an attribute of this module.
"""

from __future__ import annotations

from typing import Any

from .modules import install

_ffcv = install()


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_ffcv, name)
