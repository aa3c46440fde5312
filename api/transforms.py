"""The operations that follow a decoder."""

from .pipeline.transforms.compiled_transform import compiled_transform
from .pipeline.transforms.convert import Convert
from .pipeline.transforms.cutout import Cutout
from .pipeline.transforms.ffcv_mixup import ImageMixup, LabelMixup, MixupToOneHot
from .pipeline.transforms.flip import RandomHorizontalFlip
from .pipeline.transforms.module_wrapper import ModuleWrapper
from .pipeline.transforms.normalize import NormalizeImage
from .pipeline.transforms.poison import Poison, ReplaceLabel
from .pipeline.transforms.python_transform import PythonTransform
from .pipeline.transforms.squeeze import Squeeze
from .pipeline.transforms.to_device import ToDevice
from .pipeline.transforms.to_tensor import ToTensor
from .pipeline.transforms.to_torch_image import ToTorchImage
from .pipeline.transforms.view import View

__all__ = [
    "Convert",
    "Cutout",
    "ImageMixup",
    "LabelMixup",
    "MixupToOneHot",
    "ModuleWrapper",
    "NormalizeImage",
    "Poison",
    "PythonTransform",
    "RandomHorizontalFlip",
    "ReplaceLabel",
    "Squeeze",
    "ToDevice",
    "ToTensor",
    "ToTorchImage",
    "View",
    "compiled_transform",
]
