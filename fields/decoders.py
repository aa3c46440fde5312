"""The operations that start a pipeline."""

from .array_decoders import NDArrayDecoder
from .array_length_decoders import LengthDecoder, RandomWindowDecoder
from .array_ragged_decoders import OffsetsDecoder, PackedDecoder, PaddedDecoder, TextDecoder
from .box_decoders import BoxDecoder, BoxLabelDecoder, BoxValidDecoder
from .bytes_decoders import BytesDecoder
from .image.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeCenterCropRGBImageDecoder,
    ResizeRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from .mask_decoder import MaskDecoder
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
