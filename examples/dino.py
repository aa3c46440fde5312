"""DINO's multi-crop recipe: two large and eight small views of each image, and a student that follows a teacher.

write_dataset imagenet/train train.stoker --shuffle
python examples/dino.py train.stoker
"""

import argparse
import copy

import torch
from torchvision.models import resnet18

from stoker import Loader, OrderOption, PipelineSpec
from stoker import transforms as ops
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def view(size: int, scale: tuple[float, float], blur: float, solarize: float = 0.0) -> PipelineSpec:
    steps = [
        ops.RandomHorizontalFlip(),
        ops.RandomApply([ops.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
        ops.RandomGrayscale(p=0.2),
        ops.RandomApply([ops.GaussianBlur(13, sigma=(0.1, 2.0))], p=blur),
        ops.RandomSolarize(128, p=solarize),
        ops.ToDevice(DEVICE),
        ops.ToTorchImage(),
        ops.NormalizeImage(MEAN, STD, scale=255),
    ]
    return PipelineSpec("image", RandomResizedCropRGBImageDecoder(size, scale, interpolation="bicubic"), steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--sizes", type=int, nargs=2, default=(224, 96))
    options = parser.parse_args()

    large, small = options.sizes
    views = [view(large, (0.4, 1), blur=1), view(large, (0.4, 1), blur=0.1, solarize=0.2)]
    views += [view(small, (0.05, 0.4), blur=0.5)] * 8  # Each output draws for itself, even from one spec.
    pipelines = {"image": None, "label": None} | {f"view {number}": spec for number, spec in enumerate(views)}
    loader = Loader(options.train, options.batch_size, order=OrderOption.RANDOM, pipelines=pipelines, drop_last=True)

    student = resnet18(num_classes=4096).to(DEVICE)
    teacher, centre = copy.deepcopy(student).requires_grad_(False), torch.zeros(4096, device=DEVICE)
    optimiser = torch.optim.AdamW(student.parameters(), 5e-4, weight_decay=0.04)
    for epoch in range(options.epochs):
        for crops in loader:
            taught = torch.stack([teacher(crop) for crop in crops[:2]])
            targets, guesses = ((taught - centre) / 0.04).softmax(-1), [student(crop) / 0.1 for crop in crops]
            pairs = [(guess, targets[t]) for t in range(2) for s, guess in enumerate(guesses) if s != t]
            loss = sum(torch.nn.functional.cross_entropy(*pair) for pair in pairs) / len(pairs)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            centre.lerp_(taught.mean((0, 1)), 0.1)
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.004)
        print(f"epoch {epoch}: loss {loss.item():.3f} from views of {[crop.shape[-1] for crop in crops]}")


if __name__ == "__main__":
    main()
