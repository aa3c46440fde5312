"""The types that a sample's parts can have. Their decoders are in `stoker.fields.decoders`."""

from .array.bytes_fields import BytesField, JSONField, TextField
from .array.field import MultiLabelField, NDArrayField, TorchTensorField
from .base import Field
from .box.field import BoxField
from .image.field import ImageField, RGBImageField
from .keypoint.field import KeypointField
from .mask.field import MaskField
from .mask.instance_field import InstanceMaskField
from .scalar_fields import FloatField, IntField
from .video.field import VideoField

__all__ = [
    "BoxField",
    "BytesField",
    "Field",
    "FloatField",
    "ImageField",
    "InstanceMaskField",
    "IntField",
    "JSONField",
    "KeypointField",
    "MaskField",
    "MultiLabelField",
    "NDArrayField",
    "RGBImageField",
    "TextField",
    "TorchTensorField",
    "VideoField",
]
