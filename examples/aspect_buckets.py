"""Train a tiny denoiser on captioned images in aspect buckets: `python examples/aspect_buckets.py FOLDER`.

The folder holds images, such as `NAME.jpg`, each with its caption in `NAME.txt`.
"""

import sys
import tempfile
import zlib
from pathlib import Path

import torch
from torch import nn

from stoker import AspectBucketOrder, DatasetWriter, Loader
from stoker.fields import ImageField, TextField
from stoker.fields.decoders import BucketRGBImageDecoder, GeometryDecoder
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

WORDS = 1024


def hashed_words(caption):
    """Stands in for a tokenizer."""
    return torch.tensor([[zlib.crc32(word.encode()) % WORDS for word in caption.split(" ")]])


def main(folder, work, side=256, epochs=3):
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp"))
    samples = [(file, file.with_suffix(".txt").read_text("utf-8-sig").strip()) for file in files]
    fields = {"image": ImageField("tiled"), "caption": TextField()}
    DatasetWriter(work / "captions.stoker", fields).from_indexed_dataset(samples)

    augment = [BucketRGBImageDecoder(random_crop=True), RandomHorizontalFlip()]
    pipelines = {
        "image": [*augment, NormalizeImage(127.5, 127.5), ToTensor(), ToTorchImage()],
        # SDXL's `time_ids`: the image's own size, the crop's top and left, and the bucket's size.
        "time_ids": [GeometryDecoder(follow="image", values=("source_size", "crop_offset", "size")), ToTensor()],
    }
    order = AspectBucketOrder("image", area=side * side, multiple_of=side // 8)
    loader = Loader(work / "captions.stoker", batch_size=4, order=order, seed=0, pipelines=pipelines)

    torch.manual_seed(0)
    words, geometry, denoiser = nn.EmbeddingBag(WORDS, 3), nn.Linear(6, 3), nn.Conv2d(3, 3, 3, padding=1)
    optimizer = torch.optim.Adam(nn.ModuleList([words, geometry, denoiser]).parameters(), 0.03)
    losses, sizes = [], set()
    for epoch in range(epochs):
        for images, captions, time_ids in loader:
            condition = torch.cat([words(hashed_words(text)) for text in captions]) + geometry(time_ids / 1024)
            noise = torch.randn_like(images)
            loss = nn.functional.mse_loss(denoiser(images + noise) + condition[:, :, None, None], noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            sizes.add(tuple(images.shape[2:]))
        print(f"epoch {epoch}: loss {losses[-1]:.3f}, from batches of {sorted(sizes)}")
    return losses, sizes


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as work:
        main(Path(sys.argv[1]), Path(work))
