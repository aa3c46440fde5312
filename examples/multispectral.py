"""Train a small land-cover segmentation model on 13 bands: `python examples/multispectral.py FOLDER`.

The folder holds Sentinel-2 tiles as `CLASS/NAME.tif`, as EuroSAT's does. Those have no masks, so each scene here is
four tiles side by side, and its mask has their classes. With masks of your own, the dataset is one command:
`write_dataset images scenes.stoker --masks masks --column image=deep`. It needs `pip install "stoker[tiff]"`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from torch import nn

from stoker import Dataset, DatasetWriter, Loader, OrderOption
from stoker import transforms as T
from stoker.fields import ImageField, MaskField
from stoker.fields.decoders import MaskDecoder, RandomCropRGBImageDecoder

BANDS = 13


def scenes(paths, classes, count=64):
    for chosen in np.random.default_rng(0).choice(paths, (count, 2, 2)):
        tiles = [[tifffile.imread(path).transpose(2, 0, 1) for path in row] for row in chosen]
        labels = [[classes.index(path.parent.name) for path in row] for row in chosen]
        yield np.block(tiles), np.kron(labels, np.ones(tiles[0][0].shape[1:], int))


def main(folder, work, epochs=5):
    paths, file = sorted(folder.glob("*/*.tif")), work / "scenes.stoker"
    classes = sorted({path.parent.name for path in paths})
    fields = {"image": ImageField(dtype="uint16", channels=BANDS, layout="chw"), "mask": MaskField()}
    DatasetWriter(file, fields).from_iterable(scenes(paths, classes))
    # `dump_dataset scenes.stoker --stats` prints these for a dataset of any size.
    values = np.stack([image for image, _ in Dataset(file)]).reshape(-1, BANDS)

    # Seen from above, no side is up. Two flips and a quarter turn give all eight orientations, and change no value.
    turns = [T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomApply([T.RandomRotation((90, 90))])]
    finish = [T.NormalizeImage(values.mean(axis=0), values.std(axis=0)), T.ToTensor(), T.ToTorchImage()]
    pipelines = {
        "image": [RandomCropRGBImageDecoder(48), *turns, *finish],
        "mask": [MaskDecoder(follow="image", dtype=torch.int64), T.ToTensor()],
    }
    loader = Loader(file, batch_size=8, order=OrderOption.RANDOM, seed=0, pipelines=pipelines)
    loader.preview(work / "multispectral.png")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(BANDS, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, len(classes), 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(epochs):
        for images, masks in loader:
            scores = model(images)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, masks).backward()
            optimizer.step()
        accuracy = (scores.argmax(1) == masks).float().mean().item()
        print(f"epoch {epoch}: {accuracy:.1%} of the last batch's pixels are right")
    return accuracy


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    work = Path(tempfile.mkdtemp())
    main(Path(sys.argv[1]), work)
    print(f"The dataset and a preview are in {work}")
