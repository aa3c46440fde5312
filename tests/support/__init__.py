"""Generated data and shortcuts that many tests use."""

import io

import numpy as np
from PIL import Image

from stoker import DatasetWriter, Loader
from stoker.fields import ImageField, IntField

MEAN, STD = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])


def picture(height, width, seed=0, channels=3):
    """A photo-like HWC image: smooth colour, with finer detail in brightness."""
    rng = np.random.default_rng(seed)

    def noise(cell):
        coarse = rng.integers(0, 256, (height // cell + 2, width // cell + 2), np.uint8)
        return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC), np.float32)

    detail = 0.25 * noise(3) + 0.25 * noise(9)
    return np.stack([0.5 * noise(24) + detail for _ in range(channels)], axis=-1).astype(np.uint8)


def encode(pixels, file_format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, file_format, **options)
    return file.getvalue()


def write(path, fields, samples, **options):
    DatasetWriter(path, fields, **{"num_workers": 1, "progress": False, **options}).from_iterable(samples)
    return path


def write_images(path, images, **field_options):
    """A file with the fields `image` and `label`, in which each sample's label is its index."""
    fields = {"image": ImageField(**field_options), "label": IntField()}
    return write(path, fields, [(image, index) for index, image in enumerate(images)])


def load(path, operations, field="image", **options):
    """One epoch of the file's first output, as one array."""
    loader = Loader(path, **{"seed": 0, "pipelines": {field: operations}, **options})
    return np.concatenate([np.asarray(batch[0]) for batch in loader])
