"""The operations that follow a decoder."""

from .pipeline.transforms.affine import RandomAffine, RandomRotation
from .pipeline.transforms.colour import (
    ColorJitter,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from .pipeline.transforms.compiled_transform import compiled_transform
from .pipeline.transforms.containers import RandomApply, RandomChoice
from .pipeline.transforms.convert import Convert
from .pipeline.transforms.crop import CenterCrop, Pad, RandomCrop, RandomTranslate, RandomVerticalFlip
from .pipeline.transforms.cutout import Cutout
from .pipeline.transforms.erasing import RandomErasing
from .pipeline.transforms.ffcv_colour import RandomBrightness, RandomContrast, RandomSaturation
from .pipeline.transforms.ffcv_mixup import ImageMixup, LabelMixup, MixupToOneHot
from .pipeline.transforms.flip import RandomHorizontalFlip
from .pipeline.transforms.gaussian_blur import GaussianBlur
from .pipeline.transforms.mixing import CutMix, MixUp
from .pipeline.transforms.module_wrapper import ModuleWrapper
from .pipeline.transforms.normalize import NormalizeImage
from .pipeline.transforms.poison import Poison, ReplaceLabel
from .pipeline.transforms.policies import AutoAugment, RandAugment, TrivialAugmentWide
from .pipeline.transforms.python_transform import PythonTransform
from .pipeline.transforms.resize import RandomResizedCrop, Resize
from .pipeline.transforms.squeeze import Squeeze
from .pipeline.transforms.to_device import ToDevice
from .pipeline.transforms.to_tensor import ToTensor
from .pipeline.transforms.to_torch_image import ToTorchImage
from .pipeline.transforms.view import View

__all__ = [
    "AutoAugment",
    "CenterCrop",
    "ColorJitter",
    "Convert",
    "CutMix",
    "Cutout",
    "GaussianBlur",
    "ImageMixup",
    "LabelMixup",
    "MixUp",
    "MixupToOneHot",
    "ModuleWrapper",
    "NormalizeImage",
    "Pad",
    "Poison",
    "PythonTransform",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomBrightness",
    "RandomChoice",
    "RandomContrast",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSaturation",
    "RandomSolarize",
    "RandomTranslate",
    "RandomVerticalFlip",
    "ReplaceLabel",
    "Resize",
    "Squeeze",
    "ToDevice",
    "ToTensor",
    "ToTorchImage",
    "TrivialAugmentWide",
    "View",
    "compiled_transform",
]
