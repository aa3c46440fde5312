"""Train a small 3D network to classify videos: `python examples/video_classes.py TRAIN_FOLDER VAL_FOLDER`.

Each folder has a subfolder of videos for each class, as UCF101 and Kinetics do. It needs `pip install "stoker[video]"`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from stoker import Loader, OrderOption
from stoker import transforms as T
from stoker.fields.decoders import CenterCropRGBImageDecoder, ClipDecoder, RandomResizedCropRGBImageDecoder
from stoker.tools.write_dataset import main as write_dataset

SIZE, FRAMES, STRIDE = 32, 4, 2


def convert(folder, file, *flags):
    """The same as `write_dataset FOLDER FILE --codec tiled-jpeg --max-resolution 128` in a shell."""
    if write_dataset([str(folder), str(file), "--codec", "tiled-jpeg", "--max-resolution", "128", *flags]):
        sys.exit(1)
    return file


def network(num_classes):
    first = [nn.Conv3d(3, 16, 3, (1, 2, 2), 1), nn.BatchNorm3d(16), nn.ReLU()]
    second = [nn.Conv3d(16, 32, 3, 2, 1), nn.BatchNorm3d(32), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, num_classes))


def main(train_folder, val_folder, work, epochs=30):
    train_file = convert(train_folder, work / "train.stoker")
    val_file = convert(val_folder, work / "val.stoker", "--classes-from", str(train_file))

    # All frames of a clip get the same crop and colours. There is no flip, which would turn "left" into "right".
    finish = [T.NormalizeImage(115, 57), T.ToTensor(), T.ToTorchImage()]
    random_clip = ClipDecoder(RandomResizedCropRGBImageDecoder(SIZE, scale=(0.6, 1)), FRAMES, stride=STRIDE)
    pipelines = {"video": [random_clip, T.ColorJitter(0.2, 0.2), *finish]}
    train = Loader(train_file, 8, order=OrderOption.RANDOM, drop_last=False, seed=0, pipelines=pipelines)
    three_clips = ClipDecoder(CenterCropRGBImageDecoder(SIZE, 1), FRAMES, stride=STRIDE, start="center", num_clips=3)
    val = Loader(val_file, 8, drop_last=False, pipelines={"video": [three_clips, *finish]})

    torch.manual_seed(0)
    model = network(len(train.classes))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(epochs):
        for clips, labels in train:  # (B, C, T, H, W)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(clips), labels.flatten()).backward()
            optimizer.step()

    model.eval()
    right = []
    with torch.no_grad():
        for clips, labels in val:  # (B, 3, C, T, H, W)
            scores = model(clips.flatten(0, 1)).softmax(1).unflatten(0, (-1, 3)).mean(1)
            right += (scores.argmax(1) == labels.flatten()).tolist()
    print(f"{sum(right)} of {len(right)} videos are classified rightly")
    return sum(right) / len(right)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as work:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(work))
