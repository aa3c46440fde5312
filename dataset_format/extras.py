"""Optional dependencies."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from .errors import StokerError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module that the extra named `extra` installs, or say how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise StokerError(f'{purpose} needs {module.partition(".")[0]}. Run: pip install "stoker[{extra}]"') from error
