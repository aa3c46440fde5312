"""An ImageNet-style loop: ResNet-18 from torchvision, with progressive resizing.

write_dataset imagenet/train train.stoker --codec tiled --shuffle
write_dataset imagenet/val val.stoker --codec tiled --classes-from train.stoker
python examples/imagenet.py train.stoker val.stoker
"""

import argparse

import numpy as np
import torch
from torchvision.models import resnet18

from stoker import Loader, OrderOption
from stoker.fields.decoders import CenterCropRGBImageDecoder, IntDecoder, RandomResizedCropRGBImageDecoder
from stoker.pipeline import Operation
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, Squeeze, ToDevice, ToTensor, ToTorchImage

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pipelines(start: list[Operation], device: str) -> dict[str, list[Operation]]:
    """Normalising after `ToDevice` means that only uint8 crosses the bus."""
    normalize = NormalizeImage(MEAN, STD, np.float32, scale=255)
    return {
        "image": [*start, ToTensor(), ToDevice(device), ToTorchImage(), normalize],
        "label": [IntDecoder(), Squeeze(), ToDevice(device)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=224)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    crop = RandomResizedCropRGBImageDecoder(options.size)
    augmented = pipelines([crop, RandomHorizontalFlip()], device)
    training = Loader(options.train, options.batch_size, order=OrderOption.RANDOM, pipelines=augmented, drop_last=True)
    centred = pipelines([CenterCropRGBImageDecoder(options.size, 224 / 256)], device)
    validation = Loader(options.val, options.batch_size, pipelines=centred)

    model = resnet18(num_classes=len(training.classes)).to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, options.epochs * len(training))
    for epoch in range(options.epochs):
        crop.output_size = options.size if epoch >= options.epochs * 3 // 4 else options.size * 5 // 7
        model.train()
        for images, labels in training:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in validation])
        print(f"epoch {epoch}: size {crop.output_size}, loss {loss.item():.3f}, top-1 {hits.float().mean():.1%}")


if __name__ == "__main__":
    main()
