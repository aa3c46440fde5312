"""Train a small network to draw a heat map for each keypoint: `python examples/keypoints.py KEYPOINTS.json IMAGES`.

The JSON file is in COCO's format, such as `person_keypoints_val2017.json`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from stoker import Dataset, Loader, OrderOption
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder
from stoker.tools.write_dataset import main as write_dataset
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, RandomRotation, ToTensor, ToTorchImage

SIDE, CELL = 192, 8


def heat_maps(keypoints):
    """From (B, N, K, 3) to (B, K, H, W), with a peak at each keypoint that is labelled and still in the image."""
    x, y, visibility = keypoints[..., None, None].unbind(3)
    centres = torch.arange(CELL / 2, SIDE, CELL)
    distances = (centres - x) ** 2 + (centres[:, None] - y) ** 2
    return (torch.exp(-distances / (2 * CELL**2)) * (visibility > 0)).amax(dim=1)


def main(annotations, images, work, epochs=3):
    path = work / "people.stoker"
    if write_dataset([annotations, path, "--root", images, "--column", "instances=drop"]):
        sys.exit(1)
    count = len(Dataset(path).fields["keypoints"].names)

    augment = [RandomResizedCropRGBImageDecoder(SIDE, (0.5, 1.0)), RandomHorizontalFlip(), RandomRotation(20)]
    # The keypoints follow the image by default, and the flip swaps the left and the right ones.
    pipelines = {"image": [*augment, NormalizeImage(0, 255), ToTensor(), ToTorchImage()]}
    loader = Loader(path, batch_size=4, order=OrderOption.RANDOM, seed=0, pipelines=pipelines, as_dict=True)
    loader.preview(work / "keypoints.png")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, CELL, CELL), nn.ReLU(), nn.Conv2d(16, count, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    losses = []
    for epoch in range(epochs):
        for batch in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), heat_maps(batch["keypoints"]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    work = Path(tempfile.mkdtemp())
    main(Path(sys.argv[1]), Path(sys.argv[2]), work)
    print(f"The dataset and a preview are in {work}")
