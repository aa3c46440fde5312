"""`--column NAME=array`: storing the images of one field as arrays, with every bit, band and frame."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.account import Recorder
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.common.progress import progress_bar
from ...fields.array.field import NDArrayField
from ...fields.image.arrays import read_array
from ...fields.image.field import ImageField
from ...fields.image.inputs import read_input
from ...fields.mask.field import MaskField
from ..sources.base import Source, SourceOptions
from ..sources.names import some
from ..sources.tables.columns import field_name, free_name


class _ImageValuesField(NDArrayField):
    """Takes what an image field takes, and stores the image's values. `image_axes` is 2 if all have one band."""

    def __init__(self, dtype: Any, shape: Sequence[int | None], image_axes: int, apply_orientation: bool) -> None:
        super().__init__(dtype, shape)
        self._image_axes, self._apply_orientation = image_axes, apply_orientation

    def _image(self, value: Any) -> Array:
        values = _values_of(value, self._apply_orientation)
        return values[..., 0] if self._image_axes == 2 else values

    def _as_array(self, value: Any) -> Array:
        values = self._image(value).astype(self.dtype, copy=False)
        return values.reshape(-1) if self.shape == (None,) else values


class _ImageShapeField(_ImageValuesField):
    """Stores the shape of an image whose values are stored flat."""

    def _as_array(self, value: Any) -> Array:
        with Recorder([], (-1, -1)):  # The field of the values has already made any remarks on this image.
            return np.array(self._image(value).shape, np.int64)


def store_as_arrays(source: Source, samples: Iterable[Sequence[Any]], options: SourceOptions) -> list[int]:
    """Replace the fields that `--column` names. It reads all `samples`, since any of them may have another shape.

    Only an array's first axis can vary. Images that differ in more are stored flat, and a field with their shapes is
    appended. The result is the positions of the values that each sample must repeat at its end for those fields.
    """
    names = list(source.fields)
    images = [name for name in names if isinstance(source.fields[name], ImageField | MaskField)]
    by_flag = {field_name(spelling): name for name in images for spelling in (source.columns.get(name, name), name)}
    arrays = {field_name(name) for name in names if isinstance(source.fields[name], NDArrayField)}
    wanted = [name for name in options.array_columns if name not in arrays]
    if unknown := [name for name in wanted if name not in by_flag]:
        raise UsageError(
            f"--column names {some(unknown)} as an array, but the images are in {some(images) or 'no field'}"
        )
    if options.max_resolution is not None:
        source.warnings.append("--max-resolution does not shrink the images that are stored as arrays")
    shapes: dict[int, set[tuple[int, ...]]] = {names.index(by_flag[name]): set() for name in wanted}
    dtypes: dict[int, Any] = dict.fromkeys(shapes, np.dtype(bool))
    with progress_bar("measuring", None, options.progress) as bar:
        for values in samples:
            for position in shapes:
                with contextlib.suppress(UsageError):  # The writer meets the same error, and reports it.
                    array = _values_of(values[position], options.apply_orientation)
                    shapes[position].add(array.shape)
                    dtypes[position] = np.promote_types(dtypes[position], array.dtype)
            bar.update()
    repeated = []
    for position, found in shapes.items():
        name, axes = names[position], 3 if any(shape[2] > 1 for shape in found) else 2
        sides = [{shape[axis] for shape in found} for axis in range(axes)]
        common = [min(each) if len(each) == 1 else None for each in sides]
        is_flat = None in common[1:]
        shape = [None] if is_flat else common
        source.fields[name] = _ImageValuesField(dtypes[position], shape, axes, options.apply_orientation)
        if is_flat and found:
            shape_name = free_name(f"{name}_shape", source.fields)
            source.fields[shape_name] = _ImageShapeField(np.int64, [axes], axes, options.apply_orientation)
            source.warnings.append(
                f"the arrays of '{name}' differ in shape, so they are flat. '{shape_name}' has the shapes"
            )
            repeated.append(position)
    return repeated


def _values_of(value: Any, apply_orientation: bool) -> Array:
    image = read_input(value, "hwc")
    return read_array(image, apply_orientation) if isinstance(image, bytes) else np.asarray(image)
