"""Turning a stretch of any order into reads: its samples sorted into runs, and the runs by when they are needed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .layout import Array
from .pieces import Runs
from .storage import Storage


class Cut(NamedTuple):
    """How samples become reads. Block `b` is the samples from index `b * block_length`; no run crosses blocks."""

    block_length: int
    #: Whether a run is a whole block, and not only the samples that are wanted of it.
    whole_blocks: bool = False
    #: Whether short runs are joined into tasks of about a block's length.
    groups_runs: bool = False


class Window(NamedTuple):
    runs: Runs  # In the order of their first use.
    task_bounds: Array  # Task `t` reads the runs from `task_bounds[t]` to `task_bounds[t + 1]`.
    run_of: Array  # For each wanted sample.
    task_of: Array


def plan_window(storage: Storage, wanted: Array, cut: Cut) -> Window:
    samples, first_uses, places = np.unique(wanted, return_index=True, return_inverse=True)
    shards, blocks = storage.shard_numbers(samples), samples // cut.block_length
    begins_run = np.ones(len(samples), bool)
    begins_run[1:] = (np.diff(shards) != 0) | (np.diff(blocks) != 0)
    if not cut.whole_blocks:
        begins_run[1:] |= np.diff(samples) != 1
    heads = np.flatnonzero(begins_run)
    if cut.whole_blocks:
        runs = whole_blocks(storage, samples[heads], cut.block_length)
    else:
        runs = Runs(samples[heads], np.diff(heads, append=len(samples)))
    by_use = np.argsort(np.minimum.reduceat(first_uses, heads))
    runs = Runs(runs.firsts[by_use], runs.counts[by_use])
    run_of = np.argsort(by_use)[np.cumsum(begins_run) - 1][places].astype(np.int64, copy=False)
    groups = (np.cumsum(runs.counts) - 1) // cut.block_length if cut.groups_runs else np.arange(len(heads))
    _, task_heads, task_of_run = np.unique(groups, return_index=True, return_inverse=True)
    return Window(runs, np.append(task_heads, len(heads)), run_of, task_of_run[run_of])


def whole_blocks(storage: Storage, indices: Array, block_length: int) -> Runs:
    """For each index, the part of its block that lies in its file."""
    shards, starts = storage.shard_numbers(indices), indices // block_length * block_length
    firsts = np.maximum(starts, storage.shard_bounds[shards])
    return Runs(firsts, np.minimum(starts + block_length, storage.shard_bounds[shards + 1]) - firsts)


def longest_dense_block(wanted: Array, num_samples: int, longest: int) -> int:
    """The longest blocks, halving from `longest`, that hold at most a quarter more than the wanted samples."""
    samples, length = np.unique(wanted), longest
    while length > 1:
        blocks = np.unique(samples // length)
        if np.minimum(num_samples - blocks * length, length).sum() <= 1.25 * len(samples):
            break
        length //= 2
    return length
