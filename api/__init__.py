"""Stoker: a fast data loader for PyTorch. Names load on first use, so that importing costs nothing."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .dataset_format.errors import CorruptDatasetError, PipelineError, StokerError
    from .dataset_format.writer import DatasetWriter
    from .loader.dataset import Dataset
    from .loader.loader import Loader
    from .loader.orders import OrderOption
    from .pipeline.spec import PipelineSpec

__version__ = "0.1.0"

__all__ = [
    "CorruptDatasetError",
    "Dataset",
    "DatasetWriter",
    "Loader",
    "OrderOption",
    "PipelineError",
    "PipelineSpec",
    "StokerError",
]

_HOMES = {
    "CorruptDatasetError": ".dataset_format.errors",
    "Dataset": ".loader.dataset",
    "DatasetWriter": ".dataset_format.writer",
    "Loader": ".loader.loader",
    "OrderOption": ".loader.orders",
    "PipelineError": ".dataset_format.errors",
    "PipelineSpec": ".pipeline.spec",
    "StokerError": ".dataset_format.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
