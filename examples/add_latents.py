"""Compute each image's latent with a model, and add the latents as a column. The image file is only read.

python examples/add_latents.py train.stoker
torchrun --nproc-per-node 8 examples/add_latents.py train.stoker

Afterwards, `Join("train.stoker", "train-latents-*.stoker")` has the fields of both.
"""

import os
import sys

import numpy as np
import torch

from stoker import Dataset, DatasetWriter, Loader
from stoker.fields import NDArrayField
from stoker.fields.decoders import CenterCropRGBImageDecoder
from stoker.transforms import NormalizeImage, ToDevice, ToTensor, ToTorchImage

SIDE, LATENT_SHAPE = 64, (4, 8, 8)


def load_encoder():
    """Stands in for a pretrained VAE's encoder. The seed gives every rank the same weights."""
    torch.manual_seed(0)
    return torch.nn.Conv2d(3, 4, kernel_size=8, stride=8).eval()


def image_loader(source, device="cpu"):
    """Batches of images alone, in the source's order. A shuffled loader would pair latents with the wrong images."""
    steps = [CenterCropRGBImageDecoder((SIDE, SIDE), 1.0), ToTensor(), ToTorchImage(), ToDevice(device)]
    pipelines = {**dict.fromkeys(source.fields), "image": [*steps, NormalizeImage(127.5, 127.5)]}
    return Loader(source, batch_size=64, pipelines=pipelines)


@torch.inference_mode()
def latents_of(source, device):
    encoder = load_encoder().to(device)
    for (images,) in image_loader(source, device):
        yield from encoder(images).half().cpu().numpy()


def main(path, rank=0, world_size=1, device="cpu"):
    # Each rank takes a stretch of the samples and writes one shard. The ranks need not talk to each other.
    images = Dataset(path)
    share = images[len(images) * rank // world_size : len(images) * (rank + 1) // world_size]
    output = f"{str(path).removesuffix('.stoker')}-latents-{rank:05}.stoker"
    writer = DatasetWriter(output, {"latent": NDArrayField(np.float16, LATENT_SHAPE)}, num_workers=1, partner=images)
    writer.from_iterable(latents_of(share, device), keys=share.keys, total=len(share))


if __name__ == "__main__":
    local_device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    main(sys.argv[1], int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), local_device)
