"""Ways to decode, crop and resize one image, for the loaders that run the user's Python."""

from __future__ import annotations

import importlib.util
import io
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..workload import CENTRE_RATIO

Pixels = NDArray[np.uint8]


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def of(self, pixels: Any) -> Any:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def reduction(self, side: int) -> int:
        """The largest of JPEG's scaled decodings that leaves the box at least `side` pixels across."""
        return next((factor for factor in (8, 4, 2) if min(self.width, self.height) >= side * factor), 1)

    def reduced(self, factor: int) -> Box:
        return Box(*(value // factor for value in self))


#: Takes a file's bytes or raw pixels, the box and the output's side.
CropDecoder = Callable[[Any, Box, int], Pixels]


def random_box(width: int, height: int) -> Box:
    """The distribution of torchvision's `RandomResizedCrop`."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1.0)
        aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return Box(random.randint(0, width - across), random.randint(0, height - down), across, down)
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return Box((width - across) // 2, (height - down) // 2, across, down)


def plain_box(width: int, height: int, side: int) -> Box:
    return Box(random.randint(0, width - side), random.randint(0, height - side), side, side)


def centre_box(width: int, height: int) -> Box:
    side = max(1, int(min(width, height) * CENTRE_RATIO))
    return Box((width - side) // 2, (height - side) // 2, side, side)


def _reduction(stored: bytes, box: Box, side: int) -> int:
    """Only a JPEG can be decoded at a smaller size."""
    return box.reduction(side) if stored.startswith(b"\xff\xd8") else 1


def _pillow(stored: Any, box: Box, side: int) -> Pixels:
    if isinstance(stored, bytes):
        image: Image.Image = Image.open(io.BytesIO(stored))
        if (factor := _reduction(stored, box, side)) > 1:
            image.draft("RGB", (image.width // factor, image.height // factor))
            box = box.reduced(factor)
    else:
        image = Image.fromarray(stored)
    corners = (box.left, box.top, box.left + box.width, box.top + box.height)
    image = image.resize((side, side), Image.Resampling.BILINEAR, corners)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _torchvision(stored: Any, box: Box, side: int) -> Pixels:
    import torch
    from torchvision.io import ImageReadMode, decode_image
    from torchvision.transforms.v2.functional import resized_crop

    if isinstance(stored, bytes):
        image = decode_image(torch.frombuffer(bytearray(stored), dtype=torch.uint8), ImageReadMode.RGB)
    else:
        image = torch.from_numpy(stored).permute(2, 0, 1)
    return np.asarray(resized_crop(image, box.top, box.left, box.height, box.width, [side, side]).permute(1, 2, 0))


def _opencv(stored: Any, box: Box, side: int) -> Pixels:
    """As albumentations resizes: bilinear, with no antialiasing."""
    import cv2

    if isinstance(stored, bytes):
        factor = _reduction(stored, box, side)
        scaling = getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}", 0)  # The bits that choose the scale alone.
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | scaling
        stored, box = cv2.imdecode(np.frombuffer(stored, np.uint8), flags), box.reduced(factor)
    return np.asarray(cv2.resize(box.of(stored), (side, side), interpolation=cv2.INTER_LINEAR))


def _ffmpeg(stored: bytes, box: Box, side: int) -> Pixels:
    import spdl.io

    crop = f"crop={box.width}:{box.height}:{box.left}:{box.top}"
    filters = f"{crop},scale={side}:{side}:flags=bilinear,format=pix_fmts=rgb24"
    return np.asarray(spdl.io.to_numpy(spdl.io.load_image(stored, filter_desc=filters)))


def installed_decoders() -> list[str]:
    """The general-purpose decoders here, the fastest first. Pillow comes with Stoker."""
    modules = {"opencv": "cv2", "torchvision": "torchvision", "pillow": "PIL"}
    return [name for name, module in modules.items() if importlib.util.find_spec(module)]


def crop_decoder(name: str) -> CropDecoder:
    """The decoder, with its library's own threads off: the loader's workers already fill the cores."""
    import torch

    torch.set_num_threads(1)
    if name == "opencv":
        import cv2

        cv2.setNumThreads(0)
    return {"opencv": _opencv, "torchvision": _torchvision, "pillow": _pillow, "ffmpeg": _ffmpeg}[name]
