"""Stoker: a fast data loader for PyTorch. Names load on first use, so that importing costs nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .dataset_format.lazy import lazy_attributes

if TYPE_CHECKING:
    from .dataset_format.errors import (
        BadSampleError,
        CorruptDatasetError,
        LimitError,
        PipelineError,
        StokerError,
        UsageError,
    )
    from .dataset_format.merging import merge_datasets
    from .dataset_format.writer import DatasetWriter
    from .loader.dataset import Dataset
    from .loader.loader import Loader
    from .loader.orders import OrderOption
    from .loader.sampling import BucketedOrder, ClassBalancedOrder, RepeatedOrder, WeightedOrder
    from .loader.stats import LoaderStats
    from .pipeline.spec import PipelineSpec

__version__ = "0.1.0"

__all__ = [
    "BadSampleError",
    "BucketedOrder",
    "ClassBalancedOrder",
    "CorruptDatasetError",
    "Dataset",
    "DatasetWriter",
    "LimitError",
    "Loader",
    "LoaderStats",
    "OrderOption",
    "PipelineError",
    "PipelineSpec",
    "RepeatedOrder",
    "StokerError",
    "UsageError",
    "WeightedOrder",
    "merge_datasets",
]

_HOMES = {
    "BadSampleError": ".dataset_format.errors",
    "BucketedOrder": ".loader.sampling",
    "ClassBalancedOrder": ".loader.sampling",
    "CorruptDatasetError": ".dataset_format.errors",
    "Dataset": ".loader.dataset",
    "DatasetWriter": ".dataset_format.writer",
    "LimitError": ".dataset_format.errors",
    "Loader": ".loader.loader",
    "LoaderStats": ".loader.stats",
    "OrderOption": ".loader.orders",
    "PipelineError": ".dataset_format.errors",
    "PipelineSpec": ".pipeline.spec",
    "RepeatedOrder": ".loader.sampling",
    "StokerError": ".dataset_format.errors",
    "UsageError": ".dataset_format.errors",
    "WeightedOrder": ".loader.sampling",
    "merge_datasets": ".dataset_format.merging",
}
__getattr__ = lazy_attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    """For completion in a shell or a notebook, which would miss the names that have not loaded."""
    return [*__all__, *globals()]
