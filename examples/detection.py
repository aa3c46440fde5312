"""Train a small detector, with a guess for each cell of a grid: `python examples/detection.py FOLDER`.

The folder holds `images/NAME.jpg`, and `boxes/NAME.txt` in YOLO's format: a line for each box, with its
class, then its centre and size as fractions.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from stoker import DatasetWriter, Loader, OrderOption, PipelineSpec
from stoker.fields import BoxField, ImageField
from stoker.fields.decoders import BoxDecoder, BoxLabelDecoder, ResizeRGBImageDecoder
from stoker.transforms import NormalizeImage, RandomAffine, RandomHorizontalFlip, ToTensor, ToTorchImage

SIDE, CELL, CLASSES, GRAY = 192, 16, 80, 114


def samples(folder):
    for image in sorted(folder.glob("images/*.jpg")):
        rows = np.array((folder / "boxes" / f"{image.stem}.txt").read_text().split(), float).reshape(-1, 5)
        yield image, {"boxes": rows[:, 1:], "labels": rows[:, 0]}


def main(folder, work, epochs=3):
    fields = {"image": ImageField(), "boxes": BoxField("cxcywh", normalized=True)}
    DatasetWriter(work / "boxes.stoker", fields).from_iterable(samples(folder))

    jitter = RandomAffine(0, translate=(0.1, 0.1), scale=(0.7, 1.4), interpolation="bilinear", fill=GRAY)
    augment = [ResizeRGBImageDecoder(SIDE, letterbox=True, fill=GRAY), RandomHorizontalFlip(), jitter]
    pipelines = {
        "image": [*augment, NormalizeImage(0, 255), ToTensor(), ToTorchImage()],
        "boxes": [BoxDecoder(follow="image"), ToTensor()],
        "labels": PipelineSpec("boxes", BoxLabelDecoder(follow="image", min_size=2), [ToTensor()]),
    }
    loader = Loader(work / "boxes.stoker", batch_size=5, order=OrderOption.RANDOM, seed=0, pipelines=pipelines)
    loader.preview(work / "detection.png")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, CELL, CELL), nn.Tanh(), nn.Conv2d(16, 4 + CLASSES, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    losses = []
    for epoch in range(epochs):
        for images, boxes, labels in loader:
            valid = labels >= 0  # Not a spare place, nor a box that left the image.
            corners = boxes[valid]
            x, y = ((corners[:, :2] + corners[:, 2:]) / (2 * CELL)).long().T
            guesses = model(images)[valid.nonzero()[:, 0], :, y, x]
            loss = nn.functional.cross_entropy(guesses[:, 4:], labels[valid])
            loss = loss + nn.functional.l1_loss(guesses[:, :4], corners / SIDE)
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
