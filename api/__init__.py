"""Stoker: a fast data loader for PyTorch. Names load on first use, so that importing costs nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .dataset_format.lazy import lazy_attributes

if TYPE_CHECKING:
    from .dataset_format.errors import CorruptDatasetError, LimitError, PipelineError, StokerError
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
    "LimitError",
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
    "LimitError": ".dataset_format.errors",
    "Loader": ".loader.loader",
    "OrderOption": ".loader.orders",
    "PipelineError": ".dataset_format.errors",
    "PipelineSpec": ".pipeline.spec",
    "StokerError": ".dataset_format.errors",
}
__getattr__ = lazy_attributes(__name__, _HOMES)
