"""Train a small segmentation model: `python examples/segmentation.py FOLDER`.

The folder holds `images/NAME.jpg`, and `masks/NAME.png` with a class number for each pixel.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from stoker import DatasetWriter, Loader, OrderOption
from stoker.fields import ImageField, MaskField
from stoker.fields.decoders import MaskDecoder, RandomResizedCropRGBImageDecoder
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, RandomRotation, ToTensor, ToTorchImage

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
IGNORE = 255


def main(folder, work, epochs=3):
    pairs = [(image, folder / "masks" / f"{image.stem}.png") for image in sorted(folder.glob("images/*.jpg"))]
    DatasetWriter(work / "masks.stoker", {"image": ImageField(), "mask": MaskField()}).from_indexed_dataset(pairs)

    augment = [RandomResizedCropRGBImageDecoder(128, (0.3, 1)), RandomHorizontalFlip(), RandomRotation(15, "bilinear")]
    pipelines = {
        "image": [*augment, NormalizeImage(MEAN, STD), ToTensor(), ToTorchImage()],
        # The mask takes the image's crop, flip and turn. The loss skips the corners that the turn uncovers.
        "mask": [MaskDecoder(follow="image", fill=IGNORE, dtype=torch.int64), ToTensor()],
    }
    loader = Loader(work / "masks.stoker", batch_size=5, order=OrderOption.RANDOM, seed=0, pipelines=pipelines)
    loader.preview(work / "segmentation.png")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, IGNORE, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    losses = []
    for epoch in range(epochs):
        for images, masks in loader:
            loss = nn.functional.cross_entropy(model(images), masks[:, 4::8, 4::8], ignore_index=IGNORE)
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
