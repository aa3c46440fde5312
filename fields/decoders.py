"""The operations that start a pipeline."""

from .array.decoders import BytesDecoder, NDArrayDecoder
from .array.sequence_decoders import (
    LengthDecoder,
    MultiHotDecoder,
    OffsetsDecoder,
    PackedDecoder,
    PaddedDecoder,
    RandomWindowDecoder,
    TextDecoder,
)
from .box.decoders import BoxDecoder, BoxLabelDecoder, BoxValidDecoder
from .image.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeCenterCropRGBImageDecoder,
    ResizeRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from .mask.decoder import MaskDecoder
from .scalar_decoders import FloatDecoder, IntDecoder

__all__ = [
    "BoxDecoder",
    "BoxLabelDecoder",
    "BoxValidDecoder",
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "FloatDecoder",
    "IntDecoder",
    "LengthDecoder",
    "MaskDecoder",
    "MultiHotDecoder",
    "NDArrayDecoder",
    "OffsetsDecoder",
    "PackedDecoder",
    "PaddedDecoder",
    "RandomResizedCropRGBImageDecoder",
    "RandomWindowDecoder",
    "ResizeCenterCropRGBImageDecoder",
    "ResizeRGBImageDecoder",
    "SimpleRGBImageDecoder",
    "TextDecoder",
]
