"""Train a small network to enlarge images four times: `python examples/super_resolution.py FOLDER`.

The folder holds images of at least 96 pixels a side. Each is stored whole, beside a smaller copy, and the loader
decodes only the matching crops of the two.
"""

import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from stoker import DatasetWriter, Loader, OrderOption
from stoker.fields import ImageField
from stoker.fields.decoders import FollowingImageDecoder, RandomCropRGBImageDecoder
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, RandomVerticalFlip, ToTensor, ToTorchImage

SCALE, CROP = 4, 24


def pairs(folder):
    for path in sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg")):
        high = Image.open(path).convert("RGB")
        high = high.crop((0, 0, high.width - high.width % SCALE, high.height - high.height % SCALE))
        yield high.resize((high.width // SCALE, high.height // SCALE), Image.Resampling.BICUBIC), high


def main(folder, work, epochs=3):
    fields = {"low": ImageField("tiled"), "high": ImageField("tiled")}
    DatasetWriter(work / "pairs.stoker", fields).from_iterable(pairs(folder))

    finish = [NormalizeImage(0, 255), ToTensor(), ToTorchImage()]
    pipelines = {
        "low": [RandomCropRGBImageDecoder(CROP), RandomHorizontalFlip(), RandomVerticalFlip(), *finish],
        "high": [FollowingImageDecoder(follow="low", scale=SCALE), *finish],
    }
    loader = Loader(work / "pairs.stoker", batch_size=4, order=OrderOption.RANDOM, seed=0, pipelines=pipelines)
    loader.preview(work / "pairs.png", count=4)

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3 * SCALE**2, 3, padding=1)
    model = nn.Sequential(*layers, nn.PixelShuffle(SCALE))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    losses = []
    for epoch in range(epochs):
        for low, high in loader:
            loss = nn.functional.l1_loss(model(low), high)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    work = Path(tempfile.mkdtemp())
    main(Path(sys.argv[1]), work)
    print(f"The dataset and a preview are in {work}")
