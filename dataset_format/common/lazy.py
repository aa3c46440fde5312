"""Importing late: public names on first use, and optional packages when a feature needs them.

This lets the commands start without numba or torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from .errors import StokerError


def lazy_attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each name in the relative module that `homes` gives."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(homes[name], package), name)

    return find


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module that the extra named `extra` installs, or say how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise StokerError(f'{purpose} needs {module.partition(".")[0]}. Run: pip install "stoker[{extra}]"') from error
