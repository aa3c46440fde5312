"""One rank of the jobs in test_mix_job.py: FOLDER SOURCES_AS_JSON BATCH_SIZE STEPS [kill]."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
from support.numbered import ORDERS
from support.storage import epoch

from stoker import Loader, Mix, UsageError

folder, sources, batch_size, steps = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo")
rank, checkpoint = dist.get_rank(), folder / "checkpoint.json"


def build(sources, order="random"):
    mix = Mix(sources, num_samples=70)
    return Loader(mix, batch_size, 1, order=order, distributed=True, drop_last=True, cache_dir=folder / "cache")


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


try:
    build({url: weight + rank for url, weight in sources.items()})
except UsageError as error:
    (folder / f"refusal{rank}.txt").write_text(str(error))

loaders = [build(sources, order) for order in ORDERS]
# What the run has trained on stands in for a model: steps after the last checkpoint are lost with it.
trained = [[] for _ in ORDERS]
if checkpoint.exists():
    states, trained = json.loads(checkpoint.read_text())
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state)

endless = [itertools.chain.from_iterable(itertools.repeat(loader)) for loader in loaders]
for step in range(1, steps + 1):
    for samples, batches in zip(trained, endless, strict=True):
        samples += itertools.chain(*zip(*gather(epoch([next(batches)], size=2000)), strict=True))
    states = [loader.state_dict() for loader in loaders]
    assert gather(states) == [states] * dist.get_world_size()
    if step % 5 == 0 and rank == 0:
        checkpoint.write_text(json.dumps([states, trained]))
if sys.argv[5:] == ["kill"] and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
