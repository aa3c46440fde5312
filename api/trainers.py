"""Hugging Face's `Trainer`, fed by Stoker's loaders. Importing this module needs the package `transformers`."""

from __future__ import annotations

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
    """

    def __init__(self, loader: Loader, trainer_epoch: Callable[[], int]) -> None:
        self.loader, self._trainer_epoch = loader, trainer_epoch
        self.epoch: int | None = None
        self._batches: Iterator[Any] = iter(())
        self._next_step: int | None = None

    def __len__(self) -> int:
        """The trainer reports this as the number of examples."""
        return len(self.loader._population)

    def __getitem__(self, step: int) -> Any:
        if step != self._next_step:
            self.loader.set_epoch(self._trainer_epoch() if self.epoch is None else self.epoch)
            self._batches = self.loader._start_epoch(skip=step)
        self._next_step = step + 1
        return next(self._batches)


class _StepLoader(DataLoader[Any]):
    def __init__(self, batches: _Batches) -> None:
        steps = [[step] for step in range(len(batches.loader))]
        super().__init__(batches, batch_sampler=steps, collate_fn=_only_item)
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.epoch = epoch


def _only_item(items: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    return items[0]
