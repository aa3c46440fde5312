"""Dtypes and arrays between NumPy, torch and other libraries, without needless copies."""

from .pipeline.interop_convert import convert_dtype, convert_tensor, is_embedding, torch_dtype
from .pipeline.interop_cuda import CudaArrayView

__all__ = ["CudaArrayView", "convert_dtype", "convert_tensor", "is_embedding", "torch_dtype"]
