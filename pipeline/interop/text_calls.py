"""Calling a user's function, such as a tokeniser, on a batch of strings, and making a batch of what it returns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...dataset_format.common.errors import PipelineError, describe_exception
from ...dataset_format.common.memory import Array
from ...dataset_format.common.threads import renew_after_fork
from .dtypes import DICT, TEXT, dtype_name, is_tensor, to_tensor
from .keyed_torch import KeyedFunction

#: The made-up batch on which a function is tried. The lengths differ, so that a lack of padding shows at once.
TRIAL_TEXTS = ("A cat.", "Two brown dogs run along the beach.")
_PAD_EACH = 'Pad to a fixed length, as with padding="max_length", or pass batched=True and pad the whole batch'
_SAME_KIND = "Make it return the same type, and in a dict the same keys, for every text"


class _Turns:
    """Lets one function of text run at a time, in the whole process.

    A Hugging Face tokeniser keeps its padding and truncation as state that each call sets. Two outputs or two loaders
    that share one would otherwise fail with "Already borrowed", or get each other's settings.
    """

    def __init__(self) -> None:
        self._renew()
        renew_after_fork(self, _Turns._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()


_TURNS = _Turns()


class TextCall:
    """Turns a list of strings into a batch: another list of strings, an array, a tensor, or a dict of those."""

    def __init__(self, function: Callable[..., Any], batched: bool) -> None:
        self._function, self._batched = KeyedFunction(function), batched

    def __call__(self, texts: list[str], keys: Sequence[int], indices: Array | None = None) -> Any:
        """With the samples' `indices`, an error says on which sample the function failed."""
        results = []
        with _TURNS.lock:
            if self._batched:
                return _checked_batch(self._function(texts, keys[0]), len(keys))
            for text, key in zip(texts, keys, strict=True):
                try:
                    results.append(self._function(text, key))
                except Exception as error:
                    if indices is None:
                        raise
                    raise PipelineError(f"sample {indices[len(results)]}: {describe_exception(error)}") from error
        return _collated(results)

    def form_of(self, batch: Any) -> tuple[Any, tuple[int, ...]]:
        """The dtype, and the shape of one sample, that a `State` has for such batches."""
        if isinstance(batch, Mapping | list):
            return DICT if isinstance(batch, Mapping) else TEXT, (-1,)
        shape = tuple(batch.shape[1:])
        # A function that sees the whole batch may pad to its longest text.
        return batch.dtype, (-1, *shape[1:]) if self._batched and shape else shape


def _collated(results: list[Any]) -> Any:
    first = results[0]
    for result in results:
        if _kind_of(result) != _kind_of(first):
            raise PipelineError(f"it returned {first!r:.80} for one text and {result!r:.80} for another. {_SAME_KIND}")
    if isinstance(first, str):
        return results
    if isinstance(first, Mapping):
        return {name: _collated([result[name] for result in results]) for name in first}
    values = list(map(_as_numbers, results))
    for value in values:
        if value.shape != values[0].shape or dtype_name(value.dtype) != dtype_name(values[0].dtype):
            cure = _SAME_KIND if value.shape == values[0].shape else _PAD_EACH
            found = (f"{dtype_name(each.dtype)} {tuple(each.shape)}" for each in (values[0], value))
            raise PipelineError(f"it returned {' for one text and '.join(found)} for another. {cure}")
    return torch.stack(list(map(torch.as_tensor, values))) if is_tensor(first) else np.stack(values)


def _kind_of(result: Any) -> Any:
    """Results can be stacked only if this is equal for all."""
    return set(result) if isinstance(result, Mapping) else isinstance(result, str)


def _checked_batch(result: Any, count: int) -> Any:
    if isinstance(result, Mapping):
        return result
    is_text = isinstance(result, list | tuple) and all(isinstance(text, str) for text in result)
    batch: Any = list(result) if is_text else _as_numbers(result)
    if (found := len(batch) if is_text or batch.ndim else 1) != count:
        raise PipelineError(f"with batched=True it must return a result for each of {count} texts, not {found}")
    return batch


def _as_numbers(result: Any) -> Any:
    if is_tensor(result):
        return result.detach()
    try:
        array = np.asarray(result)
    except ValueError:
        raise PipelineError("the lists of numbers differ in length. Pad them, as with padding=True") from None
    if array.dtype.kind not in "biufc":
        raise PipelineError(
            f"it must return text, numbers or a dict of those, of the same kind every time, not {result!r:.80}"
        )
    # Dropped captions may have no tokens at all, and NumPy makes floats of empty lists.
    return array.astype(np.int64) if isinstance(result, list | tuple) and not array.size else array


def dict_of_tensors(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """A batch that is a dict, with its numbers as tensors on a device. Lists of strings stay as they are."""

    def moved(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict_of_tensors(value, device)
        if isinstance(value, list | tuple) and all(isinstance(text, str) for text in value):
            return value
        numbers = _as_numbers(value)
        return to_tensor(numbers, numbers.dtype).to(device, non_blocking=device.type == "cuda")

    return {name: moved(value) for name, value in batch.items()}
