"""`Loader.preview`: samples as the model gets them, with their labels, masks and boxes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from ...dataset_format.common.arguments import checked_indices, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...fields.box.decoders import BoxDecoder, BoxLabelDecoder
from ...fields.image.contact_sheet import Tile, draw_sheet, save_sheet
from ...fields.image.field import ImageField
from ...fields.mask.decoder import MaskDecoder
from ...fields.scalar_fields import IntField
from ...pipeline.operation import PipelineSpec
from ...pipeline.planning.chains import Chain
from ...pipeline.state import State
from ...pipeline.transforms.normalize import NormalizeImage
from ..order.orders import OrderOption
from ..outputs import resolve_outputs

if TYPE_CHECKING:
    from ..loader import Loader

_SIDE = 224
_LEAST_SHARE_SHOWN = 0.05


def draw_preview(
    loader: Loader, path: str | os.PathLike[str] | None, count: int, indices: Sequence[int] | None
) -> Image.Image:
    """A second loader makes the batch, so this one's epoch, position and statistics stay as they are."""
    chosen = _chosen(loader, count) if indices is None else checked_indices(indices, len(loader._storage))
    if not len(chosen):
        raise UsageError("there are no samples to preview")
    arguments: dict[str, Any] = loader._arguments
    pipelines = dict(arguments["pipelines"])
    chains = resolve_outputs(loader._storage, pipelines, arguments["custom_fields"])
    for chain in chains:
        if isinstance(chain.operations[0], BoxDecoder) and chain.leader is not None:
            pipelines[_labels_of(chain)] = PipelineSpec(chain.source.entry.name, BoxLabelDecoder(chain.leader.name))
    order = {"order": OrderOption.SEQUENTIAL, "sampler": None, "batch_sampler": None, "rank": 0, "world_size": 1}
    batching = {"batch_size": len(chosen), "batches_ahead": 0, "as_dict": True, "with_indices": False}
    twin = loader._like(indices=chosen, pipelines=pipelines, **order, **batching)
    states = {step.output: step.state for step in twin._plan().last_steps}
    views = [chain for chain in chains if isinstance(chain.source.field, ImageField) and _is_image(states[chain.name])]
    if not views:
        outputs = ", ".join(f"{chain.name!r} is {states[chain.name]}" for chain in chains)
        raise UsageError(f"a preview needs an output that is an image, but {outputs or 'there are no outputs'}")
    twin.set_epoch(loader.next_epoch)
    batch = {name: _on_host(value) for name, value in next(iter(twin)).items()}
    others = [chain for chain in chains if chain.leader is None and _has_notes(batch[chain.name], states[chain.name])]
    levels = {view.name: _levels(batch[view.name], view, states[view.name]) for view in views}
    tiles = []
    for row, index in enumerate(chosen):
        notes = [note for chain in others if (note := _note(batch[chain.name][row], chain, loader.classes))]
        for view in views:
            title = f"{index}, {view.name}" if len(views) > 1 else str(index)
            tile = Tile(levels[view.name][row], "\n".join([f"sample {title}", *notes]))
            followers = [chain for chain in chains if chain.leader is not None and chain.leader.name == view.name]
            tiles.append(_annotated(tile, followers, batch, row, loader.classes))
    sheet = draw_sheet(tiles, columns=len(views) if len(views) > 1 else None, side=_SIDE)
    if path is not None:
        save_sheet(sheet, path)
    return sheet


def _chosen(loader: Loader, count: int) -> Array:
    """From all over the dataset, since the first few are often of one class."""
    population, generator = loader._population, np.random.default_rng([abs(loader.seed), loader.next_epoch])
    members = generator.choice(len(population), min(whole_number("count", count, 1), len(population)), replace=False)
    return np.sort(population.draw(members).indices)


def _labels_of(boxes: Chain) -> str:
    return f"{boxes.name} (labels)"


def _is_image(state: State) -> bool:
    return len(state.shape) == 3 and state.shape[2 if state.layout == "hwc" else 0] in (1, 3, 4)


def _on_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()


def _levels(images: Array, view: Chain, state: State) -> Array:
    """As uint8 with the channels last. Floats of unknown scale are stretched over the range."""
    images = images.transpose(0, 2, 3, 1) if state.layout == "chw" else images
    if images.dtype == np.uint8:
        return images
    levels = np.nan_to_num(images.astype(np.float64))
    normalizations = [operation for operation in view.operations if isinstance(operation, NormalizeImage)]
    for operation in reversed(normalizations):
        levels = (levels * operation.std + operation.mean) * (operation.scale or 1)
    if not normalizations and (levels.min() < 0 or not 1 < levels.max() <= 255):
        levels = (levels - levels.min()) * 255 / (np.ptp(levels) or 1)
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def _has_notes(values: Any, state: State) -> bool:
    """Whether an output has a text or fixed numbers for each sample. A short sequence could pass for a number."""
    return isinstance(values, list) or (isinstance(values, np.ndarray) and not state.is_ragged)


def _note(value: Any, chain: Chain, classes: Sequence[str] | None) -> str:
    """A line about a label, a number or a text. Other outputs have none."""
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
        elif isinstance(chain.operations[0], BoxDecoder):
            labels = batch[_labels_of(chain)][row]
            if np.shape(value) == (len(labels), 4):
                names = [_name(label, classes) for label in labels[labels >= 0]]
                tile = tile._replace(boxes=value[labels >= 0], box_labels=names)
    return tile
