"""The operations that start a pipeline."""

from .array.decoders import BytesDecoder, NDArrayDecoder
from .array.sequence_decoders import (
    LengthDecoder,
    MultiHotDecoder,
    OffsetsDecoder,
    PackedDecoder,
    PaddedDecoder,
    RandomWindowDecoder,
)
from .array.text_decoders import RandomCaptionDecoder, TextDecoder
from .box.decoders import BoxAttributeDecoder, BoxDecoder, BoxLabelDecoder, BoxValidDecoder
from .image.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeCenterCropRGBImageDecoder,
    ResizeRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from .image.following_decoder import FollowingImageDecoder
from .image.framed_decoders import (
    BucketRGBImageDecoder,
    CustomCropRGBImageDecoder,
    PaddedRGBImageDecoder,
    PatchRGBImageDecoder,
    RandomCropRGBImageDecoder,
    ShortestSideRGBImageDecoder,
)
from .image.geometry_decoders import GeometryDecoder, PixelMaskDecoder
from .keypoint.decoder import KeypointDecoder
from .mask.decoder import MaskDecoder
from .mask.instance_decoder import InstanceMaskDecoder
from .scalar_decoders import FloatDecoder, IntDecoder
from .video.decoders import ClipDecoder, FrameNumberDecoder, FrameTimeDecoder
from .video.episodes import FrameArrayDecoder, FramePaddingDecoder

__all__ = [
    "BoxAttributeDecoder",
    "BoxDecoder",
    "BoxLabelDecoder",
    "BoxValidDecoder",
    "BucketRGBImageDecoder",
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "ClipDecoder",
    "CustomCropRGBImageDecoder",
    "FloatDecoder",
    "FollowingImageDecoder",
    "FrameArrayDecoder",
    "FrameNumberDecoder",
    "FramePaddingDecoder",
    "FrameTimeDecoder",
    "GeometryDecoder",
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
    "PaddedRGBImageDecoder",
    "PatchRGBImageDecoder",
    "PixelMaskDecoder",
    "RandomCaptionDecoder",
    "RandomCropRGBImageDecoder",
    "RandomResizedCropRGBImageDecoder",
    "RandomWindowDecoder",
    "ResizeCenterCropRGBImageDecoder",
    "ResizeRGBImageDecoder",
    "ShortestSideRGBImageDecoder",
    "SimpleRGBImageDecoder",
    "TextDecoder",
]
