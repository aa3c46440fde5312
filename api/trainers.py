"""Hugging Face's `Trainer`, fed by Stoker's loaders. Importing this module needs the package `transformers`."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, Dataset

from .dataset_format.common.errors import UsageError
from .dataset_format.common.lazy import import_extra
from .loader.loader import Loader

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = import_extra("transformers", "transformers", "stoker.trainers").Trainer

__all__ = ["HuggingFaceTrainer"]


class HuggingFaceTrainer(Trainer):  # type: ignore[misc]
    """Hugging Face's `Trainer`, whose `train_dataset`, `eval_dataset` and test set may each be a `Loader`.

    It resumes from any of its checkpoints at the very next sample, without reading those before it. The loaders
    decide the batch size, the order and the split among ranks. They need `as_dict=True`, and outputs with the names
    of the model's arguments. A training loader without a seed takes the trainer's. For another kind of trainer,
    inherit from both: `class MyTrainer(HuggingFaceTrainer, Seq2SeqTrainer)`.
    """

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        self._check(loader)
        if loader._arguments["seed"] is None:  # The trainer's checkpoints could not restore a seed that was drawn.
            seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            loader.load_state_dict(loader.state_dict() | {"seed": seed})
        return _StepLoader(_Batches(loader, lambda: int(self.state.epoch or 0)))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        return self._for_testing(given) if isinstance(given, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_ours = isinstance(test_dataset, Loader)
        return self._for_testing(test_dataset) if is_ours else super().get_test_dataloader(test_dataset)

    def _for_testing(self, loader: Loader) -> _StepLoader:
        self._check(loader)
        if repeated := -len(loader._population) % loader.world_size:
            warnings.warn(
                f"{loader.fname}: {repeated} samples are evaluated twice, so that {loader.world_size} ranks take equal "
                f"steps. To avoid that, give the loader a multiple of {loader.world_size} samples as its `indices`",
                RuntimeWarning,
                stacklevel=1,
            )
        return _StepLoader(_Batches(loader, lambda: 0))

    def _check(self, loader: Loader) -> None:
        if not loader._arguments["as_dict"]:
            raise UsageError(f"{loader.fname}: the trainer passes a batch to the model by name. Give as_dict=True")
        if self.args.world_size > 1 and loader.world_size == 1:
            raise UsageError(
                f"{loader.fname}: all {self.args.world_size} ranks would get the same samples. Build the loader with "
                "distributed=True, after the TrainingArguments"
            )
        if loader.world_size > 1 and not loader._pad:
            raise UsageError(f"{loader.fname}: with pad=False, some ranks would wait for ever. Leave it out")


class _Batches(Dataset[Any]):
    """A loader as a map-style dataset, whose item `step` is that step's whole batch. Steps are read in order.

    To resume, the trainer builds a new `DataLoader` from the old one's dataset and sampler, and drops the first steps.
    That `DataLoader` does not pass `set_epoch` on, so `trainer_epoch` gives the epoch in which the trainer resumes.

    All of the trainer's epochs have the length of the loader's first. A mixture in aspect buckets has epochs of other
    lengths too, so the trainer's steps are counted through the loader's epochs end to end.
    """

    def __init__(self, loader: Loader, trainer_epoch: Callable[[], int]) -> None:
        self.loader, self._trainer_epoch = loader, trainer_epoch
        self.epoch: int | None = None
        self._batches: Iterator[Any] = iter(())
        self._next_step: int | None = None
        # The steps that the trainer has taken in all its epochs.
        self._count = 0
        self.num_steps = loader._progress.num_steps(loader._rank_slice(), 0)
        # The number of steps before each of the loader's epochs, as far as they have been counted.
        self._starts = [0, self.num_steps]

    def __len__(self) -> int:
        """The trainer reports this as the number of examples."""
        return len(self.loader._population)

    def __getitem__(self, step: int) -> Any:
        if step != self._next_step:
            self._count = (self._trainer_epoch() if self.epoch is None else self.epoch) * self.num_steps + step
        epoch, own_step = self._locate(self._count)
        if step != self._next_step or own_step == 0:
            self.loader.set_epoch(epoch)
            self._batches = self.loader._start_epoch(skip=own_step)
        self._next_step, self._count = step + 1, self._count + 1
        return next(self._batches)

    def _locate(self, count: int) -> tuple[int, int]:
        """The loader's epoch, and the step within it, that come after `count` steps."""
        starts, loader = self._starts, self.loader
        while starts[-1] <= count:
            steps = loader._progress.num_steps(loader._rank_slice(), len(starts) - 1)
            starts.append(starts[-1] + max(steps, 1))  # A sampler that has become empty must not keep this looping.
        epoch = bisect.bisect_right(starts, count) - 1
        return epoch, count - starts[epoch]


class _StepLoader(DataLoader[Any]):
    def __init__(self, batches: _Batches) -> None:
        steps = [[step] for step in range(batches.num_steps)]
        super().__init__(batches, batch_sampler=steps, collate_fn=_only_item)
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.epoch = epoch


def _only_item(items: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    return items[0]
