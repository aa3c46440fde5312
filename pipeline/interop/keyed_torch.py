"""Makes torch code that draws from the global generator follow the loader's seed.

Seeding the global generator would race with the other worker threads, and with the training loop's own draws.
A `TorchFunctionMode` acts on one thread only, so it can pass a private generator to each random function instead.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..jit.draws import derive_key

_FUNCTIONS = "rand randn randint randperm normal bernoulli binomial multinomial poisson"
_DISTRIBUTIONS = "_sample_dirichlet _standard_gamma"
_METHODS = "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_ uniform_"
_TAKE_GENERATOR = {
    *(getattr(torch, name) for name in f"{_FUNCTIONS} {_DISTRIBUTIONS}".split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
#: These take no generator in most releases of torch, so each is replaced by an empty tensor and a method that fills it.
_FILLED_BY = {torch.rand_like: "uniform_", torch.randn_like: "normal_", torch.randint_like: "random_"}


class KeyedTorch(TorchFunctionMode):
    """While this is entered, the thread's random torch functions depend on `key` alone."""

    def __init__(self, key: int) -> None:
        super().__init__()
        self._key = key
        self._generators: dict[torch.device, torch.Generator] = {}

    @property
    def has_drawn(self) -> bool:
        return bool(self._generators)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _TAKE_GENERATOR and kwargs.get("generator") is None:
            return func(*args, **{**kwargs, "generator": self._generator(args, kwargs)})
        if func in _FILLED_BY and args and not kwargs.keys() & {"generator", "low", "high", "requires_grad"}:
            fill = getattr(torch.empty_like(args[0], **kwargs), _FILLED_BY[func])
            return fill(*args[1:], generator=self._generator(args, kwargs))
        return func(*args, **kwargs)

    def _generator(self, args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
        tensor = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"])
        else:
            device = torch.get_default_device() if tensor is None else tensor.device
        if device.type == "meta":
            return None
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(derive_key(self._key, len(self._generators)))
        return self._generators[device]


def takes_rng(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        return "rng" in inspect.signature(function).parameters
    return False


class KeyedFunction:
    """A user's function whose draws, from torch or from its argument `rng`, depend on a key alone."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._takes_rng = function, takes_rng(function)

    def __call__(self, value: Any, key: int) -> Any:
        with KeyedTorch(key):
            return self._function(value, **({"rng": np.random.default_rng(key)} if self._takes_rng else {}))
