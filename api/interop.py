"""Dtypes and arrays between NumPy, torch and other libraries, without needless copies."""

from .pipeline.interop.convert import CudaArrayView, convert_dtype, convert_tensor, is_embedding, torch_dtype

__all__ = ["CudaArrayView", "convert_dtype", "convert_tensor", "is_embedding", "torch_dtype"]
