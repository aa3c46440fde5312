"""`Loader.preview`, and the examples that use masks and boxes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import MEAN, STD, write
from support.geometry import scene, write_scenes

from stoker import Loader, PipelineSpec, StokerError
from stoker.fields import ImageField, IntField, JSONField, NDArrayField, TextField
from stoker.fields.decoders import (
    GeometryDecoder,
    OffsetsDecoder,
    PackedDecoder,
    PatchRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeRGBImageDecoder,
)
from stoker.loader.order.orders import Population
from stoker.loader.report import preview
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage


@pytest.fixture
def tiles(monkeypatch):
    """What the next preview draws."""
    drawn, draw_sheet = [], preview.draw_sheet
    monkeypatch.setattr(
        preview, "draw_sheet", lambda tiles, **options: drawn.extend(tiles) or draw_sheet(tiles, **options)
    )
    return drawn


def test_a_preview_shows_the_next_epochs_pixels_with_masks_and_boxes(tmp_path, tiles):
    path = write_scenes(tmp_path / "a.stoker", [scene(50 + seed, 70, seed, count=seed % 3) for seed in range(6)])
    augment = [RandomResizedCropRGBImageDecoder(32, (0.9, 1)), RandomHorizontalFlip()]
    finish = [NormalizeImage(MEAN / 255, STD / 255, torch.float16, scale=255), ToTensor(), ToTorchImage()]
    loader, plain = (Loader(path, seed=3, pipelines={"image": steps}) for steps in (augment + finish, augment))
    loader.set_epoch(2)
    plain.set_epoch(2)
    sheet = loader.preview(tmp_path / "a.png")
    assert np.array_equal(Image.open(tmp_path / "a.png"), sheet)
    assert sheet._repr_png_().startswith(b"\x89PNG")
    for index, (tile, image, mask, boxes) in enumerate(zip(tiles, *next(iter(plain)), strict=True)):
        assert np.array_equal(tile.pixels, image)
        assert np.array_equal(tile.mask, mask)
        assert np.array_equal(tile.boxes, boxes[: index % 3])
        assert tile.box_labels == ["1", "2"][: index % 3]


def test_a_preview_names_classes_and_views(tmp_path, tiles):
    samples = [(scene(8, 8, seed)[0], seed % 2) for seed in range(4)]
    path = write(tmp_path / "a.stoker", {"image": ImageField(), "label": IntField()}, samples, classes=["cat", "dog"])
    Loader(path, pipelines={"small": PipelineSpec("image", ResizeRGBImageDecoder(4))}).preview(indices=[3, 0])
    captions = ["sample 3, image\ndog", "sample 3, small\ndog", "sample 0, image\ncat", "sample 0, small\ncat"]
    assert [tile.caption for tile in tiles] == captions


def test_a_preview_shows_text_and_passes_over_sequences(tmp_path, tiles):
    fields = {"image": ImageField(), "text": TextField(), "ids": NDArrayField(np.int32, (None,)), "more": JSONField()}
    texts = ["a\ncat", "\u732b " * 300, ""]
    samples = [(scene(8, 8, n)[0], text, np.arange(n, dtype=np.int32), {"n": n}) for n, text in enumerate(texts)]
    pipelines = {"packed": PipelineSpec("ids", PackedDecoder()), "offsets": PipelineSpec("ids", OffsetsDecoder())}
    loader = Loader(write(tmp_path / "a.stoker", fields, samples), pipelines=pipelines)
    loader.preview(indices=[0, 1, 2])
    loader.preview(indices=[0, 1])  # Padded to a length of one, the ids look like numbers.
    captions = ["sample 0\na cat", f"sample 1\n{texts[1].strip()}", "sample 2"]
    assert [tile.caption for tile in tiles] == captions + captions[:2]


def test_a_preview_leaves_the_epoch_alone(mixed_images):
    def run(looks):
        pipelines = {"image": [RandomResizedCropRGBImageDecoder(8)]}
        loader, seen = Loader(mixed_images, 10, order="random", seed=1, pipelines=pipelines), []
        for _ in range(2):
            for images, _ in loader:
                if looks:
                    loader.preview(count=2)
                seen.append((images.tobytes(), loader.state_dict()))
        return seen

    assert run(True) == run(False)


def test_a_preview_picks_among_the_loaders_samples_without_listing_them(mixed_images, tiles, monkeypatch):
    monkeypatch.delattr(Population, "all_indices")  # It takes 8 GB for a billion samples.
    Loader(mixed_images, indices=[20, 3, 11], pipelines={"image": [ResizeRGBImageDecoder(4)], "label": None}).preview()
    assert [tile.caption for tile in tiles] == ["sample 3", "sample 11", "sample 20"]


def test_a_preview_needs_an_image(numbers):
    with pytest.raises(StokerError, match="needs an output that is an image, but 'n' is int64"):
        Loader(numbers).preview()


@pytest.fixture(params=["generated", "coco"])
def annotated_folder(request, tmp_path):
    if request.param == "coco":
        return request.getfixturevalue("real_data") / "coco"
    for part in ("images", "masks", "boxes"):
        (tmp_path / part).mkdir()
    for seed in range(10):
        image, mask, _ = scene(90, 120, seed)
        Image.fromarray(image).save(tmp_path / f"images/{seed}.jpg")
        Image.fromarray(mask).save(tmp_path / f"masks/{seed}.png")
        (tmp_path / f"boxes/{seed}.txt").write_text("3 0.5 0.5 0.2 0.4\n" * (seed % 3))
    return tmp_path


@pytest.mark.parametrize("name", ["segmentation", "detection"])
def test_the_example_learns(name, annotated_folder, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    losses = example["main"](annotated_folder, tmp_path)
    assert np.mean(losses[-2:]) < 0.9 * losses[0]
    assert np.asarray(Image.open(tmp_path / f"{name}.png")).std() > 10


def test_patches_are_shown_as_the_image_that_they_are_cut_from(tmp_path, tiles):
    path = write_scenes(tmp_path / "a.stoker", [scene(32, 48, seed, count=1) for seed in range(2)])
    pipelines = {"image": PipelineSpec("image", PatchRGBImageDecoder(8, 24)), "grid": [GeometryDecoder(values="grid")]}
    loader = Loader(path, pipelines=pipelines)
    loader.preview()
    patches, _, boxes, grid = next(iter(loader))
    assert grid.tolist() == [[4, 6]] * 2
    assert np.array_equal(
        [tile.pixels for tile in tiles], patches.reshape(2, 4, 6, 8, 8, 3).swapaxes(2, 3).reshape(2, 32, 48, 3)
    )
    assert np.array_equal([tile.boxes for tile in tiles], boxes) and tiles[0].mask.shape == (32, 48)
