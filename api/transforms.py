"""The operations that follow a decoder."""

from .pipeline.transforms.convert import Convert
from .pipeline.transforms.flip import RandomHorizontalFlip
from .pipeline.transforms.normalize import NormalizeImage
from .pipeline.transforms.squeeze import Squeeze
from .pipeline.transforms.to_device import ToDevice
from .pipeline.transforms.to_tensor import ToTensor
from .pipeline.transforms.to_torch_image import ToTorchImage

__all__ = [
    "Convert",
    "NormalizeImage",
    "RandomHorizontalFlip",
    "Squeeze",
    "ToDevice",
    "ToTensor",
    "ToTorchImage",
]
