"""The operations that follow a decoder."""

from .compose.convert import from_torchvision
from .pipeline.branching import RandomApply, RandomChoice
from .pipeline.transforms.affine import RandomAffine, RandomRotation
from .pipeline.transforms.colour import (
    ColorJitter,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomBrightness,
    RandomContrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSaturation,
    RandomSolarize,
)
from .pipeline.transforms.compiled_transform import compiled_transform
from .pipeline.transforms.crop import CenterCrop, Pad, RandomCrop, RandomTranslate, RandomVerticalFlip
from .pipeline.transforms.erasing import Cutout, RandomErasing
from .pipeline.transforms.ffcv_mixup import ImageMixup, LabelMixup, MixupToOneHot
from .pipeline.transforms.flip import RandomHorizontalFlip
from .pipeline.transforms.gaussian_blur import GaussianBlur
from .pipeline.transforms.mixing import CutMix, MixUp
from .pipeline.transforms.module_wrapper import ModuleWrapper
from .pipeline.transforms.mosaic import Mosaic
from .pipeline.transforms.normalize import Convert, NormalizeImage
from .pipeline.transforms.poison import Poison, ReplaceLabel
from .pipeline.transforms.policies import AutoAugment, RandAugment, TrivialAugmentWide
from .pipeline.transforms.python_transform import PythonTransform
from .pipeline.transforms.reframing import FixedSizeCrop, RandomIoUCrop, RandomZoomOut, ScaleJitter
from .pipeline.transforms.resize import RandomResizedCrop, Resize
from .pipeline.transforms.tensors import Squeeze, ToDevice, ToTensor, ToTorchImage, View

__all__ = [
    "AutoAugment",
    "CenterCrop",
    "ColorJitter",
    "Convert",
    "CutMix",
    "Cutout",
    "FixedSizeCrop",
    "GaussianBlur",
    "ImageMixup",
    "LabelMixup",
    "MixUp",
    "MixupToOneHot",
    "ModuleWrapper",
    "Mosaic",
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
    "RandomIoUCrop",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSaturation",
    "RandomSolarize",
    "RandomTranslate",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "ReplaceLabel",
    "Resize",
    "ScaleJitter",
    "Squeeze",
    "ToDevice",
    "ToTensor",
    "ToTorchImage",
    "TrivialAugmentWide",
    "View",
    "compiled_transform",
    "from_torchvision",
]
