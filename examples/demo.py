"""From a folder of images to a trained network, with nothing to download.

python examples/demo.py
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from stoker import Loader, OrderOption
from stoker.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder
from stoker.pipeline import Operation
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToDevice, ToTensor, ToTorchImage

SIDES = {"disc": 60, "square": 4, "triangle": 3}


def draw_folder(folder: Path, per_class: int, seed: int) -> None:
    """An ImageFolder of JPEGs: bright shapes on dark grounds, of many sizes."""
    rng = np.random.default_rng(seed)
    for name, sides in SIDES.items():
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            width, height = rng.integers(120, 200, 2).tolist()
            image = Image.new("RGB", (width, height), tuple(rng.integers(0, 90, 3).tolist()))
            x, y = width / 2 + rng.uniform(-15, 15), height / 2 + rng.uniform(-15, 15)
            radius, colour = rng.uniform(28, 42), tuple(rng.integers(150, 256, 3).tolist())
            ImageDraw.Draw(image).regular_polygon((x, y, radius), sides, fill=colour)
            image.save(folder / name / f"{number}.jpg", quality=90)


def run(command: str, *arguments: object) -> None:
    print(f"\n$ {command}", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", f"stoker.tools.{command}", *map(str, arguments)], check=True)


def train(train_file: Path, val_file: Path, epochs: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def loader(path: Path, start: list[Operation], order: OrderOption) -> Loader:
        finish = [NormalizeImage(128, 64, np.float32), ToTensor(), ToTorchImage(), ToDevice(device)]
        return Loader(path, 32, order=order, seed=0, pipelines={"image": [*start, *finish]})

    crop = RandomResizedCropRGBImageDecoder((32, 32), scale=(0.6, 1.0))
    training = loader(train_file, [crop, RandomHorizontalFlip()], OrderOption.RANDOM)
    validation = loader(val_file, [CenterCropRGBImageDecoder((32, 32), 0.95)], OrderOption.SEQUENTIAL)
    print()
    training.explain()

    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(i, o, 3, 2, 1), nn.GroupNorm(4, o), nn.ReLU()) for i, o in ((3, 16), (16, 32))]
    model = nn.Sequential(*layers, nn.Conv2d(32, 64, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 3))
    optimiser = torch.optim.Adam(model.to(device).parameters(), 3e-3)

    @torch.no_grad()
    def accuracy() -> float:
        hits = [model(images).argmax(1).cpu() == labels for images, labels in validation]
        return torch.cat(hits).float().mean().item()

    print(f"\nbefore training: accuracy {accuracy():.1%}")
    for epoch in range(1, epochs + 1):
        for images, labels in training:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels.to(device)).backward()
            optimiser.step()
        print(f"epoch {epoch}: accuracy {accuracy():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        for seed, (split, per_class) in enumerate((("train", 200), ("val", 50))):
            draw_folder(root / split, per_class, seed)
            run("write_dataset", root / split, root / f"{split}.stoker", "--codec", "tiled")
        run("dump_dataset", root / "train.stoker")
        train(root / "train.stoker", root / "val.stoker", epochs)


if __name__ == "__main__":
    main()
