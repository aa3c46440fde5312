"""Small datasets in the formats of COCO, YOLO and Pascal VOC."""

import io
import json

import numpy as np
from PIL import Image

from support.sources import pixels, png, put

HEIGHT, WIDTH = 20, 40
TRIANGLE = [4.1, 2.3, 30.5, 3.7, 12.9, 17.2]


def photo(number=0):
    return png(number, HEIGHT, WIDTH)


def turned_photo(orientation):
    """A JPEG whose pixels are saved at HEIGHT by WIDTH, and that its EXIF data turns."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels(0, HEIGHT, WIDTH)).save(file, "JPEG", exif=exif)
    return file.getvalue()


def coco_image(number, **changes):
    return {"id": number, "file_name": f"{number}.png", "height": HEIGHT, "width": WIDTH} | changes


def coco_object(number=1, **changes):
    return {"id": number, "image_id": 1, "category_id": 3, "bbox": [4, 2, 10, 6], "area": 55, "iscrowd": 0} | changes


def coco(annotations=None, images=None, **changes):
    """By default, the images 1.png and 2.png, of which the first has one box."""
    return {
        "images": [coco_image(1), coco_image(2)] if images is None else images,
        "annotations": [coco_object()] if annotations is None else annotations,
        "categories": [{"id": 1, "name": "cat"}, {"id": 3, "name": "dog"}],
    } | changes


def put_coco(folder, document, name="a.json", files=None):
    put(folder, {"1.png": photo(1), "2.png": photo(2), name: json.dumps(document).encode()} | (files or {}))
    return folder / name


def voc_xml(*objects, size=(HEIGHT, WIDTH), database="Unknown"):
    """Each object is a name, its four corners, and optionally more tags."""
    text = f"<annotation>\n<source><database>{database}</database></source>\n"
    text += f"<size><width>{size[1]}</width><height>{size[0]}</height></size>\n"
    for name, corners, *tags in objects:
        box = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
        text += f"<object><name>{name}</name>{''.join(tags)}<bndbox>{box}</bndbox></object>\n"
    return f"{text}</annotation>\n".encode()


def values_of(result, field):
    """One field of each sample of a conversion."""
    dataset = result.dataset
    return [sample[list(dataset.fields).index(field)] for sample in dataset]


def boxes_of(result, part="boxes"):
    return [np.round(boxes[part].astype(float), 3).tolist() for boxes in values_of(result, "boxes")]
