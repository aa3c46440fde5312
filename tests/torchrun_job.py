"""One rank of the jobs in test_trainers.py: FOLDER BATCH_SIZE [the step at which rank 1 is killed]."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support.numbered import ORDERS, augmented, seen
from torch.utils.data import DistributedSampler, RandomSampler

from stoker import UsageError

folder, batch_size, fatal_step = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None
dist.init_process_group("gloo")
rank, path, checkpoint = dist.get_rank(), folder / "numbered.stoker", folder / "checkpoint.json"
torch.manual_seed(rank)


def refusal(path=path, **options):
    try:
        augmented(path, distributed=True, **options)
    except UsageError as error:
        return str(error)


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


if fatal_step is None:
    report = {
        "seed": refusal(seed=rank),
        "dataset": refusal(folder / "other.stoker" if rank == 2 else path),
        "batch_size": refusal(batch_size=1 + rank),
        "order": refusal(indices=[rank]),
        "sampler's own seed": refusal(sampler=RandomSampler(range(9), generator=torch.Generator().manual_seed(rank))),
        "sharding sampler": refusal(sampler=DistributedSampler(range(9))),
        "fresh seed": augmented(path, distributed=True, seed=None).seed,
        "threads": augmented(path, distributed=True, num_workers=-1).num_workers,
        "sampled": seen(augmented(path, distributed=True, sampler=RandomSampler(range(9)))),
    }
    (folder / f"report{rank}.json").write_text(json.dumps(report))

loaders = [augmented(path, batch_size, order=order, distributed=True, pad=False) for order in ORDERS]
# What the run has trained on stands in for a model: steps after the last checkpoint are lost with it.
trained = [[] for _ in ORDERS]
if checkpoint.exists():
    states, trained = json.loads(checkpoint.read_text())
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state)

iterators = [iter(loader) for loader in loaders]
for step in range(1, max(gather(len(iterators[0]))) + 1):
    for samples, iterator in zip(trained, iterators, strict=True):
        batch = next(iterator, None)  # Without padding, some ranks lack the last step.
        samples += [sample for share in gather(seen([batch] if batch else [])) for sample in share]
    states = [loader.state_dict() for loader in loaders]
    assert gather(states) == [states] * dist.get_world_size()
    if step == fatal_step and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if step % 3 == 0 and rank == 0:
        checkpoint.write_text(json.dumps([states, trained]))
if rank == 0:
    (folder / "trained.json").write_text(json.dumps(trained))
dist.destroy_process_group()
