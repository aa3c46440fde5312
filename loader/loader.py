"""`Loader`: batches from a Stoker file."""

from __future__ import annotations

import logging
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import numpy as np

from ..dataset_format.access.opening import DatasetSource, anchored, open_storage
from ..dataset_format.common.arguments import checked_indices, whole_number
from ..dataset_format.common.errors import CorruptDatasetError, StokerError, UsageError
from ..dataset_format.common.memory import Array
from ..fields.base import Field
from ..pipeline.jit.draws import derive_key
from ..pipeline.planning.clip_plan import fields_read_in_ranges
from .engine.batch_maker import Assembler, BatchMaker
from .engine.damage import DamageLog
from .engine.plan import Plan
from .epoch import EpochIterator
from .filtering import find_matches, pipelines_for
from .order.aspect_buckets import AspectBucketOrder
from .order.mix_buckets import AspectMixSchedule
from .order.mix_schedule import MixSchedule
from .order.mix_storage import unabridged, warn_of_abridged_mixtures
from .order.options import make_progress, make_schedule
from .order.orders import OrderOption, Population
from .order.progress import dataset_identity
from .order.ranks import agree, find_ranks, thread_count
from .order.sampling import Sampling
from .order.schedule import RankSlice
from .outputs import Pipelines, resolve_outputs
from .report.stats import LoaderStats, PrintedText, Stopwatch, explain_plan
from .torch_habits import (
    NOT_A_DATASET,
    UNEVEN_EPOCHS,
    UNSEEDED_RESUME,
    Substitute,
    explaining_data_loader_arguments,
    missing,
)
from .workers.verify import check_segments

if TYPE_CHECKING:
    from PIL import Image

logger = logging.getLogger(__name__)


class Loader:
    """Iterates over a dataset in batches. Each `iter()` starts the next epoch.

    A batch is a tuple of the file's fields in order, then any extra outputs. It is the caller's to
    keep: its memory is reused only once nothing refers to it. A loader's threads and files are released by
    `close`, at the end of a `with` block, or when it is collected.

    Args:
        fname: The dataset: a path, a URL, a glob, a list of those, a `Dataset`, or a composed source such as a
            `Join` or a `Mix`.
        batch_size: Samples in a batch, on each rank.
        num_workers: Threads that decode. -1 shares this process's cores among the node's ranks.
        os_cache: Whether to map local files and let the system cache them. False reads ahead into
            `cache_size` bytes of memory.
        order: An `OrderOption`, or a `WeightedOrder`, `ClassBalancedOrder`, `RepeatedOrder`, `BucketedOrder` or
            `AspectBucketOrder`.
        distributed: Whether to split each epoch among torch.distributed's ranks. All must build the loader.
        seed: Decides the order and every random draw. By default it is drawn afresh, or is 0 with `rank`.
        indices: The samples to use. One that is listed twice is delivered twice.
        pipelines: For each field, its operations, a `PipelineSpec`, or None to drop it. An unlisted
            field is decoded to a tensor.
        custom_fields: The `Field` class of each field that is not one of Stoker's.
        drop_last: Whether to leave out a last batch that is short.
        batches_ahead: Batches to prepare while the caller works. By default 3, or fewer if they are
            large for the number of workers.
        recompile: Whether users' operations generate and compile their code anew for each epoch.
        with_indices: Whether to append the samples' indices to each batch.
        as_dict: Whether batches are dicts, keyed by output name and "indices".
        rank: With `world_size`, this loader's share of each epoch. It needs no torch.distributed.
        world_size: The number of shares.
        pad: Whether to repeat a few samples so that all ranks take equal steps. If not, each comes once.
        sampler: A torch `Sampler`, or any iterable of indices, in place of `order`.
        batch_sampler: An iterable of lists of indices, in place of `order` and `batch_size`.
        skip_damaged: Whether another sample takes a damaged one's place, with a warning. See `damaged`.
        cache_size: Bytes, or text such as "8GB": memory with `os_cache=False`, disk for URLs.
        cache_dir: Where fetched blocks of URLs are kept. A node's ranks share it.
        storage_options: For the URL's fsspec filesystem.
    """

    #: A pickled or copied loader builds these attributes anew. All others, a subclass's too, are copied.
    _REBUILT: ClassVar[tuple[str, ...]] = (
        "_storage",
        "_population",
        "_schedule",
        "_progress",
        "_assemble",
        "_batch_maker",
        "_damage",
        "_stopwatch",
        "_arguments",
        "_iterators",
        "_is_closed",
    )

    #: The sizes that the order gives to batches. A copy that scans the samples in another order keeps them.
    _buckets: Sequence[tuple[int, int]] = ()

    # Code that was written for torch's DataLoader looks for these attributes.
    batch_sampler = Substitute(lambda loader: SimpleNamespace(sampler=SimpleNamespace(set_epoch=loader._catch_up)))
    dataset, sampler = missing("dataset"), missing("sampler")

    @explaining_data_loader_arguments
    def __init__(
        self,
        fname: DatasetSource,
        batch_size: int = 32,
        num_workers: int = -1,
        os_cache: bool = True,
        order: OrderOption | Sampling | AspectBucketOrder | str = OrderOption.SEQUENTIAL,
        distributed: bool = False,
        seed: int | None = None,
        indices: Sequence[int] | Array | None = None,
        pipelines: Pipelines | None = None,
        custom_fields: Mapping[str, type[Field]] | None = None,
        drop_last: bool = False,
        batches_ahead: int | None = None,
        recompile: bool = False,
        *,
        with_indices: bool = False,
        as_dict: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        skip_damaged: bool = False,
        cache_size: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        ranks = find_ranks(distributed, rank, world_size)
        self.fname, self._pad = fname, bool(pad)
        #: This loader's place among the ranks: given, read from torch.distributed, or 0 of 1.
        self.rank, self.world_size = ranks.rank, ranks.world_size
        #: As given. They may be changed between epochs.
        self.batch_size, self.drop_last = batch_size, bool(drop_last)
        opened = open_storage(
            fname,
            os_cache=os_cache,
            cache_size=cache_size,
            cache_dir=cache_dir,
            storage_options=storage_options,
            check=check_segments,
        )
        self._storage = storage = unabridged(opened)
        warn_of_abridged_mixtures(storage)
        subset = None if indices is None else checked_indices(indices, len(storage))
        self._population = Population(storage, subset)
        self._schedule = make_schedule(
            self._population, order, sampler, batch_sampler, rank_slice := self._rank_slice()
        )
        agreement = agree(
            ranks, seed, {"dataset": dataset_identity(storage), **self._schedule.terms(), **rank_slice.terms()}
        )
        #: The number of threads that decode.
        self.num_workers = thread_count(num_workers, agreement.neighbours)
        self._ranks_on_node = agreement.on_node
        storage.share_cache(self._ranks_on_node)
        self._reads_own_share = self._schedule.keeps_to_blocks and agreement.spans_nodes
        self._progress = make_progress(storage, self._schedule, agreement.seed, rank_slice)
        self._buckets = self._schedule.buckets or self._buckets
        chains = resolve_outputs(storage, {} if pipelines is None else pipelines, custom_fields, self._buckets)
        storage.leave_in_file(fields_read_in_ranges(chains))
        storage.select({chain.source.number for chain in chains})
        self._assemble = Assembler([chain.name for chain in chains], with_indices, as_dict)
        self._batch_maker = BatchMaker(
            storage, chains, rank_slice.batch_size, self.num_workers, batches_ahead, recompile
        )
        self._damage, self._stopwatch = DamageLog() if skip_damaged else None, Stopwatch()
        self._iterators: weakref.WeakSet[EpochIterator] = weakref.WeakSet()
        self._is_closed = False
        # Copies of this loader are built from `_arguments`. One rank may make a copy alone, so a copy must not make a
        # collective call: it is given the rank and the number of threads that were agreed here.
        settled = {"distributed": False, "rank": self.rank, "world_size": self.world_size}
        threads = self.num_workers if ranks.are_connected else num_workers
        copied = {"fname": anchored(fname), "indices": subset, "pipelines": {**(pipelines or {})}}
        self._arguments: dict[str, Any] = given | settled | copied | {"num_workers": threads}

    @property
    def classes(self) -> list[str] | None:
        """The class names that the file stores."""
        return self._storage.description.classes

    @property
    def indices(self) -> Array:
        """The samples that epochs are made from, on all ranks together."""
        return self._population.all_indices()

    @property
    def seed(self) -> int:
        """The seed in use: given, drawn or restored."""
        return self._progress.seed

    @property
    def next_epoch(self) -> int:
        """The epoch that the next `iter()` starts or, after `load_state_dict`, continues."""
        return self._progress.next_epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    @property
    def batches_ahead(self) -> int:
        """The number of batches that are prepared while the caller works."""
        return self._batch_maker.batches_ahead

    @property
    def damaged(self) -> dict[int, CorruptDatasetError]:
        """What is wrong with each sample that `skip_damaged` has replaced on this rank, by index."""
        return {} if self._damage is None else self._damage.errors.copy()

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return self._progress.num_steps(self._rank_slice())

    def __iter__(self) -> EpochIterator:
        return self._start_epoch()

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(NOT_A_DATASET)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` runs. A restored position within that epoch is kept."""
        self._progress.choose(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands after the last batch delivered: small, JSON-able and the same on every rank."""
        return self._progress.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a state, with its seed. Ranks, batch size and threads may differ."""
        self._progress.restore(state)

    def filter(self, field_name: str, condition: Callable[[Any], Any]) -> Self:
        """A loader like this one, of the samples for which `condition` holds on what the field's pipeline gives."""
        given, subset = self._arguments, self._population.indices
        if given["sampler"] is not None or given["batch_sampler"] is not None:
            raise UsageError("a loader with a sampler cannot be filtered, since the sampler chooses its samples")
        if isinstance(self._schedule, MixSchedule):
            raise UsageError(
                "a mixture cannot be filtered as a whole, since that would change its weights. Filter each source, and "
                "mix the subsets: Dataset(path)[Loader(path).filter(...).indices]"
            )
        pipelines = pipelines_for(field_name, self._storage, given["pipelines"], given["custom_fields"])
        unique = None if subset is None else np.unique(subset)
        with self._scan(unique, pipelines, as_dict=False, with_indices=True) as scan:
            place = scan._assemble.names.index(field_name)
            is_match = find_matches(((batch[place], batch[-1]) for batch in scan), self._storage, field_name, condition)
        # A subset keeps its own order and its repeats.
        return self._like(indices=np.flatnonzero(is_match) if subset is None else subset[is_match[subset]])

    def stats(self) -> LoaderStats:
        """The time in each stage, and the share of time that the caller waited, in the latest epoch so far."""
        return self._stopwatch.stats()

    def preview(
        self, path: str | os.PathLike[str] | None = None, *, count: int = 12, indices: Sequence[int] | None = None
    ) -> Image.Image:
        """Draw augmented samples with their labels and all that follows them. A notebook shows the result inline.

        Args:
            path: Where to save the picture too: a .png, .jpg or .webp file.
            count: How many samples to pick at random.
            indices: The samples to draw instead.
        """
        from .report.preview import draw_preview, pick_samples, pipelines_to_draw

        chosen = pick_samples(self._population, indices, count, [abs(self.seed), self.next_epoch])
        chains = resolve_outputs(self._storage, self._arguments["pipelines"], self._arguments["custom_fields"])
        pipelines = pipelines_to_draw(self._arguments["pipelines"], chains)
        # A second loader makes the batch, so that this one's epoch, position and statistics stay as they are.
        batching = {"batch_size": len(chosen), "batches_ahead": 0, "as_dict": True, "with_indices": False}
        with self._scan(chosen, pipelines, **batching) as scan:
            scan.set_epoch(self.next_epoch)
            states = {step.output: step.state for step in scan._plan().last_steps}
            return draw_preview(scan, chosen, chains, states, self.classes, path)

    def explain(self) -> str:
        """Print the stages that a batch goes through, with shapes and buffers. Also returns the text."""
        text = explain_plan(self._plan(), self.batch_size, self.num_workers, self.batches_ahead)
        print(text)
        return PrintedText(text)

    def close(self) -> None:
        """Stop any epoch in progress, end the threads and release the files. Batches and `state_dict` stay valid."""
        with self._progress.lock:
            self._is_closed = True
            for iterator in list(self._iterators):
                iterator.close(self._closed_message())
        self._storage.close()
        self._batch_maker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        rank = f", rank {self.rank} of {self.world_size}" if self.world_size > 1 else ""
        return (
            f"<{type(self).__name__} {self._storage.name}: {', '.join(self._assemble.names)} in batches of "
            f"{self.batch_size}; {self._schedule.name}{rank}; seed {self.seed}, "
            f"{'closed' if self._is_closed else f'next epoch {self.next_epoch}'}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            "arguments": self._current_arguments(),
            "attributes": {name: value for name, value in vars(self).items() if name not in self._REBUILT},
            "dataset": dataset_identity(self._storage),
            "progress": self._progress.snapshot(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reopen(state["arguments"], state["dataset"])
        vars(self).update(state["attributes"])
        self._storage.share_cache(self._ranks_on_node)
        self._progress.adopt(state["progress"])

    def _start_epoch(self, skip: int = 0) -> EpochIterator:
        """An iterator over the next epoch, without its first `skip` steps."""
        with self._progress.lock:
            self._check_open()
            for other in self._unused_iterators():
                # After `set_epoch`, one thread's second `iter()` replaces its unused first. Another thread's does not.
                if other.unused_by is not threading.current_thread():
                    self._progress.use(other.origin)
                else:
                    self._progress.use_unless_given(other.origin)
            start, remaining = self._progress.prepare(self._rank_slice(), skip)
            key = derive_key("samples", self.seed, start.epoch)
            epoch = self._batch_maker.prepare_epoch(remaining.largest_batch, key, self._damage, remaining.spare)
            self._progress.begin(start)
            logger.debug("%s: epoch %d starts at position %d", self._storage.name, start.epoch, start.position)
            self._stopwatch = Stopwatch(epoch.plan)
            claims = self._storage.read_ahead(remaining.batches, own_share=self._reads_own_share)
            iterator = EpochIterator(
                epoch, claims, remaining.num_steps, self.batches_ahead, self._progress, self._stopwatch, self._assemble
            )
            self._iterators.add(iterator)
            return iterator

    def _unused_iterators(self) -> list[EpochIterator]:
        with self._progress.lock:
            return [iterator for iterator in self._iterators if iterator.unused_by is not None]

    def _catch_up(self, trainer_epoch: int) -> None:
        """Lightning calls this before each epoch, as `batch_sampler.sampler.set_epoch`.

        When it resumes at an epoch's end, it restores no state, makes its iterator, and only then says which epoch
        it is in. An unused iterator of an earlier epoch is therefore redirected to the right one.
        """
        if trainer_epoch and isinstance(self._schedule, AspectMixSchedule):
            warnings.warn(UNEVEN_EPOCHS, RuntimeWarning, stacklevel=1)
        epoch = self._progress.epoch_for_trainer(trainer_epoch)
        for iterator in self._unused_iterators():
            if iterator.origin is self._progress.reached and iterator.origin.epoch < epoch:
                if self._arguments["seed"] is None and not iterator.origin.position and self.world_size == 1:
                    warnings.warn(UNSEEDED_RESUME, RuntimeWarning, stacklevel=1)
                self.set_epoch(epoch)
                iterator.redirect(iter(self))

    def _rank_slice(self) -> RankSlice:
        return RankSlice(
            whole_number("batch_size", self.batch_size, 1), self.rank, self.world_size, self._pad, self.drop_last
        )

    def _closed_message(self) -> str:
        return f"the Loader of {self._storage.name} is closed. Build a new one, or use it inside its `with` block"

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError(self._closed_message())

    def _plan(self) -> Plan:
        with self._progress.lock:  # Planning sets attributes of users' operations, so only one thread may plan.
            self._check_open()
            return self._batch_maker.plan(self.batch_size)

    def _current_arguments(self) -> dict[str, Any]:
        return self._arguments | {"seed": self.seed, "batch_size": self.batch_size, "drop_last": self.drop_last}

    def _scan(self, indices: Array | None, pipelines: Pipelines, **changes: Any) -> Self:
        """A loader that goes through `indices` in order, on this rank alone."""
        order = {"order": OrderOption.SEQUENTIAL, "sampler": None, "batch_sampler": None, "rank": 0, "world_size": 1}
        return self._like(indices=indices, pipelines=pipelines, drop_last=False, **order, **changes)

    def _like(self, **changes: Any) -> Self:
        """A new loader with this one's arguments, apart from `changes`."""
        self._check_open()
        other = object.__new__(type(self))
        vars(other).update(vars(self))  # This carries a subclass's own attributes over.
        other._reopen(self._current_arguments() | changes, dataset_identity(self._storage))
        other._ranks_on_node = self._ranks_on_node  # A copy cannot count the ranks, since it makes no collective call.
        other._storage.share_cache(self._ranks_on_node)
        return other

    def _reopen(self, arguments: dict[str, Any], dataset: str) -> None:
        """Build this loader from `arguments`, and check that its files still hold the same `dataset`.

        The storage is opened anew and not shared. It remembers which samples have been verified, but not for which
        fields, and another loader may read other fields.
        """
        Loader.__init__(self, **arguments)
        if dataset_identity(self._storage) != dataset:
            raise StokerError(f"{self._storage.name} was replaced after this Loader was made. Build it again")
