"""What a `Loader` tells code that takes it for torch's `DataLoader`: Stoker's way to do the same thing."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from ..dataset_format.common.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., None])

_THREADS = "Leave it out: a Loader's workers are threads, which last from epoch to epoch"
_PINNING = 'End the pipeline with ToDevice("cuda"), which pins the batch and copies it while the model trains'
_TRANSFORM = 'Wrap it and put it in a pipeline: pipelines={"image": [decoder, PythonTransform(f)]}'
#: For the arguments of torch's DataLoader and torchvision's datasets, what to do instead.
_ARGUMENT_ADVICE = {
    "dataset": 'Give the path of a file that write_dataset or DatasetWriter has made: Loader("train.stoker")',
    "shuffle": 'Use order="random"',
    "generator": "Give a number: seed=0",
    "transform": _TRANSFORM,
    "transforms": _TRANSFORM,
    "target_transform": 'Give the labels a pipeline: pipelines={"label": [PythonTransform(f)]}',
    "collate_fn": (
        "A Loader stacks samples itself. PaddedDecoder pads sequences, and as_dict=True names the outputs. "
        "For anything else, call the function on each batch in your loop"
    ),
    "pin_memory": _PINNING,
    "pin_memory_device": _PINNING,
    "prefetch_factor": "Use batches_ahead=",
    "in_order": "Leave it out: batches always come in order",
    **dict.fromkeys(["persistent_workers", "worker_init_fn", "multiprocessing_context", "timeout"], _THREADS),
}
_ATTRIBUTE_ADVICE = {
    "dataset": (
        "len(loader.indices) counts its samples, and stoker.Dataset(path) reads single ones. To train and resume with "
        "Hugging Face's Trainer, use stoker.trainers.HuggingFaceTrainer in its place"
    ),
    "sampler": "Each iter(loader) starts the next epoch by itself, and loader.set_epoch(epoch) chooses one",
}
NOT_A_DATASET = (
    "a Loader gives whole batches and cannot be indexed. Loop over it in place of a DataLoader, and not inside one. "
    "For single samples, use stoker.Dataset(path)"
)
UNSEEDED_RESUME = (
    "Lightning resumes at an epoch's end without the loader's state, so this loader has drawn a new seed, and its "
    "order and augmentation differ from those of an unbroken run. Give the Loader a seed"
)
UNEVEN_EPOCHS = (
    "Lightning plans the same number of steps for every epoch, but those of a mixture in aspect buckets differ by a "
    "few. It leaves out the last steps of the longer ones, and may not resume exactly. Train for one epoch, with "
    "max_epochs=1 and the whole run's length as the Mix's num_samples"
)


class UnknownArgumentError(UsageError, TypeError):
    """An argument that `Loader` does not take. It is also a `TypeError`, as Python's own error for that is."""


def explaining_data_loader_arguments(initialise: Function) -> Function:
    """Wrap an `__init__`, so that it refuses a DataLoader's arguments with advice. Its signature stays as it is."""
    known = inspect.signature(initialise).parameters

    @functools.wraps(initialise)
    def checked(*arguments: Any, **keywords: Any) -> None:
        if foreign := [name for name in keywords if name in _ARGUMENT_ADVICE and name not in known]:
            raise UnknownArgumentError(
                " ".join(f"Loader has no {name}=. {_ARGUMENT_ADVICE[name]}." for name in foreign)
            )
        initialise(*arguments, **keywords)

    return cast(Function, checked)


class Substitute:
    """An attribute whose value is `compute(instance)`. Unlike a property, it lets a subclass assign its own."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._compute(instance)


def missing(name: str) -> Substitute:
    """An attribute that does not exist, and whose `AttributeError` says what to use instead."""

    def refuse(instance: Any) -> NoReturn:
        raise AttributeError(f"a Loader has no attribute {name!r}. {_ATTRIBUTE_ADVICE[name]}")

    return Substitute(refuse)
