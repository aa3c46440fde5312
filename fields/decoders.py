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
from .box.decoders import BoxAttributeDecoder, BoxDecoder, BoxLabelDecoder, BoxValidDecoder
from .image.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeCenterCropRGBImageDecoder,
    ResizeRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from .keypoint.decoder import KeypointDecoder
from .mask.decoder import MaskDecoder
from .mask.instance_decoder import InstanceMaskDecoder
from .scalar_decoders import FloatDecoder, IntDecoder

__all__ = [
    "BoxAttributeDecoder",
    "BoxDecoder",
    "BoxLabelDecoder",
    "BoxValidDecoder",
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "FloatDecoder",
    "InstanceMaskDecoder",
    "IntDecoder",
    "KeypointDecoder",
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
