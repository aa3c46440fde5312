"""dataloader-rs: Rust threads that call the user's Python."""

from __future__ import annotations

from collections.abc import Sequence

from dataloader_rs import PyDataloader, PyDataset

from ..workload import Epochs, Job, Settings, Workload
from .python_batches import BatchMaker, decoder_settings


def settings(workload: Workload) -> list[Settings]:
    return decoder_settings(workload)


def build(job: Job) -> Epochs:
    class Indices(PyDataset):
        """The work is done in `collate_fn`, which runs on the workers and can write straight into the batch."""

        def __len__(self) -> int:
            return len(job.corpus)

        def __getitem__(self, index: int) -> int:
            return index

        def __getitems__(self, indices: Sequence[int]) -> Sequence[int]:
            return indices

    make_batch = BatchMaker(job, job.workload.normalised)
    loader = PyDataloader(
        Indices(), job.workload.batch_size, shuffle=True, seed=0, num_workers=job.workers, collate_fn=make_batch
    )
    return loader.__iter__
