"""`--column NAME=deep`: storing a field as deep images, with the dtype and the bands that its images have."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from ...dataset_format.common.errors import UsageError
from ...fields.array.field import NDArrayField
from ...fields.image.arrays import read_values
from ...fields.image.field import ImageField
from ...fields.image.formats import DEEP_ADVICE, dtype_for
from ...fields.image.losses import DEEP_FLAG_CURE
from ...fields.image.record import DTYPES
from ...fields.mask.field import MaskField
from ..sources.base import Source, SourceOptions
from ..sources.names import some
from ..sources.tables.columns import field_name

#: The number of samples that decide a field's dtype and bands. Reading all would take as long as converting them.
_EXAMPLES = 16
#: The fields' advice is written for Python. This is the same advice for the command.
_FLAG_ADVICE = {
    DEEP_ADVICE: DEEP_FLAG_CURE,
    re.compile(r"Pass dtype='(\w+)'"): r"Pass --deep-dtype \1",
    re.compile(r"\. (If it is \d+, pass channels=\d+|For an array with the other order.*layout='\w+')"): "",
}


def store_as_deep(source: Source, samples: Iterable[Any], options: SourceOptions) -> None:
    """Replace the fields that `--column` names. They may hold images, masks, or arrays of two or three axes."""
    names = list(source.fields)
    images = [name for name in names if _may_hold_images(source.fields[name])]
    by_flag = {field_name(spelling): name for name in images for spelling in (source.columns.get(name, name), name)}
    if unknown := [name for name in options.deep_columns if name not in by_flag]:
        raise UsageError(f"--column names {some(unknown)} as deep, but the images are in {some(images) or 'no field'}")
    if options.max_resolution is not None:
        raise UsageError("deep images keep every value, so --max-resolution cannot shrink them. Leave it out")
    layouts = {by_flag[name]: _layout_of(source, by_flag[name]) for name in options.deep_columns}
    found: dict[str, list[tuple[str, int]]] = {name: [] for name in layouts}
    for values in islice(samples, _EXAMPLES):
        for name, layout in layouts.items():
            with contextlib.suppress(UsageError):  # The writer meets the same error, and reports it.
                image = read_values(values[name if isinstance(values, dict) else names.index(name)], layout, False)
                found[name].append((dtype_for(image.dtype), image.shape[2]))
    for name, examples in found.items():
        dtypes, bands = zip(*examples or [(DTYPES[0], 1)], strict=True)
        source.fields[name] = ImageField(
            dtype=options.deep_dtype or max(dtypes, key=DTYPES.index),
            channels=Counter(bands).most_common(1)[0][0],
            layout=layouts[name],
            apply_orientation=options.apply_orientation,
        )


def with_deep_flags(text: str) -> str:
    """Put flags in place of the advice that a field gives about deep images. "<field>" stands for its name."""
    for advice, flag in _FLAG_ADVICE.items():
        text = advice.sub(flag, text)
    return text


def _may_hold_images(field: Any) -> bool:
    return len(field.shape) in (2, 3) if isinstance(field, NDArrayField) else isinstance(field, ImageField | MaskField)


def _layout_of(source: Source, name: str) -> str:
    """The order of an array's axes. If its field does not say, two equal sides are the image's, or else the longest."""
    field = source.fields[name]
    if not isinstance(field, NDArrayField) or len(field.shape) == 2:
        return "hwc"
    if field.layout is not None:
        return field.layout
    first, middle, last = field.shape
    has_bands_first = first is not None and first != middle and (middle == last or first < (last or 0))
    axis = "first" if has_bands_first else "last"
    source.warnings.append(f"the arrays of '{name}' have the shape {field.shape}. Their {axis} axis is taken for bands")
    return "chw" if has_bands_first else "hwc"
