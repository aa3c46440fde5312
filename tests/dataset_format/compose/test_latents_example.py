"""The example that computes a column with a model, on several ranks."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support import encode, picture
from support.augmenting import one_torch_thread  # noqa: F401
from support.jobs import torchrun

from stoker import Dataset, DatasetWriter, Join, UsageError
from stoker.fields import ImageField, IntField

EXAMPLE = Path(__file__).parents[3] / "examples" / "add_latents.py"


def write_photos(path, count):
    writer = DatasetWriter(path, {"image": ImageField(), "label": IntField()}, num_workers=1, progress=False)
    samples = [(encode(picture(70, 90, n)), n) for n in range(count)]
    writer.from_iterable(samples, keys=[f"{n}.jpg" for n in range(count)])
    return path.read_bytes()


def assert_each_image_has_its_latent(folder):
    example = runpy.run_path(str(EXAMPLE))
    ((images,),) = example["image_loader"](Dataset(folder / "train.stoker"))
    joined = Dataset(Join(folder / "train.stoker", folder / "train-latents-*.stoker"))
    assert list(joined.fields) == ["image", "label", "latent"]
    np.testing.assert_allclose(joined.column("latent"), example["load_encoder"]()(images).detach(), atol=2e-3)


@pytest.mark.parametrize(("count", "ranks"), [(11, 3), (2, 3)])
def test_the_ranks_shards_join_with_the_untouched_images(tmp_path, count, ranks):
    before = write_photos(path := tmp_path / "train.stoker", count)
    main = runpy.run_path(str(EXAMPLE))["main"]
    for rank in range(ranks - 1):
        main(path, rank, ranks)
    with pytest.raises(UsageError, match="cannot be joined by position"):
        Dataset(Join(path, tmp_path / "train-latents-*.stoker"))
    main(path, ranks - 1, ranks)
    assert_each_image_has_its_latent(tmp_path)
    assert path.read_bytes() == before


@pytest.mark.integration
def test_it_runs_under_torchrun(tmp_path):
    write_photos(tmp_path / "train.stoker", 7)
    status, output = torchrun(tmp_path, 2, EXAMPLE, "train.stoker")
    assert status == 0, output
    assert len(list(tmp_path.glob("train-latents-*"))) == 2
    assert_each_image_has_its_latent(tmp_path)
