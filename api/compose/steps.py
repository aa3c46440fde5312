"""Recognising the steps of a transform, and taking containers and presets apart into one list of steps."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np
import torch

from ..dataset_format.common.errors import UsageError

_LIBRARIES = ("torchvision.transforms", "timm.data", "torch.nn")
#: A subclass may define these without changing what its step does.
_HARMLESS = {"__init__", "__repr__", "__str__", "extra_repr", "__dict__", "__weakref__", "__annotate_func__"}


def _rgb_by_statements(image: Any) -> Any:
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


#: Functions that recipes often contain. Another function is one of them if it has the same instructions.
_KNOWN_FUNCTIONS: list[tuple[str, Callable[[Any], Any]]] = [
    ("Identity", lambda image: image),
    ("convert('RGB')", lambda image: image.convert("RGB")),
    ("convert('RGB')", lambda image: image.convert("RGB") if image.mode != "RGB" else image),
    ("convert('RGB')", _rgb_by_statements),
    ("convert('L')", lambda image: image.convert("L")),
]

TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage", "timm.MaybeToTensor", "timm.MaybePILToTensor", "timm.ToTensor")
CONVERSIONS = (*TO_TENSOR, "ToPureTensor", "ToPILImage", "ToDtype", "ConvertImageDtype", "Normalize")
MODE_CHANGES = ("Grayscale", "RGB", "convert('RGB')", "convert('L')")
FLIPS = ("RandomHorizontalFlip", "RandomVerticalFlip")
RANDOM_RESIZED_CROPS = ("RandomResizedCrop", "timm.RandomResizedCropAndInterpolation")
CHOICES = ("RandomApply", "RandomChoice", "RandomOrder")
_CONTAINERS = ("Compose", *CHOICES)
#: The steps that leave every pixel in its place.
_IN_PLACE = (
    *(*CONVERSIONS, *MODE_CHANGES, "Identity", "ColorJitter", "GaussianBlur", "GaussianNoise", "JPEG"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomChannelPermutation", "RandomEqualize", "RandomErasing"),
    *("RandomGrayscale", "RandomInvert", "RandomPhotometricDistort", "RandomPosterize", "RandomSolarize"),
)
_NEED_TENSORS = ("Normalize", "ConvertImageDtype", "ToPILImage")


def kind_of(step: Any) -> str | None:
    """The name of the library class whose work the step does, such as "Resize" or "timm.RandAugment".

    It is None for anything else, and for a step whose behaviour a subclass, an attribute or a hook may have changed.
    """
    if inspect.isfunction(step):
        own_code = _instructions(step.__code__)
        return next((name for name, known in _KNOWN_FUNCTIONS if _instructions(known.__code__) == own_code), None)
    library = [kind for kind in type(step).__mro__ if kind.__module__.startswith(_LIBRARIES)]
    if not library or getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None):
        return None
    own = [vars(kind) for kind in type(step).__mro__[:-1] if kind not in library]
    for members in (*own, vars(step)):
        if any(callable(getattr(library[0], name, None)) for name in members.keys() - _HARMLESS - {"__class__"}):
            return None
    if any("__call__" in members for members in own):
        return None
    name, module = library[0].__name__, library[0].__module__
    if name == "Lambda" and getattr(step, "types", (object,)) == (object,):
        return kind_of(step.lambd) if inspect.isfunction(step.lambd) else None
    if module.startswith("torch.nn"):
        return name if name in ("Sequential", "Identity") else None
    return f"timm.{name}" if module.startswith("timm") else name


def _instructions(code: CodeType) -> list[Any]:
    """A function's bytecode, without the names of its variables."""
    found = [(each.opname, None if "FAST" in each.opname else each.argval) for each in dis.get_instructions(code)]
    return [code.co_argcount, *found]


def _wrapped(step: Any) -> Any:
    """The transform inside an object whose `__call__` is only `return self.transforms(image)`, or None.

    The presets of torchvision's reference scripts are such objects. The attribute may have any name.
    """
    call = inspect.getattr_static(type(step), "__call__", None)
    if not inspect.isfunction(call) or len(names := call.__code__.co_names) != 1:
        return None
    forwarding = (lambda self, image: self.transforms(image)).__code__.replace(co_names=names)
    return getattr(step, names[0], None) if _instructions(call.__code__) == _instructions(forwarding) else None


def keeps_geometry(step: Any) -> bool:
    """Whether a step is known to leave every pixel in its place, or has an attribute that says so."""
    kind = kind_of(step)
    if kind in _IN_PLACE or getattr(step, "keeps_geometry", False) is True:
        return True
    return kind in _CONTAINERS and all(map(keeps_geometry, step.transforms))


def kinds_within(step: Any) -> list[str | None]:
    """The kind of a step, and those of the steps that it holds."""
    kind = kind_of(step)
    return (
        [kind, *(inner for child in step.transforms for inner in kinds_within(child))]
        if kind in _CONTAINERS
        else [kind]
    )


def is_v2(step: Any) -> bool:
    return any(kind.__module__.startswith("torchvision.transforms.v2") for kind in type(step).__mro__)


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def size_of(step: Any) -> tuple[int, int]:
    """The (height, width) of a crop."""
    sides = np.ravel(step.size).tolist()
    return sides[0], sides[-1]


def may_resize(step: Any) -> bool:
    kind = kind_of(step)
    return kind is None or "Crop" in kind or "Resize" in kind or kind in CHOICES


def require(condition: bool, reason: str) -> None:
    """Refuse to compile a step unless the condition holds. The translator then runs the step as Python."""
    if not condition:
        raise UsageError(reason)


def flattened(step: Any) -> list[Any]:
    """The steps that a transform makes one after the other."""
    kind = kind_of(step)
    if kind in ("Compose", "Sequential"):
        return [inner for child in (step.transforms if kind == "Compose" else step) for inner in flattened(child)]
    if kind in ("ImageClassification", "SemanticSegmentation", "ObjectDetection"):
        return _preset_steps(step)
    if kind is None and not keeps_geometry(step) and (inner := _wrapped(step)) is not None:
        return flattened(inner)
    return [] if kind == "Identity" else [step]


def _preset_steps(preset: Any) -> list[Any]:
    """What `weights.transforms()` does, as the steps of a `Compose`."""
    transforms, steps = sys.modules["torchvision.transforms"], []
    if getattr(preset, "resize_size", None) is not None:
        steps.append(transforms.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias))
    if hasattr(preset, "crop_size"):
        steps.append(transforms.CenterCrop(preset.crop_size))
    steps += [AsTensor(), transforms.ConvertImageDtype(torch.float32)]
    return [*steps, transforms.Normalize(preset.mean, preset.std)] if hasattr(preset, "mean") else steps


class AsTensor:
    """The step of a preset that turns a PIL image into a uint8 tensor, and leaves a tensor as it is."""

    def __call__(self, image: Any) -> Any:
        convert = sys.modules["torchvision.transforms.functional"].pil_to_tensor
        return image if isinstance(image, torch.Tensor) else convert(image)


def expects_tensors(steps: list[Any]) -> bool:
    """Whether the steps were written for uint8 tensors, as from `decode_image`, since they would fail on PIL images."""
    for step in steps:
        kind = kind_of(step)
        if kind is None or kind in TO_TENSOR or kind in _NEED_TENSORS:
            return kind in _NEED_TENSORS
    return any(kind_of(step) == "ToDtype" for step in steps)
