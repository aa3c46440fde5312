"""Hugging Face Accelerate, with the loader's position in its checkpoints.

accelerate launch examples/train_accelerate.py train.stoker checkpoint
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from small_model import pipelines, small_model

from stoker import Loader, OrderOption

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--save-every", type=int, default=500, help="steps")
args = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
# The loader splits the data itself. `accelerator.prepare` would not: it shards only torch's DataLoader.
distributed, device = accelerator.num_processes > 1, accelerator.device
loader = Loader(args.file, 8, order=OrderOption.RANDOM, distributed=distributed, seed=0, pipelines=pipelines(device))
model = small_model(len(loader.classes))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

accelerator.register_for_checkpointing(loader)
if args.checkpoint.exists():
    accelerator.load_state(args.checkpoint)

for epoch in range(loader.next_epoch, args.epochs):
    for step, (images, labels) in enumerate(loader, 1):
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels.to(device)))
        optimizer.step()
        if step % args.save_every == 0:
            accelerator.save_state(args.checkpoint)
    accelerator.print(f"epoch {epoch}: {loader.stats().batches} steps")
accelerator.end_training()
