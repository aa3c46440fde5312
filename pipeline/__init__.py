"""The classes and helpers with which users write their own operations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..dataset_format.common.lazy import lazy_attributes

if TYPE_CHECKING:
    from .compiler import Compiler
    from .context import Context
    from .memory import memcpy
    from .moves import Move
    from .operation import Operation, PipelineSpec
    from .planning.follower import Follower
    from .state import AllocationQuery, State

__all__ = ["AllocationQuery", "Compiler", "Context", "Follower", "Move", "Operation", "PipelineSpec", "State", "memcpy"]

_HOMES = {
    "AllocationQuery": ".state",
    "Compiler": ".compiler",
    "Context": ".context",
    "Follower": ".planning.follower",
    "Move": ".moves",
    "Operation": ".operation",
    "PipelineSpec": ".operation",
    "State": ".state",
    "memcpy": ".memory",
}
__getattr__ = lazy_attributes(__name__, _HOMES)
