"""The types that a sample's parts can have. Their decoders are in `stoker.fields.decoders`."""

from .base import Field
from .bytes_field import BytesField
from .image.field import ImageField, RGBImageField
from .scalar_fields import IntField

__all__ = ["BytesField", "Field", "ImageField", "IntField", "RGBImageField"]

from ..dataset_format.lazy import lazy_attributes

_HOMES = {
    name: home
    for home, names in {
        ".scalar_fields": "FloatField",
        ".array_fields": "NDArrayField TorchTensorField",
        ".json_field": "JSONField",
        ".text_field": "TextField",
        ".mask_field": "MaskField",
        ".box_field": "BoxField",
    }.items()
    for name in names.split()
}
__getattr__ = lazy_attributes(__package__, _HOMES)
