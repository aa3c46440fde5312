"""`close()`, `with` blocks, and what loaders and datasets show of themselves."""

import gc
import logging
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from support import write
from support.operations import Custom

from stoker import Dataset, Loader, UsageError, WeightedOrder
from stoker.fields import NDArrayField


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("stoker")}


def is_held(path):
    descriptors = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    return str(path) in descriptors or str(path) in Path("/proc/self/maps").read_text()


@pytest.fixture
def rows(tmp_path):
    samples = [(np.full(4, n, np.int32),) for n in range(20)]
    return write(tmp_path / "rows.stoker", {"row": NDArrayField(np.int32, (4,))}, samples)


@pytest.mark.parametrize("os_cache", [True, False])
def test_leaving_a_with_block_ends_the_threads_and_keeps_batches_and_state(rows, os_cache):
    before = loader_threads()
    with Loader(rows, 2, os_cache=os_cache) as loader:
        batches = iter(loader)
        (first,) = next(batches)
        assert loader_threads() - before
    assert not loader_threads() - before
    assert first[:, 0].tolist() == [0, 1] and loader.state_dict()["position"] == 2
    for use in (lambda: next(batches), lambda: iter(loader), loader.explain, lambda: loader.filter("row", np.any)):
        with pytest.raises(UsageError, match=r"rows\.stoker is closed"):
            use()
    loader.close()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")
@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("kind", [Loader, Dataset])
def test_closing_releases_the_file(rows, kind, os_cache):
    with kind(rows, os_cache=os_cache) as reader:
        next(iter(reader))
        assert is_held(rows)
    gc.collect()
    assert not is_held(rows)


def test_a_view_outlives_its_closed_dataset(rows):
    with Dataset(rows) as dataset:
        view = dataset.view("row", 7)
    assert view.tolist() == [7] * 4 and len(dataset) == 20
    with pytest.raises(UsageError, match="closed"):
        dataset[0]


def test_a_finished_iterator_stays_finished_after_closing(numbers):
    with Loader(numbers, 50) as loader:
        batches = iter(loader)
        assert len(list(batches)) == 2
    assert list(batches) == []


def test_an_operation_may_close_its_own_loader(numbers):
    may_close = threading.Event()

    def closing(batch, dst):
        may_close.wait(60)
        loader.close()
        return batch

    loader = Loader(numbers, 10, pipelines={"n": [Custom(closing, compiled=False)]})
    batches = iter(loader)
    may_close.set()
    with pytest.raises(UsageError, match="is closed"):
        list(batches)


def test_a_copy_of_a_closed_loader_is_open(numbers):
    with Loader(numbers, 50) as loader:
        pass
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 2


def test_reprs_say_what_is_loaded(numbers):
    loader = Loader(numbers, 8, order="random", seed=3, rank=1, world_size=2)
    expected = f"<Loader {numbers}: n in batches of 8; random, of all samples, rank 1 of 2; seed 3, next epoch 0>"
    assert repr(loader) == expected
    assert repr(Dataset(numbers)) == f"<Dataset {numbers}: 100 samples of n>"
    assert repr(WeightedOrder([1.0] * 10_000, num_samples=5)) == "WeightedOrder(<10,000 weights>, num_samples=5)"


def test_a_notebook_shows_an_explanation_once(numbers, capsys):
    text = Loader(numbers).explain()
    text._ipython_display_()  # What IPython calls in place of showing a cell's result.
    assert isinstance(text, str) and capsys.readouterr().out == text + "\n"


def test_debug_output_goes_through_logging(numbers, caplog, capsys):
    loader = Loader(numbers)
    capsys.readouterr()
    with caplog.at_level(logging.DEBUG, "stoker"):
        list(loader)
    assert f"{numbers}: epoch 0 starts at position 0" in caplog.messages and not capsys.readouterr().out
