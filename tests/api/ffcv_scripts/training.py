"""A training script for FFCV, which knows nothing of Stoker: `training.py FOLDER` saves all that it saw there."""

import sys
from pathlib import Path

import extensions as own
import numpy as np
import torch
from ffcv import transforms
from ffcv.fields import FloatField, IntField, JSONField, RGBImageField
from ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    IntDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from ffcv.loader import Loader, OrderOption
from ffcv.pipeline import PipelineSpec
from ffcv.writer import DatasetWriter

SIDE, COUNT, BATCH, DRAWS = 80, 42, 8, 1500
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE]
MEAN, STD = np.array([120.0, 110.0, 100.0]), np.array([60.0, 55.0, 50.0])


def image_of(index):
    return np.stack([40 + 2 * COLUMNS, 40 + 2 * ROWS, 0 * ROWS + 60 + 30 * (index % 3) + index], axis=2).astype("u1")


def write(folder):
    plain = {"image": RGBImageField(), "jpeg": RGBImageField("jpg"), "label": IntField(), "weight": FloatField()}
    rows = [(image_of(i), image_of(i), i % 3, i / 7) for i in range(COUNT)]
    DatasetWriter(str(folder / "plain.beton"), {**plain, "notes": JSONField()}, num_workers=2).from_indexed_dataset(
        [(*row, {"id": i}) for i, row in enumerate(rows)], chunksize=5
    )
    custom = {
        "points": own.PointsField(2),
        "word": own.WordField(6),
        "short": own.ShortField(),
        "name": own.NameField(),
        "pair": own.PairField(),
    }
    rows = [
        (*row, np.full((1 + i % 4, 2), i, "f4"), f"w{i}", -i, f"name {i:02}", complex(i, -i))
        for i, row in enumerate(rows)
    ]
    DatasetWriter(str(folder / "custom.beton"), plain | custom, num_workers=2).from_indexed_dataset(rows)
    return {name: type(field) for name, field in custom.items()}


def image(*operations, decoder=None, field="image"):
    return PipelineSpec(field, decoder or SimpleRGBImageDecoder(), [*operations])


def epoch(loader):
    """Each output over one epoch. The copies are for FFCV, which reuses its buffers."""
    batches = [[np.asarray(output).copy() for output in batch] for batch in loader]
    return dict(zip(loader.pipeline_specs, map(np.concatenate, zip(*batches, strict=True)), strict=True))


def fixed_results(path, custom_fields):
    t = transforms
    pipelines = {
        "label": [IntDecoder(), t.ReplaceLabel([5, 2], 9), t.ToTensor(), t.Squeeze()],
        "flipped": image(t.RandomHorizontalFlip(1.0), t.ToTensor(), t.ToTorchImage(channels_last=False)),
        "normalized": image(t.NormalizeImage(MEAN, STD, np.float32), t.ToTensor(), t.ToTorchImage()),
        "halves": image(t.NormalizeImage(MEAN, STD, np.float16), t.View(np.float16)),
        "poisoned": image(t.Poison(image_of(7)[::-1], (ROWS + COLUMNS) / 170, [3, 30], (50, 180))),
        "pooled": image(t.ToTensor(), t.ToTorchImage(), t.Convert(torch.float32), torch.nn.MaxPool2d(2)),
        "centre": image(decoder=CenterCropRGBImageDecoder((40, 40), 0.5)),
        "shrunk": image(decoder=CenterCropRGBImageDecoder((35, 35), 0.875)),
        "indexed": image(own.AddIndex(), t.ToTensor(), own.HalveTensor()),
        "own_flip": image(own.AlwaysVerticalFlip()),
        "corner": image(decoder=own.TopLeftDecoder(24)),
        "upside_down": image(decoder=own.UpsideDownDecoder()),
        "upside_down_jpeg": image(decoder=own.UpsideDownDecoder(), field="jpeg"),
        "negative": image(decoder=own.NegativeDecoder()),
    }
    return epoch(Loader(path, BATCH, num_workers=1, pipelines=pipelines, custom_fields=custom_fields))


def random_results(path):
    """One number for each draw, from many draws on one image."""
    t, original = transforms, image_of(0).astype(float)
    pipelines = {
        **dict.fromkeys(["image", "jpeg", "weight", "notes"]),
        "label": [IntDecoder(), t.LabelMixup(0.5, False)],
        "flip": image(t.RandomHorizontalFlip(0.3)),
        "translate": image(t.RandomTranslate(3, (1, 2, 3))),
        "cutout": image(t.Cutout(70, (1, 2, 3))),
        "brightness": image(t.RandomBrightness(0.3, 0.7)),
        "contrast": image(t.RandomContrast(0.3, 0.7)),
        "saturation": image(t.RandomSaturation(0.3, 0.7)),
        "decoder_crop": image(decoder=RandomResizedCropRGBImageDecoder((16, 16))),
        "crop": image(t.RandomResizedCrop((0.08, 1.0), (0.75, 4 / 3), 16)),
        "blackout": image(own.RandomBlackout()),
    }
    seen = epoch(Loader(path, DRAWS, num_workers=1, indices=[0] * DRAWS, pipelines=pipelines))
    results = {"mixup_share": seen["label"][:, 2], "blackout": seen["blackout"][:, 0, 0, 0]}
    results["flip"] = seen["flip"][:, 0, 0, 0]
    results["translate_x"], results["translate_y"] = seen["translate"][:, 40, 40, :2].T
    results["translate_fill"] = (seen["translate"] == (1, 2, 3)).all(axis=3).sum(axis=(1, 2))
    corners = (seen["cutout"] == (1, 2, 3)).all(axis=3).reshape(DRAWS, -1).argmax(axis=1)
    results["cutout_y"], results["cutout_x"] = np.divmod(corners, SIDE)
    for name in ("brightness", "contrast", "saturation"):
        results[name] = seen[name][..., 0].std(axis=(1, 2)) / original[..., 0].std()
    for name in ("decoder_crop", "crop"):
        results[f"{name}_x"], results[f"{name}_y"] = seen[name][..., :2].mean(axis=(1, 2)).T
        results[f"{name}_width"], results[f"{name}_height"] = seen[name][..., :2].std(axis=(1, 2)).T
    return {f"random_{name}": values for name, values in results.items()}


def train(path, custom_fields):
    """The loss at each step, on images and on a custom field, and the labels of a shuffled epoch."""
    t = transforms
    pipelines = {
        **dict.fromkeys(["jpeg", "weight", "word", "short", "name", "pair"]),
        "image": [SimpleRGBImageDecoder(), own.AddIndex(), t.ToTensor(), t.ToTorchImage(), t.Convert(torch.float32)],
        "label": [IntDecoder(), t.ToTensor(), t.Squeeze(), t.ToDevice(torch.device("cpu"))],
    }
    loader = Loader(path, BATCH, num_workers=1, pipelines=pipelines, custom_fields=custom_fields)
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 3)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        for images, labels, points in loader:
            features = torch.cat([images.mean(dim=(2, 3)) / 100, points.mean(dim=1) / 40], dim=1)
            loss = torch.nn.functional.cross_entropy(model(features), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    only_shorts = dict.fromkeys(set(loader.reader.field_names) - {"short"})
    shuffled = Loader(path, 7, 1, order=OrderOption.RANDOM, pipelines=only_shorts, custom_fields=custom_fields)
    return {"losses": np.array(losses), "sorted_shuffle": np.sort(epoch(shuffled)["short"], axis=0)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    classes, custom_path = write(folder), str(folder / "custom.beton")
    results = fixed_results(custom_path, classes) | train(custom_path, classes)
    np.savez(folder / "results.npz", **results, **random_results(str(folder / "plain.beton")))
