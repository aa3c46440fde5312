"""FFCV's tree of modules, filled with Stoker's objects."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ..dataset_format.common.errors import StokerError

#: The modules in which names are looked up, in order. Those with FFCV's variants of Stoker's classes come first.
_HOMES = (
    ".loading",
    ".reading",
    ".decoders",
    ".imaging",
    ".helpers",
    "stoker",
    "stoker.fields",
    "stoker.transforms",
    "stoker.pipeline",
    "stoker.pipeline.state",
    "stoker.interop",
)
_IMAGE_DECODERS = "SimpleRGBImageDecoder CenterCropRGBImageDecoder RandomResizedCropRGBImageDecoder"
_TRANSFORMS = {
    "color_jitter": "RandomBrightness RandomContrast RandomSaturation",
    "common": "Squeeze",
    "cutout": "Cutout",
    "flip": "RandomHorizontalFlip",
    "mixup": "ImageMixup LabelMixup MixupToOneHot",
    "module": "ModuleWrapper",
    "normalize": "NormalizeImage",
    "ops": "Convert ToDevice ToTensor ToTorchImage View",
    "poisoning": "Poison",
    "random_resized_crop": "RandomResizedCrop",
    "replace_label": "ReplaceLabel",
    "translate": "RandomTranslate",
}
#: The names in each of FFCV's modules, with parents before their children. `name=other` gives Stoker's `other`.
_NAMES = {
    "": "DatasetWriter Loader",
    "fields": "BytesField Field FloatField IntField JSONField NDArrayField RGBImageField TorchTensorField",
    "fields.base": "ARG_TYPE Field",
    "fields.basics": "BasicDecoder FloatDecoder FloatField IntDecoder IntField",
    "fields.bytes": "BytesDecoder BytesField memcpy",
    "fields.decoders": f"BytesDecoder FloatDecoder IntDecoder NDArrayDecoder {_IMAGE_DECODERS}",
    "fields.json": "BytesField JSONField",
    "fields.ndarray": "NDArrayDecoder NDArrayField TorchTensorField memcpy",
    "fields.rgb_image": f"IMAGE_MODES RGBImageField ResizedCropRGBImageDecoder {_IMAGE_DECODERS} encode_jpeg "
    "get_center_crop get_random_crop imdecode memcpy resize_crop resizer",
    "libffcv": "imdecode memcpy read resize_crop",
    "loader": "Loader OrderOption",
    "loader.epoch_iterator": "EpochIterator",
    "loader.loader": "DEFAULT_OS_CACHE DEFAULT_PROCESS_CACHE EpochIterator Loader ORDER_MAP ORDER_TYPE OrderOption "
    "PipelineSpec QuasiRandom Random Reader Sequential TraversalOrder",
    "pipeline": "Compiler PipelineSpec",
    "pipeline.allocation_query": "Allocation AllocationQuery",
    "pipeline.compiler": "Compiler",
    "pipeline.operation": "Operation",
    "pipeline.pipeline_spec": "PipelineSpec",
    "pipeline.state": "State",
    "reader": "Reader",
    "transforms": " ".join(_TRANSFORMS.values()),
    **{f"transforms.{module}": names for module, names in _TRANSFORMS.items()},
    "transforms.normalize": "NormalizeImage ch_dtype_from_numpy=torch_dtype",
    "transforms.utils": "",
    "transforms.utils.fast_crop": "get_center_crop=centre_crop get_random_crop resize_crop",
    "traversal_order": "QuasiRandom Random Sequential",
    "traversal_order.base": "TraversalOrder",
    "traversal_order.quasi_random": "QuasiRandom",
    "traversal_order.random": "Random",
    "traversal_order.sequential": "Sequential",
    "utils": "align_to_page chunks decode_null_terminated_string is_power_of_2 s_print",
    "writer": "DatasetWriter",
}
#: Parts of FFCV's engine and file format. They can be imported, since annotations name them, but not used.
_INTERNALS = {
    "memory_allocator": "MemoryAllocator",
    "memory_managers": "MemoryContext MemoryManager OSCacheManager ProcessCacheManager",
    "memory_managers.base": "MemoryContext MemoryManager",
    "memory_managers.os_cache": "OSCacheContext OSCacheManager",
    "memory_managers.process_cache": "ProcessCacheManager",
    "pipeline": "Pipeline",
    "pipeline.allocation_query": "allocate_query",
    "pipeline.graph": "Graph",
    "pipeline.pipeline": "Pipeline",
    "types": "get_handlers get_metadata_type",
    "utils": "cast_int_to_byte_ptr",
}
#: FFCV's modules import these, so users' code finds them there.
_EVERYWHERE = "ARG_TYPE AllocationQuery Compiler Field Operation State"


def install() -> ModuleType:
    """Put the modules in `sys.modules`, and return the root."""
    if "ffcv" in sys.modules:
        raise ImportError(
            "ffcv has already been imported, so it cannot be replaced. Put `import stoker.ffcv_compat` first"
        )
    homes = [import_module(home, __package__) for home in _HOMES]
    modules: dict[str, ModuleType] = {}
    for path in dict.fromkeys([*_NAMES, *_INTERNALS]):
        name = f"ffcv.{path}".rstrip(".")
        module = modules[name] = ModuleType(name, "Stoker, under FFCV's name.")
        own = _find(_NAMES.get(path, ""), homes) | {part: _refusing(part) for part in _INTERNALS.get(path, "").split()}
        vars(module).update(_find(_EVERYWHERE, homes) | own)
        # With an empty path, a missing submodule is never looked for in an installed FFCV.
        vars(module).update(__path__=[], __package__=name, __spec__=ModuleSpec(name, None, is_package=True))
        if path:
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, module)
        if "." not in path:
            vars(module)["__all__"] = list(own)
    vars(modules["ffcv"])["__version__"] = "1.0.2"
    sys.modules.update(modules)
    return modules["ffcv"]


def _find(names: str, homes: list[ModuleType]) -> dict[str, Any]:
    found = {}
    for name, _, other in (entry.partition("=") for entry in names.split()):
        wanted = other or name
        home = next(home for home in homes if wanted in getattr(home, "__all__", vars(home)))
        found[name] = getattr(home, wanted)
    return found


def _refusing(name: str) -> type:
    """A class of the given name that raises an error when it is called."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise StokerError(
            f"{name} is part of FFCV's engine, which Stoker replaces. Read samples with Loader or stoker.Dataset"
        )

    return type(name, (), {"__new__": refuse, "__module__": __name__})
