"""The compiled counterparts of the steps that need 8-bit pixels: colour changes, blur, warps and policies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..pipeline.imaging.options import Fill, fill_values
from ..pipeline.operation import Operation
from ..pipeline.transforms import affine, colour, policies
from ..pipeline.transforms.channels import ConvertMode
from ..pipeline.transforms.gaussian_blur import GaussianBlur
from .policies import timm_policy, torchvision_augmix
from .steps import MODE_CHANGES, require

#: The steps whose counterpart has the same name and takes these attributes as its arguments.
_SAME_ARGUMENTS: dict[str, tuple[Callable[..., Operation], str]] = {
    "ColorJitter": (colour.ColorJitter, "brightness contrast saturation hue"),
    "RandomGrayscale": (colour.RandomGrayscale, "p"),
    "RandomSolarize": (colour.RandomSolarize, "threshold p"),
    "RandomPosterize": (colour.RandomPosterize, "bits p"),
    "RandomInvert": (colour.RandomInvert, "p"),
    "RandomAutocontrast": (colour.RandomAutocontrast, "p"),
    "RandomEqualize": (colour.RandomEqualize, "p"),
    "RandomAdjustSharpness": (colour.RandomAdjustSharpness, "sharpness_factor p"),
    "GaussianBlur": (GaussianBlur, "kernel_size sigma"),
    "RandomRotation": (affine.RandomRotation, "degrees interpolation expand center fill"),
    "RandomAffine": (affine.RandomAffine, "degrees translate scale shear interpolation fill center"),
    "RandAugment": (policies.RandAugment, "num_ops magnitude num_magnitude_bins interpolation fill"),
    "TrivialAugmentWide": (policies.TrivialAugmentWide, "num_magnitude_bins interpolation fill"),
    "AutoAugment": (policies.AutoAugment, "policy interpolation fill"),
}
_TIMM_POLICIES = ("timm.RandAugment", "timm.AutoAugment", "timm.AugMixAugment")


def pixel_operations(step: Any, kind: str, scale: int, is_pil: bool) -> list[Operation]:
    """The operations that stand for a step. Raises `UsageError` if there are none.

    `scale` turns the step's fill and threshold into pixel levels: it is 255 if the step is given floats from 0 to 1.
    """
    if kind in _SAME_ARGUMENTS:
        counterpart, names = _SAME_ARGUMENTS[kind]
        arguments = {name: getattr(step, name) for name in names.split()}
        if "fill" in arguments:
            arguments["fill"] = _scaled(step.fill, scale)
        if "threshold" in arguments:
            arguments["threshold"] = round(step.threshold * scale, 4)
        return [counterpart(**arguments)]
    if kind == "AugMix":
        return [torchvision_augmix(step, _scaled(step.fill, scale))]
    if kind == "Grayscale":
        require(step.num_output_channels in (1, 3), "it must give 1 or 3 channels")
        return [ConvertMode("L")] if step.num_output_channels == 1 else [ConvertMode("L"), ConvertMode("RGB")]
    require(kind in (*MODE_CHANGES, *_TIMM_POLICIES), "it has no counterpart")
    require(kind == "RGB" or is_pil, "it needs a PIL image")
    return [timm_policy(step) if kind in _TIMM_POLICIES else ConvertMode("L" if kind == "convert('L')" else "RGB")]


def _scaled(fill: Any, scale: int) -> Fill:
    return [round(level * scale) if scale > 1 else level for level in fill_values(fill)]
