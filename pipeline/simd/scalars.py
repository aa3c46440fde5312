"""Scalars in compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

#: Widens any integer to int64. numba's own `int` keeps a narrow or unsigned type, which then spreads.
i64 = cast(Callable[[Any], int], np.int64)
