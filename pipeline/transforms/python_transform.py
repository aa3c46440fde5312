"""`PythonTransform`: runs any Python function, or another library's transform, on each sample or on text."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...dataset_format.common.arguments import one_of
from ...dataset_format.common.errors import PipelineError, UsageError, describe_exception
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation
from ..clips import check_for_torchvision, is_given_clips
from ..context import Context
from ..interop.dtypes import DICT, array_dtype, dtype_name, to_array, to_tensor, torch_dtype
from ..interop.keyed_torch import KeyedFunction
from ..interop.libraries import is_all_torchvision, watching_channels
from ..interop.text_calls import TRIAL_TEXTS, TextCall
from ..jit.draws import derive_key
from ..state import Allocation, State, checked_layout
from .base import (
    image_shape,
    leaving_no_draws,
    likely_layout,
    require_cpu,
    require_fixed_shape,
    trial_batch,
    warn_of_frames,
    warn_of_layout,
)

#: For each global generator that a function may draw from, how to make it follow the loader's seed instead.
_ADVICE = {
    "random": "Give it an argument named `rng`, and draw from that",
    "np.random": "Give it an argument named `rng`, and draw from that",
    "torch": "Draw with a function that takes a generator, such as torch.rand",
}


class PythonTransform(BuiltinOperation, builtin="PythonTransform"):
    """Runs a torchvision or albumentations transform, or any callable, on each sample, on the loader's threads.

    Draws from torch and albumentations follow the loader's seed, as do those from `rng`: a callable
    with an argument of that name gets a `numpy.random.Generator` for the sample.

    On text it takes a string, and returns a string, numbers or a dict of those, as a tokeniser does.

    Args:
        function: It takes one sample and returns one, always of the same shape and dtype. It is tried
            on a made-up sample to learn those, and later called from several threads at once, except on text.
        input: What it takes: "array", "tensor" (an image has its channels first) or "pil". With "auto",
            torchvision and timm get a PIL image where the data can be one, other torch modules a
            tensor, and all else an array. After `ToTensor`, all but albumentations get a tensor.
        example: A sample to try it on, if it cannot work on a made-up one.
        keeps_geometry: Whether every pixel stays in its place, so that masks and boxes can follow the image.
        layout: The order of the axes of the images that it returns, "hwc" or "chw", if their shape does not show it.
        batched: Whether it takes a whole batch of text, as a list of strings. It returns the batch, whose length
            along the second axis may vary.
    """

    per_sample = True
    with_context = True
    takes_any_size = True
    layout: str | None = None
    batched = False
    _makes_trial = _takes_text_or_dict = True
    _trial_advice = "Choose another `input`, or give it an `example`"
    _mismatch_advice = (
        "A batch has one shape and dtype, so make it return the same for every sample: resize or pad last"
    )

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        input: str = "auto",
        example: Any = None,
        keeps_geometry: bool = False,
        layout: str | None = None,
        batched: bool = False,
    ) -> None:
        if isinstance(function, type) or not callable(function):
            raise UsageError(f"function must be a function or an instance of a transform, not {function!r}")
        self.function, self.input = function, one_of("input", input, ("auto", "array", "tensor", "pil"))
        self.example, self.keeps_geometry, self.layout = example, keeps_geometry, checked_layout(layout)
        self.batched = batched

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._takes_text = previous_state._is_text
        if self._takes_text:
            return self._declare_for_text(previous_state), None
        if previous_state.dtype is DICT:
            raise PipelineError("the step before it gives a dict. Do the work of both in one function")
        if self.batched:
            raise PipelineError(
                f"batched=True is for text, but it is given {previous_state}. For a whole batch of numbers, use "
                "ModuleWrapper(function). For captions in a JSONField, start with RandomCaptionDecoder()"
            )
        require_cpu(previous_state)
        require_fixed_shape(previous_state)
        if self._source.entry.type == "json":
            self._trial_advice = "JSON arrives as bytes. For captions, start with RandomCaptionDecoder()"
        if is_given_clips(self, previous_state):
            self._check_for_clips(previous_state)
        self._call = call = _Call(self.function, self.input, previous_state, self.layout)
        sample = trial_batch(previous_state, 1)[0] if self.example is None else to_array(self.example).copy()
        given = f"{previous_state}, given as {call.form!r}"
        result = self._try(lambda: call(np.asarray(sample, array_dtype(previous_state.dtype)), 0), given)
        is_tensor = previous_state.is_tensor or (isinstance(result, torch.Tensor) and call.form != "tensor")
        is_tensor |= dtype_name(result.dtype) == "bfloat16"
        dtype = torch_dtype(result.dtype) if is_tensor else array_dtype(result.dtype)
        shape, layout = tuple(result.shape), call.layout_of(result)
        return replace(previous_state, shape=shape, dtype=dtype, is_tensor=is_tensor, layout=layout), None

    def generate_code(self) -> Callable[..., Any]:
        if self._takes_text:
            return self._text_code()
        call = self._call

        def transform(batch: Array, dst: None, context: Context) -> Array:
            results = [to_array(call(batch[n, ...], int(key))) for n, key in enumerate(context.keys)]
            return results[0][None] if len(results) == 1 else np.stack(results)

        return transform

    @property
    def _wrapped(self) -> Any:
        return self.function

    def _check_for_clips(self, state: State) -> None:
        """A whole clip is given as the pipeline holds it, so refuse what would mix up its axes."""
        libraries = _libraries_of(self.function)
        if "albumentations" in libraries:
            raise PipelineError(
                f"albumentations takes one frame at a time, but would be given a whole clip, {state}. "
                "Put it before ToTensor and ToTorchImage"
            )
        if "torchvision" in libraries or is_all_torchvision(self.function):
            check_for_torchvision(self, state)
        elif state.layout == "hwc" and isinstance(self.function, torch.nn.Module):
            # If this call fails, so does the trial that follows, which says why.
            with watching_channels(state, True) as watched, leaving_no_draws(), contextlib.suppress(Exception):
                watched(self.function)(to_tensor(trial_batch(state, 1)[0], state.dtype))

    def _declare_for_text(self, previous_state: State) -> State:
        if self.input != "auto":
            raise PipelineError(f"text is given as strings, so input={self.input!r} does not apply. Leave it out")
        if not isinstance(self.example, str | None):
            raise PipelineError(f"the example for text is one string, also with batched=True, not {self.example!r:.60}")
        self.per_sample, self._trial_advice = False, "If it needs real text, give it an `example`"
        self._text_call = call = TextCall(self.function, self.batched)
        texts = list(TRIAL_TEXTS) if self.example is None else [self.example]
        batch = self._try(lambda: call(texts, range(len(texts))), repr(texts))
        self._form = dtype, shape = call.form_of(batch)
        return replace(previous_state, shape=shape, dtype=dtype, is_tensor=isinstance(batch, torch.Tensor))

    def _text_code(self) -> Callable[..., Any]:
        call, planned = self._text_call, self._form

        def transform(texts: list[str], dst: None, indices: Array, context: Context) -> Any:
            batch = call(texts, context.keys.tolist(), indices)
            if (found := call.form_of(batch)) != planned:
                raise PipelineError(
                    f"it returned {_describe_form(*found)}, but {_describe_form(*planned)} when it was tried. "
                    "Make it return the same for all text: cut and pad to one length, or pass batched=True"
                )
            return batch

        transform.with_indices = True  # type: ignore[attr-defined]
        return transform

    def _try(self, call: Callable[[], Any], given: str) -> Any:
        """The result of a call on made-up data, which `given` describes."""
        try:
            with leaving_no_draws() as generators:
                result = call()
        except Exception as error:
            raise RuntimeError(
                f"{self._describe()} failed when it was tried on {given} "
                f"({describe_exception(error)}). {self._trial_advice}"
            ) from error
        for name in generators:
            warnings.warn(
                f"{self._describe()} draws from the global generator of {name}, so its results do not follow the "
                f"loader's seed, and it moves your program's own draws. {_ADVICE[name]}",
                stacklevel=1,
            )
        return result

    def _describe(self) -> str:
        return f"PythonTransform({getattr(self.function, '__name__', type(self.function).__name__)})"


def _describe_form(dtype: Any, shape: tuple[int, ...]) -> str:
    return str(State(False, torch.device("cpu"), shape, dtype, is_tensor=isinstance(dtype, torch.dtype)))


def _libraries_of(function: Any) -> set[str]:
    """The packages that define a function, or a transform's class and its bases."""
    return {str(getattr(each, "__module__", "")).partition(".")[0] for each in (function, *type(function).__mro__)}


class _Call:
    """Calls the user's function on one sample, in the form that it takes, with its random draws derived from a key."""

    def __init__(self, function: Any, form: str, state: State, layout: str | None) -> None:
        self._function, self._state, self._local = function, state, threading.local()
        self._stated_layout = layout
        libraries = _libraries_of(function)
        self._is_albumentations, self._keyed = "albumentations" in libraries, KeyedFunction(function)
        self._is_image = len(state.shape) == 3
        wants_images = bool(libraries & {"torchvision", "timm"})
        if self._is_image and (wants_images or self._is_albumentations):
            image_shape(state)  # These libraries must be told which axis holds the channels.
        if wants_images:
            warn_of_frames(state)
        channels = state.shape[2 if state.layout == "hwc" else 0] if self._is_image else 0
        suits_pillow = channels in (1, 3, 4) and dtype_name(state.dtype) == "uint8"
        if form == "auto" and not self._is_albumentations:
            if wants_images and suits_pillow and not state.is_tensor:
                form = "pil"
            elif wants_images or state.is_tensor or isinstance(function, torch.nn.Module):
                form = "tensor"
        self.form = "array" if form == "auto" else form
        if self.form == "pil" and not suits_pillow:
            raise PipelineError(f"a PIL image is uint8 with 1, 3 or 4 channels, so {state} cannot be one")
        self._given_layout = "chw" if form == "tensor" else "hwc" if form == "pil" else state.layout
        if self._is_albumentations:
            self._given_layout = "hwc"
        elif self._is_image and form == "tensor" and not wants_images and likely_layout(state) != state.layout:
            warn_of_layout(state, state.layout)

    def __call__(self, sample: Array, key: int) -> Any:
        """The result, as an array or a tensor."""
        value: Any = self._moved(sample, self._state.layout, self._given_layout)
        if self.form == "pil":
            value = Image.fromarray(value[..., 0] if value.shape[2] == 1 else value)
        elif self.form == "tensor":
            value = to_tensor(value, self._state.dtype)
        if self._is_albumentations:
            result = self._seeded_copy(key)(image=np.ascontiguousarray(value))["image"]
        else:
            result = self._keyed(value, key)
        return self._received(result)

    def layout_of(self, result: Array | torch.Tensor) -> str:
        """A tensor made from a PIL image, or by albumentations, has its channels first."""
        is_converted = isinstance(result, torch.Tensor) and (self.form == "pil" or self._is_albumentations)
        found = "chw" if is_converted and result.ndim == 3 else self._state._layout_for(tuple(result.shape))
        return self._stated_layout or found

    def _received(self, result: Any) -> Any:
        if isinstance(result, Image.Image):
            return self._moved(np.atleast_3d(np.asarray(result)), "hwc", self._stated_layout or self._state.layout)
        if isinstance(result, torch.Tensor):
            tensor = result.detach().as_subclass(torch.Tensor)
            is_moved = self.form == "tensor" and self._stated_layout is None
            return self._moved(tensor, "chw", self._state.layout) if is_moved else tensor
        if isinstance(result, tuple | dict) or (array := np.asarray(result)).dtype.kind not in "biufc":
            raise PipelineError(f"it must return one array, tensor, PIL image or number, not {result!r:.80}")
        return array if self._stated_layout else self._moved(array, self._given_layout, self._state.layout)

    def _moved(self, image: Any, source: str, target: str) -> Any:
        if source == target or image.ndim != 3 or not self._is_image:
            return image
        move = torch.movedim if isinstance(image, torch.Tensor) else np.moveaxis
        return move(image, 0, 2) if source == "chw" else move(image, 2, 0)

    def _seeded_copy(self, key: int) -> Any:
        """An albumentations transform owns its generators, so each thread needs a copy of its own."""
        if not hasattr(self._local, "transform"):
            self._local.transform = copy.deepcopy(self._function)
        transform = self._local.transform
        if hasattr(transform, "set_random_seed"):  # Old releases use the global generators, and get a warning.
            transform.set_random_seed(derive_key(key))
        return transform
