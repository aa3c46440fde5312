"""Data-parallel training that resumes mid-epoch, on any number of ranks.

torchrun --nproc-per-node 8 examples/train_ddp.py train.stoker checkpoint.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from small_model import pipelines, small_model

from stoker import Loader, OrderOption

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--save-every", type=int, default=500, help="steps")
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

loader = Loader(args.file, 8, order=OrderOption.RANDOM, distributed=True, seed=0, pipelines=pipelines(device))
model = torch.nn.parallel.DistributedDataParallel(small_model(len(loader.classes)).to(device))
optimizer = torch.optim.AdamW(model.parameters())
parts = {"model": model, "optimizer": optimizer, "loader": loader}

if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint, map_location=device).items():
        parts[name].load_state_dict(state)

for epoch in range(loader.next_epoch, args.epochs):
    for step, (images, labels) in enumerate(loader, 1):
        loss = torch.nn.functional.cross_entropy(model(images), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.save_every == 0 and loader.rank == 0:  # The loader's state is the same on every rank.
            unfinished = args.checkpoint.with_suffix(".part")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(args.checkpoint)
    if loader.rank == 0:
        print(f"epoch {epoch}: {loader.stats().batches} steps")
dist.destroy_process_group()
