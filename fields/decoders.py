"""The operations that start a pipeline."""

from .bytes_decoders import BytesDecoder, LengthDecoder
from .image.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder, SimpleRGBImageDecoder
from .scalar_decoders import IntDecoder

__all__ = [
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "IntDecoder",
    "LengthDecoder",
    "RandomResizedCropRGBImageDecoder",
    "SimpleRGBImageDecoder",
]
