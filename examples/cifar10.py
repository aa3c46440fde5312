"""CIFAR-10 with a small network. `--loader torch` trains the same network from torch's DataLoader.

python examples/cifar10.py FOLDER    # FOLDER holds the ImageFolders train/ and test/
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from stoker import Loader, OrderOption
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

MEAN, STD = np.array([125.3, 123.0, 113.9]), np.array([63.0, 62.1, 66.7])
BATCH_SIZE = 128


def stoker_loaders(folder: Path, work: Path, seed: int) -> tuple[Loader, Loader]:
    for split in ("train", "test"):
        command = [sys.executable, "-m", "stoker.tools.write_dataset", folder / split, work / f"{split}.stoker"]
        subprocess.run(command, check=True)
    finish = [NormalizeImage(MEAN, STD, np.float32), ToTensor(), ToTorchImage()]
    augmented = {"image": [RandomHorizontalFlip(), *finish]}
    return (
        Loader(work / "train.stoker", BATCH_SIZE, order=OrderOption.RANDOM, seed=seed, pipelines=augmented),
        Loader(work / "test.stoker", BATCH_SIZE, pipelines={"image": finish}),
    )


def torch_loaders(folder: Path) -> tuple[torch.utils.data.DataLoader, torch.utils.data.DataLoader]:
    from torchvision import datasets, transforms

    finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN / 255, STD / 255)])
    train = datasets.ImageFolder(folder / "train", transforms.Compose([transforms.RandomHorizontalFlip(), finish]))
    return (
        torch.utils.data.DataLoader(train, BATCH_SIZE, shuffle=True),
        torch.utils.data.DataLoader(datasets.ImageFolder(folder / "test", finish), BATCH_SIZE),
    )


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def train(training: Iterable, testing: Iterable, steps_per_epoch: int, epochs: int) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = network().to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=epochs * steps_per_epoch)
    for _ in range(epochs):
        for images, labels in training:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimiser.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        hits = [model(images.to(device)).argmax(1).cpu() == labels for images, labels in testing]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--loader", choices=["stoker", "torch"], default="stoker")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    with tempfile.TemporaryDirectory() as work:
        if options.loader == "stoker":
            training, testing = stoker_loaders(options.folder, Path(work), options.seed)
        else:
            training, testing = torch_loaders(options.folder)
        print(f"test accuracy {train(training, testing, len(training), options.epochs):.2%}")


if __name__ == "__main__":
    main()
