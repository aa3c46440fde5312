"""Stoker: a fast data loader for PyTorch. Names load on first use, so that importing costs nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .dataset_format.common.lazy import lazy_attributes

if TYPE_CHECKING:
    from .dataset_format.common.errors import (
        BadSampleError,
        CorruptDatasetError,
        LimitError,
        PipelineError,
        StokerError,
        UsageError,
    )
    from .dataset_format.compose.join import Join
    from .dataset_format.write.merging import merge_datasets
    from .dataset_format.write.writer import DatasetWriter
    from .loader.dataset import Dataset
    from .loader.frame_windows import FrameWindows
    from .loader.loader import Loader
    from .loader.mix import Mix
    from .loader.order.aspect_buckets import AspectBucketOrder
    from .loader.order.orders import OrderOption
    from .loader.order.sampling import BucketedOrder, ClassBalancedOrder, RepeatedOrder, WeightedOrder
    from .loader.report.stats import LoaderStats
    from .loader.rows.token_rows import TokenRows
    from .pipeline.operation import PipelineSpec

__version__ = "0.2.0"

__all__ = [
    "AspectBucketOrder",
    "BadSampleError",
    "BucketedOrder",
    "ClassBalancedOrder",
    "CorruptDatasetError",
    "Dataset",
    "DatasetWriter",
    "FrameWindows",
    "Join",
    "LimitError",
    "Loader",
    "LoaderStats",
    "Mix",
    "OrderOption",
    "PipelineError",
    "PipelineSpec",
    "RepeatedOrder",
    "StokerError",
    "TokenRows",
    "UsageError",
    "WeightedOrder",
    "merge_datasets",
]

_HOMES = {
    "AspectBucketOrder": ".loader.order.aspect_buckets",
    "BadSampleError": ".dataset_format.common.errors",
    "BucketedOrder": ".loader.order.sampling",
    "ClassBalancedOrder": ".loader.order.sampling",
    "CorruptDatasetError": ".dataset_format.common.errors",
    "Dataset": ".loader.dataset",
    "DatasetWriter": ".dataset_format.write.writer",
    "FrameWindows": ".loader.frame_windows",
    "Join": ".dataset_format.compose.join",
    "LimitError": ".dataset_format.common.errors",
    "Loader": ".loader.loader",
    "LoaderStats": ".loader.report.stats",
    "Mix": ".loader.mix",
    "OrderOption": ".loader.order.orders",
    "PipelineError": ".dataset_format.common.errors",
    "PipelineSpec": ".pipeline.operation",
    "RepeatedOrder": ".loader.order.sampling",
    "StokerError": ".dataset_format.common.errors",
    "TokenRows": ".loader.rows.token_rows",
    "UsageError": ".dataset_format.common.errors",
    "WeightedOrder": ".loader.order.sampling",
    "merge_datasets": ".dataset_format.write.merging",
}
__getattr__ = lazy_attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    """For completion in a shell or a notebook, which would miss the names that have not loaded."""
    return [*__all__, *globals()]
