"""Reading a dataset. `Loader` and `OrderOption` load on first use, since `Dataset` must not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..dataset_format.common.lazy import lazy_attributes

if TYPE_CHECKING:
    from .loader import Loader
    from .order.orders import OrderOption

__all__ = ["Loader", "OrderOption"]

__getattr__ = lazy_attributes(__name__, {"Loader": ".loader", "OrderOption": ".order.orders"})
