"""Fine-tune DETR on a dataset in COCO's format: `python examples/detr.py instances.json IMAGES`.

It needs `pip install "stoker[coco,transformers]" scipy timm`, and downloads facebook/detr-resnet-50.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import DetrForObjectDetection

from stoker import Dataset, Loader, PipelineSpec
from stoker import transforms as T
from stoker.fields import decoders as D
from stoker.tools.write_dataset import main as write_dataset

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def make_loader(path, min_size, max_size, batch_size=2, flip=0.5, order="random"):
    augment = [D.ShortestSideRGBImageDecoder(min_size, max_size), T.RandomHorizontalFlip(flip)]
    pipelines = {
        "image": [*augment, T.NormalizeImage(MEAN, STD), T.ToTensor(), T.ToTorchImage()],
        "boxes": [D.BoxDecoder(), T.ToTensor()],
        "labels": PipelineSpec("boxes", D.BoxLabelDecoder(min_size=0), [T.ToTensor()]),
        "is_crowd": PipelineSpec("boxes", D.BoxAttributeDecoder("iscrowd", min_size=0), [T.ToTensor()]),
        "pixel_mask": [D.PixelMaskDecoder(), T.ToTensor()],
    }
    unused = dict.fromkeys(Dataset(path).fields)  # A pipeline of None leaves out a field, such as the instance masks.
    return Loader(path, batch_size, order=order, seed=0, pipelines=unused | pipelines)


def model_inputs(batch):
    """As DETR's own processor does, leave out crowds, and give centres and sizes as fractions of the padded image."""
    images, boxes, labels, is_crowd, pixel_mask = batch
    corners = boxes.unflatten(2, (2, 2)) / torch.tensor([images.shape[3], images.shape[2]])
    boxes = torch.cat([corners.mean(2), corners[:, :, 1] - corners[:, :, 0]], dim=2)
    kept = (labels >= 0) & ~is_crowd
    targets = [{"class_labels": n[k], "boxes": b[k]} for n, b, k in zip(labels, boxes, kept, strict=True)]
    return {"pixel_values": images, "pixel_mask": pixel_mask, "labels": targets}


def main(annotations, images, work, epochs=2, min_size=range(480, 801, 32), max_size=1333):
    path = work / "detr.stoker"
    if write_dataset([annotations, path, "--root", images, "--codec", "tiled"]):
        sys.exit(1)
    loader = make_loader(path, min_size, max_size)

    # Labels are COCO's category ids, as in the pretrained model. With other classes, its last layer starts anew.
    names = dict(enumerate(Dataset(path).classes))
    model = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", id2label=names, ignore_mismatched_sizes=True
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, weight_decay=1e-4)
    losses = []
    for epoch in range(epochs):
        for batch in loader:
            loss = model(**model_inputs(batch)).loss
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as work:
        main(sys.argv[1], sys.argv[2], Path(work))
