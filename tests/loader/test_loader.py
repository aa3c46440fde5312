"""What a loader delivers."""

import copy

import numpy as np
import pytest
import torch
from support import MEAN, STD, load, write

from stoker import Loader, OrderOption, PipelineError, PipelineSpec, StokerError
from stoker.fields import IntField
from stoker.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage


def epoch(loader):
    return [int(n) for batch in loader for n in batch[0]]


def training_pipeline():
    decoder = RandomResizedCropRGBImageDecoder((32, 48))
    return [decoder, RandomHorizontalFlip(), NormalizeImage(MEAN, STD, np.float32), ToTensor(), ToTorchImage()]


def test_defaults_follow_torch(numbers):
    batches = list(Loader(numbers))
    assert [batch[0].shape for batch in batches] == [(32,), (32,), (32,), (4,)]
    assert torch.equal(torch.cat([batch[0] for batch in batches]), torch.arange(100))


def test_an_explicit_int_decoder_gives_a_column(numbers):
    assert load(numbers, [IntDecoder()], field="n").shape == (100, 1)


@pytest.mark.parametrize(("size", "drop_last", "count"), [(30, False, 4), (30, True, 3), (25, True, 4), (500, True, 0)])
def test_len_is_the_number_of_batches(numbers, size, drop_last, count):
    loader = Loader(numbers, size, drop_last=drop_last)
    assert len(loader) == len(list(loader)) == count


def test_an_empty_dataset_or_subset_has_no_batches(tmp_path, numbers):
    assert list(Loader(write(tmp_path / "empty.stoker", {"n": IntField()}, []), order=OrderOption.RANDOM)) == []
    assert list(Loader(numbers, indices=[])) == []


def test_each_iter_is_the_next_epoch_unless_one_is_chosen(numbers):
    loader = Loader(numbers, order=OrderOption.RANDOM, seed=0)
    epochs = [epoch(loader) for _ in range(3)]
    assert all(sorted(order) == list(range(100)) for order in epochs) and len({tuple(order) for order in epochs}) == 3
    loader.set_epoch(1)
    assert [epoch(loader), epoch(loader)] == epochs[1:]
    assert epoch(Loader(numbers, order=OrderOption.RANDOM, seed=1)) != epochs[1]


def test_indices_are_delivered_with_their_repeats(numbers):
    assert epoch(Loader(numbers, 2, indices=torch.tensor([9, 3, 9, 9, 0]))) == [9, 3, 9, 9, 0]
    assert sorted(epoch(Loader(numbers, 2, indices=[9, 3, 9], order=OrderOption.RANDOM))) == [3, 9, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": [0, 100]}, "100, which is out of range"),
        ({"indices": [-1]}, "-1, which is out of range"),
        ({"indices": [0.5]}, "integers"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batches_ahead": -1}, "batches_ahead"),
        ({"order": "backwards"}, "order must be one of"),
        ({"num_workers": "all"}, "num_workers"),
    ],
)
def test_wrong_arguments_fail_at_construction(numbers, options, message):
    with pytest.raises(StokerError, match=message):
        Loader(numbers, **options)


def test_outputs_come_in_field_order_then_extras_then_indices(mixed_images):
    pipelines = {"again": PipelineSpec("label", IntDecoder()), "image": None}
    label, again, indices = next(iter(Loader(mixed_images, 2, indices=[5, 3], pipelines=pipelines, with_indices=True)))
    assert (label.tolist(), again.tolist(), indices.tolist()) == ([5, 3], [[5], [3]], [5, 3])
    batch = next(iter(Loader(mixed_images, pipelines=pipelines, with_indices=True, as_dict=True)))
    assert list(batch) == ["label", "again", "indices"]


def test_a_plain_decoder_on_mixed_sizes_names_the_decoders_to_use(mixed_images):
    with pytest.raises(
        PipelineError, match=r"sizes differ.*RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder"
    ):
        Loader(mixed_images)


def test_a_decoder_of_another_field_is_refused(mixed_images):
    with pytest.raises(PipelineError, match=r"field 'image', IntDecoder: it decodes IntField"):
        Loader(mixed_images, pipelines={"image": [IntDecoder()]})


def test_pixels_do_not_depend_on_threads_batch_size_or_order(mixed_images):
    def by_label(**options):
        batches = list(Loader(mixed_images, pipelines={"image": training_pipeline()}, **options))
        images, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
        return images[labels.argsort()]

    expected = by_label(seed=3, num_workers=1, batch_size=24)
    assert torch.equal(by_label(seed=3, num_workers=64, batch_size=5, order=OrderOption.RANDOM), expected)
    assert not any(map(torch.equal, by_label(seed=4), expected))


def test_one_pipeline_dict_serves_two_loaders_untouched(mixed_images):
    pipelines = {"image": training_pipeline()}
    operations, attributes = list(pipelines["image"]), [copy.copy(vars(op)) for op in pipelines["image"]]
    first, second = (Loader(mixed_images, 8, seed=1, pipelines=pipelines) for _ in range(2))
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one[0], other[0]) and torch.equal(one[1], other[1])
    assert pipelines == {"image": operations}
    assert [list(vars(op)) for op in operations] == [list(before) for before in attributes]


def test_two_iterators_of_one_loader_are_independent(numbers):
    loader = Loader(numbers, 10)
    assert all(torch.equal(one[0], other[0]) for one, other in zip(loader, loader, strict=True))


def test_explain_shows_fusion_shapes_and_buffers(mixed_images, capsys):
    text = Loader(mixed_images, 10, pipelines={"image": training_pipeline()}).explain()
    assert "RandomResizedCropRGBImageDecoder + RandomHorizontalFlip + NormalizeImage (compiled)" in text
    assert "float32 (32, 48, 3) array, batch buffer of 184.3 kB" in text and "float32 (3, 32, 48) tensor" in text
    assert text in capsys.readouterr().out
