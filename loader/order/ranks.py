"""Finding a loader's rank in a distributed job, and checking that all ranks have the same settings."""

from __future__ import annotations

import os
import secrets
import socket
from typing import Any, NamedTuple

import torch.distributed as dist

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.threads import available_cores, ranks_on_node, worker_count


class Ranks(NamedTuple):
    rank: int
    world_size: int
    #: Whether the ranks can exchange messages, through torch.distributed's default group.
    are_connected: bool


class Agreement(NamedTuple):
    seed: int
    #: The number of ranks that run on the same cores as this one, itself included.
    neighbours: int
    #: The number of ranks on this machine, this one included.
    on_node: int
    #: Whether some ranks are on other machines.
    spans_nodes: bool


def find_ranks(distributed: bool, rank: int | None, world_size: int | None) -> Ranks:
    are_connected = bool(distributed) and dist.is_available() and dist.is_initialized()
    if (rank is None) != (world_size is None):
        raise UsageError(f"rank and world_size go together; got rank={rank!r} and world_size={world_size!r}")
    if world_size is not None:
        world_size = whole_number("world_size", world_size, 1)
        return Ranks(whole_number("rank", rank, 0, world_size - 1), world_size, are_connected)
    if distributed and not are_connected:
        raise UsageError(
            "distributed=True needs torch.distributed.init_process_group() to have run. Build the loader after it "
            "(with Lightning, in train_dataloader), or give rank= and world_size="
        )
    return Ranks(dist.get_rank(), dist.get_world_size(), True) if distributed else Ranks(0, 1, False)


def agree(ranks: Ranks, seed: int | None, terms: dict[str, Any]) -> Agreement:
    """Choose the seed that all ranks use, and check that they have the same settings, which are named in `terms`.

    Among connected ranks this is a collective call. If a setting differs, every rank raises.
    """
    seed, fresh = None if seed is None else whole_number("seed", seed), secrets.randbits(63)
    if not ranks.are_connected:
        # Ranks that cannot exchange messages could not share a random seed, so theirs is 0.
        default = fresh if ranks.world_size == 1 else 0
        on_node = ranks_on_node()
        return Agreement(default if seed is None else seed, on_node, on_node, ranks.world_size > on_node)
    cores = socket.gethostname(), sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, ({"seed": seed, **terms}, fresh, cores))
    first_terms, first_fresh, _ = gathered[0]
    for other, (other_terms, _, _) in enumerate(gathered):
        for name in (name for name, value in first_terms.items() if other_terms.get(name) != value):
            raise UsageError(
                f"the ranks disagree on the {name}: rank 0 has {first_terms[name]!r} and rank {other} has "
                f"{other_terms.get(name)!r}. They cut one order, so give all of them the same arguments; each "
                "still gets its own samples and its own random draws"
            )
    places = [theirs for _, _, theirs in gathered]
    on_node = sum(host == cores[0] for host, _ in places)
    return Agreement(first_fresh if seed is None else seed, places.count(cores), on_node, on_node < len(places))


def thread_count(num_workers: int | None, neighbours: int) -> int:
    count = worker_count(num_workers)
    return max(available_cores() // neighbours, 1) if num_workers is None or num_workers < 0 else count
