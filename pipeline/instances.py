"""Which object stands for an operation at each place where it is used."""

from __future__ import annotations

import copy
import weakref

from .builtin import BuiltinOperation
from .chains import Use
from .operation import Operation


class Instances:
    """One loader's operations.

    An operation learns its field and its input's shape as it is planned, so no two places may share one.
    A user's transform still runs as itself at its first place, since it may count or record as it runs.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], _Place] = {}

    def of(self, use: Use, is_decoder: bool) -> Operation:
        if isinstance(use.operation, BuiltinOperation):
            return copy.copy(use.operation)
        key = id(use.operation), use.stream
        if key not in self._places:
            self._places[key] = _Place(use.operation, is_decoder)
        return self._places[key].refreshed()


class _Place:
    """It keeps one instance for all epochs, since generated code is kept too, and may read from `self`."""

    def __init__(self, original: Operation, is_decoder: bool) -> None:
        self._original, self._attributes = original, dict(vars(original))
        is_first = not is_decoder and _FIRST_PLACES.setdefault(id(original), self) is self
        self._instance = original if is_first else copy.copy(original)

    def refreshed(self) -> Operation:
        """The instance, with the attributes that were set on the original since the last plan."""
        before, now = self._attributes, dict(vars(self._original))
        changed = {name: value for name, value in now.items() if name not in before or before[name] is not value}
        vars(self._instance).update(changed)
        self._attributes = now
        return self._instance


#: By the id of the original, which the place keeps alive. The end of a loader frees its operations for the next.
_FIRST_PLACES: weakref.WeakValueDictionary[int, _Place] = weakref.WeakValueDictionary()
