"""The settings of `DrawnPolicy` that stand for timm's augmentation policies and for torchvision's AugMix."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..dataset_format.common.errors import UsageError
from ..pipeline.imaging import colours
from ..pipeline.imaging.filters import BICUBIC, BILINEAR
from ..pipeline.imaging.options import EITHER, Fill, interpolation_code
from ..pipeline.transforms import drawn_policy as drawn
from ..pipeline.transforms.drawn_policy import DrawnMove, DrawnPolicy
from .steps import kind_of

_FACTORS = {
    "Brightness": colours.BRIGHTNESS,
    "Color": colours.SATURATION,
    "Contrast": colours.CONTRAST,
    "Sharpness": colours.SHARPNESS,
}
#: timm's magnitudes run from 0 to this, which is a strength of 1.
_TIMM_FULL = 10
#: timm's moves. The gain of a shift is one of the policy's own settings.
_TIMM_MOVES = {
    "AutoContrast": DrawnMove(colours.AUTOCONTRAST),
    "Equalize": DrawnMove(colours.EQUALIZE),
    "Invert": DrawnMove(colours.SOLARIZE),
    "Rotate": DrawnMove(drawn.ROTATE, 0, 30, is_signed=True),
    "ShearX": DrawnMove(drawn.SHEAR_X, 0, 0.3, is_signed=True),
    "ShearY": DrawnMove(drawn.SHEAR_Y, 0, 0.3, is_signed=True),
    "TranslateX": DrawnMove(drawn.SHIFT_X, is_signed=True),
    "TranslateY": DrawnMove(drawn.SHIFT_Y, is_signed=True),
    "TranslateXRel": DrawnMove(drawn.SHIFT_X, is_signed=True, is_relative=True),
    "TranslateYRel": DrawnMove(drawn.SHIFT_Y, is_signed=True, is_relative=True),
    "Posterize": DrawnMove(colours.POSTERIZE, 0, 4, is_whole=True, high=8),
    "PosterizeIncreasing": DrawnMove(colours.POSTERIZE, 4, -4, is_whole=True, low=0),
    "PosterizeOriginal": DrawnMove(colours.POSTERIZE, 4, 4, is_whole=True, high=8),
    "Solarize": DrawnMove(colours.SOLARIZE, 0, 256, is_whole=True, high=256),
    "SolarizeIncreasing": DrawnMove(colours.SOLARIZE, 256, -256, is_whole=True, low=0),
    "SolarizeAdd": DrawnMove(drawn.SOLARIZE_ADD, 0, 110, is_whole=True, high=128),
    "Desaturate": DrawnMove(colours.SATURATION, 0.5, -0.5, low=0),
    "GaussianBlur": DrawnMove(drawn.BLUR, 0.1, 1.9, high=2),
    "GaussianBlurRand": DrawnMove(drawn.RANDOM_BLUR, 0, 2, high=2),
    **{name: DrawnMove(kind, 0.1, 1.8) for name, kind in _FACTORS.items()},
    **{f"{name}Increasing": DrawnMove(kind, 1, 0.9, is_signed=True, low=0.1) for name, kind in _FACTORS.items()},
}
#: torchvision's AugMix has this many magnitudes, of which `severity` says how many are used.
_AUGMIX_BINS = 10


def timm_policy(step: Any) -> DrawnPolicy:
    """The counterpart of timm's `RandAugment`, `AutoAugment` or `AugMixAugment`."""
    kind = kind_of(step)
    options: dict[str, Any] = {}
    sequences = step.policy if kind == "timm.AutoAugment" else [[move] for move in step.ops]
    if kind == "timm.RandAugment":
        options = {"rounds": (step.num_layers, step.num_layers), "weights": step.choice_weights}
    elif kind == "timm.AugMixAugment":
        options = _blending(step.depth, step.width, step.alpha)
    moves = [[_timm_move(move) for move in sequence] for sequence in sequences]
    fills = [move.kwargs["fillcolor"] for sequence in sequences for move in sequence]
    if not fills or any(fill != fills[0] for fill in fills) or isinstance(fills[0], int):
        raise UsageError("its moves must share one fill colour, with a level for each channel")
    return DrawnPolicy(str(kind), moves, fill=fills[0], **options)


def _timm_move(move: Any) -> DrawnMove:
    timm, name = sys.modules["timm.data.auto_augment"], getattr(move, "name", None)
    if kind_of(move) != "timm.AugmentOp" or name not in _TIMM_MOVES:
        raise UsageError(f"there is no counterpart of {move!r}")
    functions = move.aug_fn, move.level_fn
    if functions != (timm.NAME_TO_OP[name], timm.LEVEL_TO_ARG[name]) or move.aug_fn.__module__ != timm.__name__:
        raise UsageError(f"the functions of {name} have been replaced")
    found = _TIMM_MOVES[name]
    if found.kind in (drawn.SHIFT_X, drawn.SHIFT_Y):
        reach = move.hparams.get("translate_pct", 0.45) if found.is_relative else move.hparams["translate_const"]
        found = found._replace(gain=reach)
    return found._replace(
        probability=move.prob,
        strength=move.magnitude / _TIMM_FULL,
        deviation=max(move.magnitude_std, 0) / _TIMM_FULL,
        strongest=(move.magnitude_max or _TIMM_FULL) / _TIMM_FULL,
        interpolation=EITHER if is_either(move.kwargs["resample"]) else _only(move.kwargs["resample"]),
    )


def is_either(interpolation: Any) -> bool:
    """Whether this is timm's random interpolation: a choice between bilinear and bicubic."""
    is_several = isinstance(interpolation, list | tuple)
    return is_several and sorted(map(interpolation_code, interpolation)) == sorted((BILINEAR, BICUBIC))


def _only(interpolation: Any) -> int:
    is_listed = isinstance(interpolation, list | tuple) and len(interpolation) == 1
    return interpolation_code(interpolation[0] if is_listed else interpolation)


def _blending(depth: int, width: int, alpha: float) -> dict[str, Any]:
    if width < 1:
        raise UsageError("it blends no copies")
    return {"rounds": (depth, depth) if depth > 0 else (1, 3), "width": width, "alpha": alpha}


def torchvision_augmix(step: Any, fill: Fill) -> DrawnPolicy:
    """Every move is listed with each of its magnitudes, so that one draw picks both."""
    sequences: list[Sequence[DrawnMove]] = []
    thresholds = torch.linspace(255, 0, _AUGMIX_BINS, device="cpu").tolist()
    for number in range(step.severity):
        share = number / (_AUGMIX_BINS - 1)
        shift = DrawnMove(drawn.SHIFT_X, 0, share / 3, is_signed=True, is_whole=True, is_relative=True)
        moves = [
            DrawnMove(drawn.SHEAR_X, 0, 0.3 * share, is_signed=True),
            DrawnMove(drawn.SHEAR_Y, 0, 0.3 * share, is_signed=True),
            shift,
            shift._replace(kind=drawn.SHIFT_Y),
            DrawnMove(drawn.ROTATE, 0, 30 * share, is_signed=True),
            DrawnMove(colours.POSTERIZE, 4 - round(4 * share)),
            DrawnMove(colours.SOLARIZE, thresholds[number]),
            DrawnMove(colours.AUTOCONTRAST),
            DrawnMove(colours.EQUALIZE),
            *(DrawnMove(kind, 1, 0.9 * share, is_signed=True) for kind in _FACTORS.values() if step.all_ops),
        ]
        sequences += [[move._replace(interpolation=interpolation_code(step.interpolation))] for move in moves]
    return DrawnPolicy("AugMix", sequences, fill=fill, **_blending(step.chain_depth, step.mixture_width, step.alpha))
