"""`RandAugment`, `TrivialAugmentWide` and `AutoAugment`, with torchvision's moves and magnitudes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...dataset_format.arguments import one_of, whole_number
from ..imaging.options import Fill
from .learned_policies import LEARNED_POLICIES
from .policy import Move, Policy

#: The kernel's table has a row for each bin, and is built before every epoch.
_MOST_BINS = 1000


def _magnitudes(bins: int, height: int, width: int, wide: bool = False) -> dict[str, list[float]]:
    """Each move's magnitude in each bin."""
    import torch

    def steps(first: float, last: float) -> list[float]:
        # Shifts and thresholds are cut to whole numbers, so torch's own rounding decides some of them.
        return torch.linspace(first, last, bins, dtype=torch.float32, device="cpu").tolist()

    shear, factor, dropped_bits = (0.99, 0.99, 6) if wide else (0.3, 0.9, 4)
    return {
        **dict.fromkeys(("Identity", "AutoContrast", "Equalize"), steps(0, 0)),
        **dict.fromkeys(("ShearX", "ShearY"), steps(0, shear)),
        **dict.fromkeys(("Brightness", "Color", "Contrast", "Sharpness"), steps(0, factor)),
        "TranslateX": steps(0, 32 if wide else 150 / 331 * width),
        "TranslateY": steps(0, 32 if wide else 150 / 331 * height),
        "Rotate": steps(0, 135 if wide else 30),
        "Posterize": [round(8 - number * dropped_bits / (bins - 1)) for number in range(bins)],
        "Solarize": steps(1, 0),
    }


def _bins(value: Any) -> int:
    return whole_number("num_magnitude_bins", value, 2, _MOST_BINS)


class RandAugment(Policy):
    """Makes `num_ops` moves on each uint8 image, each drawn from 14 changes of colour and geometry.

    Args:
        num_ops: The number of moves.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: The number of strengths.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's `InterpolationMode`.
        fill: The colour of what a geometric move uncovers: one level, or one for each channel. Black by default.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Fill = None,
    ) -> None:
        super().__init__(interpolation, fill)
        self.num_ops, self.magnitude, self.num_magnitude_bins = num_ops, magnitude, num_magnitude_bins
        self._rounds()
        self._bin()

    def _rounds(self) -> int:
        return whole_number("num_ops", self.num_ops, 0)

    def _bin(self) -> int:
        return whole_number("magnitude", self.magnitude, 0, _bins(self.num_magnitude_bins) - 1)

    def _sequences(self, height: int, width: int) -> list[Sequence[Move]]:
        chosen, magnitudes = self._bin(), _magnitudes(self.num_magnitude_bins, height, width)
        return [[Move(name, values[chosen])] for name, values in magnitudes.items()]


class TrivialAugmentWide(Policy):
    """Makes one of `RandAugment`'s moves on each uint8 image, with a random strength from a wider range.

    Args:
        num_magnitude_bins: The number of strengths.
        interpolation: As for `RandAugment`.
        fill: Likewise.
    """

    def __init__(self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Fill = None) -> None:
        super().__init__(interpolation, fill)
        self.num_magnitude_bins = _bins(num_magnitude_bins)

    def _sequences(self, height: int, width: int) -> list[Sequence[Move]]:
        magnitudes = _magnitudes(_bins(self.num_magnitude_bins), height, width, wide=True)
        return [[Move(name, value)] for name, values in magnitudes.items() for value in values]


class AutoAugment(Policy):
    """Applies one of 25 learned pairs of moves to each uint8 image.

    Args:
        policy: "imagenet", "cifar10" or "svhn", or torchvision's `AutoAugmentPolicy`.
        interpolation: As for `RandAugment`.
        fill: Likewise.
    """

    def __init__(self, policy: Any = "imagenet", interpolation: Any = "nearest", fill: Fill = None) -> None:
        super().__init__(interpolation, fill)
        self.policy = policy
        self._table()

    def _table(self) -> str:
        return LEARNED_POLICIES[one_of("policy", getattr(self.policy, "value", self.policy), tuple(LEARNED_POLICIES))]

    def _sequences(self, height: int, width: int) -> list[Sequence[Move]]:
        magnitudes = _magnitudes(10, height, width) | {"Invert": [0.0] * 10}

        def move(name: str, probability: str, level: str = "0") -> Move:
            return Move(name, magnitudes[name][int(level)], float(probability))

        return [[move(*text.split()) for text in line.split(",")] for line in self._table().strip().splitlines()]
