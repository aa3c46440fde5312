"""`Loader.preview`: samples as the model gets them, with their labels, masks, boxes and keypoints."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...dataset_format.common.arguments import checked_indices, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...fields.box.decoders import BoxDecoder, BoxLabelDecoder
from ...fields.image.contact_sheet import Tile, draw_sheet, save_sheet, shown_levels
from ...fields.image.field import ImageField
from ...fields.image.following_decoder import FollowingImageDecoder
from ...fields.image.framed_decoders import PatchRGBImageDecoder
from ...fields.image.geometry_decoders import GeometryDecoder
from ...fields.keypoint.decoder import KeypointDecoder
from ...fields.mask.decoder import MaskDecoder
from ...fields.mask.instance_decoder import InstanceMaskDecoder
from ...fields.scalar_fields import IntField
from ...pipeline.operation import PipelineSpec
from ...pipeline.planning.chains import Chain
from ...pipeline.planning.clip_plan import decodes_clips
from ...pipeline.state import State
from ...pipeline.transforms.normalize import NormalizeImage
from ..order.orders import Population
from ..outputs import Pipelines

_SIDE = 224
# A clip is shown as a row of at most this many frames, from its first to its last.
_MOST_FRAMES = 6
# A mixed label's second class is named only if it has at least this share.
_LEAST_SHARE_SHOWN = 0.05


def pick_samples(population: Population, indices: Sequence[int] | None, count: int, seed: Sequence[int]) -> Array:
    """`indices`, or else `count` samples from all over the dataset, since the first few are often of one class."""
    if indices is None:
        size = min(whole_number("count", count, 1), len(population))
        indices = sorted(population.draw(np.random.default_rng(seed).choice(len(population), size, False)).indices)
    chosen = checked_indices(indices, len(population.storage))
    if not len(chosen):
        raise UsageError("there are no samples to preview")
    return chosen


def pipelines_to_draw(pipelines: Pipelines, chains: Sequence[Chain]) -> Pipelines:
    """The pipelines, with images left uncut, and with an extra output for the labels of each output of boxes."""
    uncut = {id(chain.operations[0]): _without_patches(chain.operations[0]) for chain in chains}

    def swapped(given: Any) -> Any:
        if isinstance(given, PipelineSpec):
            return replace(
                given, **{name: swapped(getattr(given, name)) for name in ("source", "decoder", "transforms")}
            )
        return list(map(swapped, given)) if isinstance(given, list | tuple) else uncut.get(id(given), given)

    return {name: swapped(given) for name, given in pipelines.items()} | {
        _labels_of(chain): PipelineSpec(chain.source.entry.name, BoxLabelDecoder(chain.leader.name))
        for chain in chains
        if isinstance(chain.operations[0], BoxDecoder) and chain.leader is not None
    }


def draw_preview(
    batches: Iterable[dict[str, Any]],
    chosen: Array,
    chains: Sequence[Chain],
    states: Mapping[str, State],
    classes: Sequence[str] | None,
    path: str | os.PathLike[str] | None,
) -> Image.Image:
    """Draw the first of `batches`, which holds the `chosen` samples. `states` describes each output's values."""
    views = [chain for chain in chains if _is_view(chain, states[chain.name], chains)]
    if not views:
        outputs = ", ".join(f"{chain.name!r} is {states[chain.name]}" for chain in chains)
        raise UsageError(f"a preview needs an output that is an image, but {outputs or 'there are no outputs'}")
    batch = {name: _on_host(value) for name, value in next(iter(batches)).items()}
    others = [chain for chain in chains if chain.leader is None and _has_notes(batch[chain.name], states[chain.name])]
    levels = {view.name: _pictures(batch[view.name], view, states[view.name]) for view in views}
    tiles = []
    for row, index in enumerate(chosen):
        notes = [note for chain in others if (note := _note(batch[chain.name][row], chain, classes))]
        for view in views:
            title = f"{index}, {view.name}" if len(views) > 1 else str(index)
            followers = [chain for chain in chains if chain.leader is not None and chain.leader.name == view.name]
            for pixels in levels[view.name][row]:
                caption = "\n".join([f"sample {title}", *notes])
                tiles.append(_annotated(Tile(pixels, caption), followers, batch, row, classes))
    columns = len(tiles) // len(chosen)
    sheet = draw_sheet(tiles, columns=columns if columns > 1 else None, side=_SIDE)
    if path is not None:
        save_sheet(sheet, path)
    return sheet


def _without_patches(decoder: Any) -> Any:
    if isinstance(decoder, PatchRGBImageDecoder):
        decoder = copy.copy(decoder)
        decoder._cuts = False
    elif isinstance(decoder, GeometryDecoder) and "grid" in decoder.values:
        decoder = GeometryDecoder(decoder.follow)
    return decoder


def _labels_of(boxes: Chain) -> str:
    return f"{boxes.name} (labels)"


def _is_view(chain: Chain, state: State, chains: Sequence[Chain]) -> bool:
    """Whether an output gets a picture: an image, a clip, or an array that follows one or is followed."""
    if decodes_clips(chain):
        return len(state.shape) > 3 and _has_colours(state)
    if isinstance(chain.operations[0], FollowingImageDecoder):
        return len(state.shape) == 3 or (len(state.shape) == 2 and not isinstance(chain.source.field, ImageField))
    is_followed = any(other.leader is not None and other.leader.name == chain.name for other in chains)
    is_image = isinstance(chain.source.field, ImageField) and chain.leader is None
    return len(state.shape) == 3 and (is_followed or (is_image and (_has_colours(state) or chain.source.field.is_deep)))


def _has_colours(state: State) -> bool:
    return len(state.shape) >= 3 and state.shape[state._channel_axis] in (1, 3, 4)


def _on_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()


def _pictures(values: Array, view: Chain, state: State) -> Array:
    """For each sample, its image or some frames of its clips."""
    values = np.moveaxis(values, state._channel_axis, -1) if values.ndim >= 4 else values
    if not decodes_clips(view):
        return _levels(values, view, state)[:, None]
    frames = values.reshape(len(values), -1, *values.shape[-3:])
    shown = np.linspace(0, frames.shape[1] - 1, min(frames.shape[1], _MOST_FRAMES)).round().astype(int)
    return _levels(frames[:, shown], view, state)


def _levels(images: Array, view: Chain, state: State) -> Array:
    """Images with their channels last, as uint8. Normalising is undone; other floats are scaled to 0 to 255."""
    if images.dtype == np.uint8 and _has_colours(state):
        return images
    is_8_bit = decodes_clips(view) or (isinstance(view.source.field, ImageField) and not view.source.field.is_deep)
    if not (_has_colours(state) and is_8_bit):
        return np.stack([shown_levels(image) for image in images])
    levels = np.nan_to_num(images.astype(np.float64))
    normalizations = [operation for operation in view.operations if isinstance(operation, NormalizeImage)]
    for operation in reversed(normalizations):
        levels = (levels * operation.std + operation.mean) * (operation.scale or 1)
    if not normalizations and (levels.min() < 0 or not 1 < levels.max() <= 255):
        levels = (levels - levels.min()) * 255 / (np.ptp(levels) or 1)
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def _has_notes(values: Any, state: State) -> bool:
    """Whether an output can go into captions. Sequences cannot, since a short one would look like a single number."""
    return isinstance(values, list) or (isinstance(values, np.ndarray) and not state.is_ragged)


def _note(value: Any, chain: Chain, classes: Sequence[str] | None) -> str:
    """The caption for a value that is a label, a mixed label, a number or a text. For others it is empty."""
    if isinstance(value, str):
        return " ".join(value.split())
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        return ""
    is_integer = isinstance(chain.source.field, IntField)
    names = classes if chain.source.entry.name == "label" else None
    if value.size == 1:
        number = value.item()
        return _name(number, names) if is_integer and names else f"{chain.name}: {number:{'' if is_integer else 'g'}}"
    if is_integer and value.ndim == 1 and value.dtype.kind == "f" and np.isclose(value.sum(), 1, atol=0.01):
        shares: Array = np.asarray(value)
        largest = [label for label in np.argsort(-shares)[:2] if shares[label] >= min(_LEAST_SHARE_SHOWN, shares.max())]
        return "\n".join(f"{shares[label]:.0%} {_name(label, names)}" for label in largest)
    return ""


def _name(label: Any, classes: Sequence[str] | None) -> str:
    return classes[int(label)] if classes and 0 <= label < len(classes) else str(label)


def _annotated(
    tile: Tile, followers: Sequence[Chain], batch: dict[str, Any], row: int, classes: Sequence[str] | None
) -> Tile:
    for chain in followers:
        value = batch[chain.name][row]
        if isinstance(chain.operations[0], MaskDecoder) and np.size(value) == tile.pixels[..., 0].size:
            tile = tile._replace(mask=np.reshape(value, tile.pixels.shape[:2]))
        elif isinstance(chain.operations[0], InstanceMaskDecoder) and np.shape(value)[-2:] == tile.pixels.shape[:2]:
            planes = value if value.ndim == 3 else value == np.arange(1, int(value.max()) + 1)[:, None, None]
            tile = tile._replace(instances=planes != 0)
        elif isinstance(chain.operations[0], KeypointDecoder):
            field = chain.source.field
            if np.shape(value)[1:] == (len(field.names), 3):
                tile = tile._replace(keypoints=value, skeleton=field.skeleton, flip_pairs=field.flip_pairs)
        elif isinstance(chain.operations[0], BoxDecoder):
            labels = batch[_labels_of(chain)][row]
            if np.shape(value) == (len(labels), 4):
                names = [_name(label, classes) for label in labels[labels >= 0]]
                tile = tile._replace(boxes=value[labels >= 0], box_labels=names)
    return tile
