"""The types that a sample's parts can have. Their decoders are in `stoker.fields.decoders`."""

from .array_fields import NDArrayField, TorchTensorField
from .base import Field
from .box_field import BoxField
from .bytes_field import BytesField
from .image.field import ImageField, RGBImageField
from .json_field import JSONField
from .mask_field import MaskField
from .scalar_fields import FloatField, IntField
from .text_field import TextField

__all__ = [
    "BoxField",
    "BytesField",
    "Field",
    "FloatField",
    "ImageField",
    "IntField",
    "JSONField",
    "MaskField",
    "NDArrayField",
    "RGBImageField",
    "TextField",
    "TorchTensorField",
]
