"""`Fork`: the place where another output starts from this one's data."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from .builtin import BuiltinOperation
from .interop import is_tensor
from .state import Allocation, State


class Fork(BuiltinOperation):
    """Both chains hold it and all before it. Only the owner runs those; the other output starts with a copy."""

    keeps_geometry = True

    def __init__(self, owner: str, branch: str) -> None:
        self.owner, self.branch = owner, branch

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        # Either side may go on to change its batch in place.
        return lambda batch, dst: batch.clone() if is_tensor(batch) else copy.deepcopy(batch)

    def _describe(self) -> str:
        return f"a copy from {self.owner!r}"
