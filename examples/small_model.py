"""The model and the pipelines that the trainer examples share."""

import torch

from stoker.fields.decoders import RandomResizedCropRGBImageDecoder
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToDevice, ToTensor, ToTorchImage

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def pipelines(device="cpu"):
    augment = [RandomResizedCropRGBImageDecoder((32, 32)), RandomHorizontalFlip()]
    return {"image": [*augment, ToTensor(), ToTorchImage(), ToDevice(device), NormalizeImage(MEAN, STD)]}


def small_model(num_classes):
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes)
    )
