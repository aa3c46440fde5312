"""An order that needs one field of every sample keeps no copy of the index."""

import gc
import tracemalloc

import pytest
from support import write

from stoker import BucketedOrder, ClassBalancedOrder, Loader
from stoker.fields import IntField

COUNT = 12_000


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, fields = tmp_path_factory.mktemp("index"), {name: IntField() for name in "nabcd"}
    samples = [(number % 7, 0, 0, 0, 0) for number in range(COUNT)]
    return write(folder / "set.stoker", fields, samples, shard_size="300kB"), write(folder / "one", fields, samples)


def memory_held(make):
    make()
    tracemalloc.start()
    try:
        loader = make()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], loader
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("sharded", "os_cache"), [(True, True), (False, False)])
@pytest.mark.parametrize(("order", "documented"), [(ClassBalancedOrder("n"), 8), (BucketedOrder("n"), 16)])
def test_orders_take_the_documented_memory_wherever_the_index_is(sources, sharded, os_cache, order, documented):
    source, options = sources[not sharded], {"batch_size": 4000, "num_workers": 1, "seed": 0, "with_indices": True}
    plain, _ = memory_held(lambda: Loader(source, os_cache=os_cache, **options))
    held, loader = memory_held(lambda: Loader(source, os_cache=os_cache, order=order, **options))
    assert (held - plain) / COUNT < documented + 2
    expected = Loader(sources[1], order=order, **options)
    assert [batch[-1].tolist() for batch in loader] == [batch[-1].tolist() for batch in expected]
