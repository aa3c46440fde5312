"""`filter`, `recompile`, `batches_ahead`, progressive resizing, `skip_damaged` and `stats`."""

import inspect
import itertools
import threading
import types
import warnings
from dataclasses import replace

import numpy as np
import pytest
from numba.core import event
from support.geometry import scene, write_scenes
from support.numbered import augmented, epoch, numbered_file, seen

from stoker import CorruptDatasetError, Dataset, Loader, PipelineError, PipelineSpec, StokerError, UsageError
from stoker.dataset_format.layout import TRAILER
from stoker.fields.decoders import IntDecoder, MaskDecoder, RandomResizedCropRGBImageDecoder
from stoker.loader.report.stats import Stopwatch
from stoker.pipeline import Operation
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return numbered_file(tmp_path_factory.mktemp("options"), 20)


class Call(Operation):
    """Runs what `make()` returns on each batch, as Python."""

    def __init__(self, make):
        self.make = make

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=False), None

    def generate_code(self):
        function = self.make()
        return lambda batch, dst: function(batch)


def test_positional_arguments_are_in_ffcvs_order():
    parameters = inspect.signature(Loader).parameters.values()
    assert " ".join(parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY) == (
        "fname batch_size num_workers os_cache order distributed seed indices pipelines custom_fields drop_last "
        "batches_ahead recompile"
    )


def test_filter_keeps_the_matching_samples_and_everything_else(path):
    loader = augmented(path, 3, order="random", drop_last=True, as_dict=True)
    filtered = loader.filter("label", lambda label: label >= 13)
    assert filtered.indices.tolist() == list(range(13, 20))
    batches = [(batch["image"], batch["label"]) for batch in filtered]
    assert len(batches) == 2
    assert set(seen(batches)) < set(seen(augmented(path))[13:])
    assert (len(loader), loader.next_epoch) == (6, 0)


def test_filter_on_a_subset_gives_samples_not_positions(path):
    loader = Loader(path, indices=[17, 4, 9, 4, 12]).filter("label", lambda label: label % 2 == 0)
    assert epoch(loader) == [4, 4, 12]
    assert epoch(loader.filter("label", lambda label: label > 5)) == [12]
    assert epoch(loader.filter("label", lambda label: False)) == []


def test_filter_sees_what_the_pipeline_gives_even_for_a_dropped_field(path):
    negated = Loader(path, pipelines={"label": [IntDecoder(), Call(lambda: np.negative)]})
    assert negated.filter("label", lambda label: label[0] == -3).indices.tolist() == [3]
    wanted = [index for index in range(20) if Dataset(path)[index][0][0, 0, 0] > 127]
    filtered = Loader(path, pipelines={"image": None}).filter("image", lambda image: image[0, 0, 0] > 127)
    assert [label for (labels,) in filtered for label in labels.tolist()] == wanted


def test_filter_scans_all_samples_on_each_rank(path):
    loaders = [Loader(path, rank=rank, world_size=2).filter("label", lambda label: label < 6) for rank in (0, 1)]
    assert [epoch(loader) for loader in loaders] == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("mask", [{}, {"mask": [MaskDecoder("image")]}])
def test_filter_sees_a_mask_as_it_follows_its_image(tmp_path, mask):
    path = write_scenes(tmp_path / "a.stoker", [scene(50 + seed, 70, seed) for seed in range(12)])
    loader = Loader(path, seed=0, pipelines={"image": [RandomResizedCropRGBImageDecoder(16)], "boxes": None, **mask})
    wanted = [index for index, labels in enumerate(next(iter(loader))[1]) if (labels == 1).any()]
    assert 0 < len(wanted) < 12
    assert loader.filter("mask", lambda labels: (labels == 1).any()).indices.tolist() == wanted


def test_filter_sees_an_output_that_branches_off_another(path):
    decoder = IntDecoder()
    pipelines = {"label": [decoder], "negated": PipelineSpec(decoder, transforms=[Call(lambda: np.negative)])}
    loader = Loader(path, pipelines=pipelines)
    assert loader.filter("negated", lambda label: label[0] == -3).indices.tolist() == [3]
    assert loader.filter("label", lambda label: label[0] == 4).indices.tolist() == [4]


def test_filter_and_preview_refuse_a_replaced_file(tmp_path):
    loader = Loader(numbered_file(tmp_path, 6))
    numbered_file(tmp_path, 7)
    for look in (lambda: loader.filter("label", lambda label: label < 3), loader.preview):
        with pytest.raises(StokerError, match="was replaced"):
            look()


def test_filter_names_what_it_cannot_do(path):
    with pytest.raises(UsageError, match="no field 'class' to filter by; there are 'image', 'label'"):
        Loader(path).filter("class", bool)
    with pytest.raises(UsageError, match="sampler"):
        Loader(path, sampler=[1]).filter("label", bool)


@pytest.mark.parametrize(("recompile", "expected"), [(False, 1), (True, 2)])
def test_only_recompile_generates_code_again(path, recompile, expected):
    class Add(Operation):
        amount = 1

        def declare_state_and_memory(self, previous_state):
            return previous_state, None

        def generate_code(self):
            amount = self.amount

            def add(labels, dst):
                labels[0, 0] += amount
                return labels

            return add

    add = Add()
    loader = Loader(path, indices=[0], recompile=recompile, pipelines={"label": [IntDecoder(), add]})
    add.amount = 2
    assert epoch(loader) == [[expected]]


@pytest.mark.parametrize("batches_ahead", [0, 1, 4])
def test_batches_ahead_is_how_many_are_prepared_unasked(path, batches_ahead):
    prepared = threading.Semaphore(0)
    counting = Call(lambda: lambda batch: (prepared.release(), batch)[1])
    loader = Loader(path, 2, batches_ahead=batches_ahead, pipelines={"label": [IntDecoder(), counting]})
    batches = iter(loader)
    first = next(batches)
    assert all(prepared.acquire(timeout=60) for _ in range(1 + batches_ahead))
    assert not prepared.acquire(timeout=0.05)
    assert epoch([first, *batches]) == [[label] for label in range(20)]


def test_progressive_resizing_compiles_nothing(path):
    def build(decoder):
        operations = [decoder, RandomHorizontalFlip(), NormalizeImage(128, 64), ToTensor(), ToTorchImage()]
        return Loader(path, 8, seed=0, pipelines={"image": operations})

    decoder = RandomResizedCropRGBImageDecoder((8, 8))
    loader = build(decoder)
    small = list(loader)
    decoder.output_size = (24, 16)
    with event.install_recorder("numba:compiler_lock") as recorder:
        large = list(loader)
    assert not recorder.buffer
    assert (small[0][0].shape, large[0][0].shape) == ((8, 3, 8, 8), (8, 3, 24, 16))
    fresh = build(RandomResizedCropRGBImageDecoder((24, 16)))
    fresh.set_epoch(1)
    assert seen(large) == seen(fresh)


def test_the_batch_size_can_change_between_epochs(path):
    loader = Loader(path, 4)
    list(loader)
    loader.batch_size = 15
    assert ([len(labels) for _, labels in loader], len(loader)) == ([15, 5], 2)


def damaged_file(folder, indices):
    path = numbered_file(folder, 20)
    data, dataset = bytearray(path.read_bytes()), Dataset(path)
    for index in indices:
        data[data.index(dataset[index][0].tobytes()) + 100] ^= 1
    (folder / "damaged.stoker").write_bytes(data)
    return folder / "damaged.stoker"


def skips_in(warned, path):
    """Warnings are recorded from the whole process: from other threads, and from whatever is being collected."""
    return [warning for warning in warned if str(path) in str(warning.message)]


@pytest.mark.parametrize("os_cache", [True, False])
def test_damaged_samples_are_replaced_and_reported_only_on_request(path, tmp_path, os_cache):
    damaged = damaged_file(tmp_path, [4, 5, 6, 7, 13])
    with pytest.raises(CorruptDatasetError, match="sample 4"):
        list(augmented(damaged))
    loader = augmented(damaged, skip_damaged=True, with_indices=True, os_cache=os_cache)
    with pytest.warns(RuntimeWarning, match=r"damaged.stoker, sample \d+, field 'image'") as warned:
        batches = list(loader)
        list(loader)
    assert len(skips_in(warned, damaged)) == 5
    assert {index: error.field for index, error in loader.damaged.items()} == dict.fromkeys([4, 5, 6, 7, 13], "image")
    assert [batch[2].tolist() for batch in batches] == [batch[1].tolist() for batch in batches]
    for index, (found, intact) in enumerate(zip(seen(batches), seen(augmented(path)), strict=True)):
        assert found[0] not in loader.damaged if index in loader.damaged else found == intact
    assert loader.state_dict()["epoch"] == 2


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("choice", ["indices", "sampler"])
def test_stand_ins_come_from_the_samples_in_use_whatever_the_ranks(tmp_path, choice):
    damaged, options = damaged_file(tmp_path, [1, 2, 3]), {choice: range(6), "skip_damaged": True}
    whole = seen(augmented(damaged, **options))
    assert {label for label, _ in whole} == {0, 4, 5}
    assert seen(augmented(damaged, 1, rank=1, world_size=2, **options)) == whole[1::2]


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("os_cache", [True, False])
def test_a_damaged_index_row_in_a_later_shard_is_skipped_too(path, tmp_path, os_cache):
    data = bytearray(path.read_bytes())
    index_offset, end_of_index = TRAILER.unpack(data[-TRAILER.size :])[:2]
    data[index_offset + (end_of_index - index_offset) // 20 * 3 + 9] ^= 1
    (tmp_path / "second.stoker").write_bytes(data)
    loader = Loader([path, tmp_path / "second.stoker"], 8, os_cache=os_cache, skip_damaged=True, with_indices=True)
    indices = np.concatenate([batch[2] for batch in loader])
    assert np.flatnonzero(indices != np.arange(40)).tolist() == list(loader.damaged) == [23]
    assert "second.stoker" in str(loader.damaged[23])


def test_skipping_ends_with_an_error_if_nothing_is_intact(tmp_path):
    damaged = damaged_file(tmp_path, range(20))
    loader = augmented(damaged, skip_damaged=True)
    with warnings.catch_warnings(record=True) as warned, pytest.raises(CorruptDatasetError, match="cannot help"):
        warnings.simplefilter("always")
        list(loader)
    assert 0 < len(skips_in(warned, damaged)) <= 10


def test_skipping_does_not_hide_a_failing_operation(path):
    failing = Call(lambda: lambda batch: 1 / 0)
    with pytest.raises(PipelineError, match="ZeroDivisionError"):
        list(Loader(path, skip_damaged=True, pipelines={"label": [IntDecoder(), failing]}))


def test_stats_name_each_stage_of_the_latest_epoch(path):
    loader = Loader(path, 8, pipelines={"label": [IntDecoder(), Call(lambda: np.negative)]})
    assert (loader.stats().batches, loader.stats().wait_share) == (0, 0)
    list(loader)
    list(itertools.islice(loader, 2))
    stats = loader.stats()
    assert (stats.batches, stats.samples) == (2, 16)
    reading, decoding, *_, negating = stats.stages
    assert reading == "reading"
    assert negating.endswith("label: Call")
    assert "label: IntDecoder" in decoding
    assert min(stats.stages.values()) > 0
    assert 0 < stats.wait_share <= 1
    assert all(name in str(stats) for name in [*stats.stages, *stats.operations, "label: IntDecoder"])


def test_the_share_of_waiting_leaves_out_the_first_batch(monkeypatch):
    monkeypatch.setattr(
        "stoker.loader.report.stats.time", types.SimpleNamespace(perf_counter=iter([0, 5, 7, 9]).__next__)
    )
    stopwatch = Stopwatch()
    for asked in (0, 6, 9):
        stopwatch.record(asked, 4, [1, 1.5])
    stats = stopwatch.stats()
    assert (stats.first_batch, stats.elapsed, stats.wait_share, stats.stages) == (5, 4, 0.25, {"reading": 1.5})
