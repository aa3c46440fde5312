"""`Step`: an operation as it was planned, with the checks of its results and the wording of its errors."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, PipelineError, StokerError, describe_exception
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation
from ..interop.dtypes import array_dtype, dtype_name, is_tensor, storage_dtype, to_array, to_tensor
from ..jit.kernels import is_compiled, is_kernel
from ..operation import Operation, StoredField
from ..sizes import Side
from ..state import Allocation, AllocationQuery, State

_SOURCE_LINE = re.compile(r'File "(.+?)", line (\d+)')
_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")


def _is_library(path: str) -> bool:
    """Whether a source file is numba's or Stoker's, and so not the place of a user's mistake."""
    return "numba" in path or Path(path).resolve().is_relative_to(Path(__file__).resolve().parents[1])


@dataclass(frozen=True)
class Step:
    """One operation of the output named `output`, ready to run. `state` describes its result."""

    output: str
    source: StoredField
    operation: Operation
    is_decoder: bool
    stream: int
    input_state: State
    state: State
    allocation: Allocation
    function: Any
    with_indices: bool
    per_sample: bool
    settings: Array | None
    #: The members of the settings that hold a side which varies.
    sides_in_settings: dict[str, Side] = field(default_factory=dict)

    @property
    def name(self) -> str:
        operation = self.operation
        return operation._describe() if isinstance(operation, BuiltinOperation) else type(operation).__name__

    @cached_property
    def is_compiled(self) -> bool:
        return is_compiled(self.function)

    @cached_property
    def may_use_global_random(self) -> bool:
        return self.is_compiled and self.operation.uses_global_random and not is_kernel(self.function)

    @cached_property
    def queries(self) -> tuple[AllocationQuery, ...]:
        return (self.allocation,) if isinstance(self.allocation, AllocationQuery) else self.allocation or ()

    def as_dst(self, buffers: list[Any]) -> Any:
        """One buffer for each query, in the form that the operation asked for."""
        return tuple(buffers) if isinstance(self.allocation, tuple) else buffers[0] if buffers else None

    def seen_dtype(self, dtype: Any) -> np.dtype[Any]:
        """The array type in which the function sees data of `dtype`."""
        return storage_dtype(dtype) if self.is_compiled else array_dtype(dtype)

    def checked_result(self, result: Any, shape: tuple[int, ...]) -> Array:
        """What the function returned, as an array, if it has the declared dtype and the batch's `shape`."""
        array = to_array(result)
        fits = array.dtype in (array_dtype(self.state.dtype), self.state.storage_dtype)
        if not fits or array.shape != shape:
            found = f"{dtype_name(result.dtype)} {array.shape}" if hasattr(result, "dtype") else repr(result)
            raise PipelineError(
                f"it returned {found} for {shape[0]} samples, but was planned to give {self.state} for each. "
                f"{self.operation._mismatch_advice}"
            )
        return array

    def as_declared(self, batch: Any) -> Any:
        """The array that a compiled function returned, with the declared dtype, and as a tensor if so declared."""
        if is_tensor(batch):
            return batch
        if batch.dtype.kind == "u" and batch.dtype == self.state.storage_dtype:  # It may be the bits of a float type.
            batch = batch.view(array_dtype(self.state.dtype))
        return to_tensor(batch, self.state.dtype) if self.state.is_tensor else batch

    def failure(self, error: BaseException | str, sample: int | None = None, batch: Array | None = None) -> StokerError:
        """The error to raise for an exception or a message. It names the `sample`, or else the indices in `batch`."""
        if isinstance(error, CorruptDatasetError) and sample is None and not error.path:
            sample = error.sample
        name = self.source.storage.name if sample is None else self.source.storage.path_of(sample, self.source.number)
        if isinstance(error, CorruptDatasetError):
            return error if error.path else CorruptDatasetError(error.cause, name, sample, self.source.entry.name)
        place = f"{name}, field {self.output!r}, {self.name}"
        if sample is not None:
            place += f", sample {sample}"
        elif batch is not None:
            place += f", in the batch of samples {', '.join(map(str, batch[:8]))}{', ...' * (len(batch) > 8)}"
        failure = PipelineError(f"{place}: {error if isinstance(error, str) else describe_exception(error)}")
        failure.__cause__ = None if isinstance(error, str) else error
        return failure

    def compile_failure(self, error: Exception) -> StokerError:
        """The error to raise when numba cannot compile the function. It names the user's line."""
        text = _TERMINAL_STYLE.sub("", str(error))
        reason = next((line for line in text.splitlines() if line.strip() and not line.startswith("Failed in")), "")
        lines = [found for found in _SOURCE_LINE.findall(text) if not _is_library(found[0])]
        code = self.function.py_func.__code__
        path, line = lines[0] if lines else (code.co_filename, code.co_firstlineno)
        advice = self.operation._python_advice
        failure = self.failure(f"numba cannot compile it, at {path}, line {line}: {reason.strip()}\n{advice}")
        failure.__cause__ = error
        return failure
