"""The operations that start a pipeline."""

from .array_decoders import NDArrayDecoder
from .array_length_decoders import LengthDecoder, RandomWindowDecoder
from .array_ragged_decoders import OffsetsDecoder, PackedDecoder, PaddedDecoder, TextDecoder
from .bytes_decoders import BytesDecoder
from .image.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder, SimpleRGBImageDecoder
from .scalar_decoders import FloatDecoder, IntDecoder

__all__ = [
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "FloatDecoder",
    "IntDecoder",
    "LengthDecoder",
    "NDArrayDecoder",
    "OffsetsDecoder",
    "PackedDecoder",
    "PaddedDecoder",
    "RandomResizedCropRGBImageDecoder",
    "RandomWindowDecoder",
    "SimpleRGBImageDecoder",
    "TextDecoder",
]
