"""DeiT's training recipe: a bicubic crop, RandAugment, erasing, and MixUp or CutMix, on a small ViT.

write_dataset imagenet/train train.stoker --shuffle
python examples/deit.py train.stoker
"""

import argparse

import torch
from torchvision.models import VisionTransformer

from stoker import Loader, OrderOption
from stoker import transforms as ops
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=224)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    image = [
        RandomResizedCropRGBImageDecoder(options.size, interpolation="bicubic"),
        ops.RandomHorizontalFlip(),
        ops.RandAugment(num_ops=2, magnitude=9, fill=(124, 116, 104)),
        ops.NormalizeImage(MEAN, STD, scale=255),
        ops.RandomErasing(p=0.25, value="random"),
        # This also turns the output "label" into a probability for each of the file's classes.
        ops.RandomChoice([ops.MixUp(alpha=0.8, label_smoothing=0.1), ops.CutMix(alpha=1.0, label_smoothing=0.1)]),
        ops.ToTorchImage(),
        ops.ToDevice(device),
    ]
    pipelines = {"image": image, "label": [ops.ToDevice(device)]}
    loader = Loader(options.train, options.batch_size, order=OrderOption.RANDOM, pipelines=pipelines, drop_last=True)

    model = VisionTransformer(options.size, 16, 12, 3, 192, 768, num_classes=len(loader.classes)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-4 * options.batch_size / 512, weight_decay=0.05)
    for epoch in range(options.epochs):
        total = 0.0
        for images, targets in loader:
            loss = torch.nn.functional.cross_entropy(model(images), targets)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total / len(loader):.5f}")


if __name__ == "__main__":
    main()
