"""Users' own operations, in each of the ways that they can run."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import load
from support.operations import MODES, Custom, add_one

from stoker import Loader, PipelineError
from stoker.fields.decoders import IntDecoder
from stoker.pipeline import AllocationQuery, Compiler, Operation, memcpy
from stoker.transforms import ToTensor

every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
compiled_modes = pytest.mark.parametrize("per_sample", [True, False])


def run(path, *operations, **options):
    return load(path, [IntDecoder(), *operations], field="n", **options)


def test_compiled_and_python_operations_follow_each_other_in_any_order(numbers):
    modes = [*MODES.values(), *reversed(MODES.values())]
    compiled = Compiler.compile(add_one)
    chain = [Custom(compiled if mode["compiled"] else add_one, **mode) for mode in modes]
    assert run(numbers, *chain, batch_size=7)[:, 0].tolist() == list(range(8, 108))


@compiled_modes
def test_a_compiled_operation_after_to_tensor_gives_a_tensor(numbers, per_sample):
    (batch,) = next(iter(Loader(numbers, 4, pipelines={"n": [IntDecoder(), ToTensor(), Custom(add_one, per_sample)]})))
    assert torch.equal(batch, torch.tensor([[1], [2], [3], [4]]))


def test_a_per_sample_operation_joins_the_decoders_chain(numbers):
    text = Loader(numbers, pipelines={"n": [IntDecoder(), Custom(add_one, per_sample=True)]}).explain()
    assert "without the GIL" in text and "Custom (compiled)" in text and "Stage 2" not in text


def test_other_operations_see_whole_batches_cut_to_length(numbers):
    def lengths(batch, dst):
        dst[:, 0], dst[:, 1] = len(batch), len(dst)
        return dst

    assert run(numbers, Custom(lengths, shape=(2,)), batch_size=64).tolist() == [[64, 64]] * 64 + [[36, 36]] * 36


@every_mode
def test_dst_arrives_zeroed_and_indices_are_the_datasets(numbers, mode):
    def mark(batch, dst, indices):
        for i in range(len(batch)):
            dst[i, indices[i] % 3] += indices[i]
        return dst

    mark.with_indices = True
    chosen = np.arange(99, 0, -2)
    expected = np.eye(3, dtype=int)[chosen % 3] * chosen[:, None]
    np.testing.assert_array_equal(
        run(numbers, Custom(mark, shape=(3,), **mode), indices=chosen, batch_size=2), expected
    )


def test_a_result_may_be_the_input_a_new_array_or_a_strided_view(numbers):
    def spread(batch, dst):
        return batch + np.arange(3)

    def in_place(batch, dst):
        batch[0, 0] = -1
        return batch

    def backwards(batch, dst):
        return batch[:, ::-1]

    chain = [Custom(function, per_sample=True, shape=(3,)) for function in (spread, in_place, backwards)]
    assert run(numbers, *chain).tolist() == [[n + 2, n + 1, -1] for n in range(100)]


@compiled_modes
def test_a_tuple_of_queries_gives_a_tuple_of_buffers(numbers, per_sample):
    class Halve(Operation):
        def declare_state_and_memory(self, previous_state):
            queries = AllocationQuery((1,), np.int64), AllocationQuery((1,), np.float32)
            return replace(previous_state, dtype=np.float32), queries

        def generate_code(self):
            def halve(batch, dst):
                scratch, out = dst
                memcpy(batch, scratch)
                for i in range(len(batch)):
                    out[i, 0] = scratch[i, 0] / 2
                return out

            return halve

    Halve.per_sample = per_sample
    np.testing.assert_array_equal(run(numbers, Halve())[:, 0], np.arange(100, dtype=np.float32) / 2, strict=True)


@every_mode
@pytest.mark.parametrize("kind", [ValueError, StopIteration])
def test_an_exception_arrives_at_its_own_batch_and_the_next_epoch_works(numbers, mode, kind):
    def picky(batch, dst, context):
        for i in range(len(batch)):
            if batch[i, 0] == context.settings["refused"]:
                raise kind("not this one")
        return batch

    class Picky(Custom):
        refused = 25

        def settings(self):
            return {"refused": self.refused}

    operation = Picky(picky, with_context=True, **mode)
    loader, seen = Loader(numbers, 10, pipelines={"n": [IntDecoder(), operation]}), []
    with pytest.raises(PipelineError, match=r"numbers.stoker, field 'n', Picky, .*25.*not this one") as caught:
        for (batch,) in loader:
            seen += batch[:, 0].tolist()
    assert seen == list(range(20)) and isinstance(caught.value.__cause__, kind)
    operation.refused = -1
    assert sum(len(batch) for (batch,) in loader) == 100


@every_mode
def test_an_error_reported_through_the_context_names_its_sample(numbers, mode):
    def check(batch, dst, context):
        for i in range(len(batch)):
            if batch[i, 0] == 42:
                context.fail(i, 1, batch[i, 0] * 2)
        return batch

    class Check(Custom):
        def describe_error(self, code, value):
            return f"twice it is {value}"

    with pytest.raises(PipelineError, match="Check, sample 42: twice it is 84"):
        run(numbers, Check(check, with_context=True, **mode))


def test_indexing_out_of_bounds_is_an_error(numbers):
    def stray(batch, dst):
        dst[0, 1_000_000] = 1
        return dst

    with pytest.raises(PipelineError, match="sample 0: IndexError"):
        run(numbers, Custom(stray, per_sample=True))


@pytest.mark.parametrize("compiled", [True, False])
def test_a_result_that_is_not_as_declared_is_refused(numbers, compiled):
    with pytest.raises(PipelineError, match=r"Custom.*declare"):
        run(numbers, Custom(lambda batch, dst: batch, per_sample=True, compiled=compiled, shape=(5,)))
    with pytest.raises(PipelineError, match=r"Custom.*declare"):
        run(numbers, Custom(lambda batch, dst: batch, per_sample=True, compiled=compiled, dtype=np.float64))


def test_forgetting_to_return_the_batch_is_an_error(numbers):
    with pytest.raises(PipelineError, match="must return the batch"):
        run(numbers, Custom(lambda batch, dst: None, compiled=False))


@compiled_modes
def test_code_that_cannot_compile_fails_at_construction_and_runs_with_the_compiler_off(numbers, per_sample):
    def plain(batch, dst):
        threading.current_thread()
        return batch

    with pytest.raises(PipelineError, match=rf"(?s)Custom.*line {plain.__code__.co_firstlineno + 1}.*jit_mode=False"):
        Loader(numbers, pipelines={"n": [Custom(plain, per_sample)]})
    Compiler.set_enabled(False)
    try:
        assert run(numbers, Custom(plain, per_sample))[:, 0].tolist() == list(range(100))
    finally:
        Compiler.set_enabled(True)


def test_memcpy_checks_its_bounds():
    compiled = Compiler.compile(lambda source, target: memcpy(source, target))
    for copy in (memcpy, compiled):
        target = np.zeros(3, np.uint16)
        copy(np.array([1, 0, 2, 0], np.uint8), target)
        assert target.tolist() == [1, 2, 0]
        with pytest.raises(ValueError, match="bytes"):
            copy(np.zeros(7, np.uint8), target)


def draw_with_context(batch, dst, context):
    for i in range(len(batch)):
        dst[i, 0], dst[i, 1], dst[i, 2] = context.uniform(i, 0), context.integer(i, 1, 3, 6), context.normal(i, 2)
    return dst


def test_context_draws_are_the_same_however_the_operation_runs(numbers):
    results = [
        run(numbers, Custom(draw_with_context, shape=(3,), dtype=float, with_context=True, **mode), batch_size=size)
        for size, mode in zip((3, 7, 16, 100), MODES.values(), strict=True)
    ]
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])


def test_context_draws_have_their_distributions_and_differ_for_repeats(numbers):
    operation = Custom(draw_with_context, per_sample=True, shape=(3,), dtype=float, with_context=True)
    uniform, integer, normal = run(numbers, operation, indices=[5] * 20_000, batch_size=4096).T
    assert np.abs(np.sort(uniform) - np.linspace(0, 1, 20_000)).max() < 0.015
    np.testing.assert_allclose(np.bincount(integer.astype(int)) / 20_000, [0, 0, 0, 1 / 3, 1 / 3, 1 / 3], atol=0.015)
    assert (
        abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03 and abs(np.corrcoef(uniform, integer)[0, 1]) < 0.03
    )


@compiled_modes
def test_np_random_in_compiled_code_follows_the_seed(numbers, per_sample):
    @Compiler.compile
    def noise(batch, dst):
        for i in range(len(batch)):
            dst[i, 0] = np.random.randint(0, 1 << 30)
        return dst

    first, again, other = (
        run(numbers, Custom(noise, per_sample), seed=seed, num_workers=workers, batch_size=size)
        for seed, workers, size in ((1, 1, 8), (1, 3, 5 if per_sample else 8), (2, 1, 8))
    )
    assert (first == again).all() and len(np.unique([first, other])) == 200


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"m": []}, "no field 'm'; its fields are 'n'"),
        ({"m": None}, "no field 'm'; its fields are 'n'"),
        ({"n": [ToTensor]}, r"ToTensor is a class"),
        ({"n": [3]}, "not a stoker.pipeline.Operation"),
        ({"n": ToTensor()}, "list of operations"),
        ({"n": [ToTensor(), IntDecoder()]}, "IntDecoder is a decoder, so it must come first"),
        ({"n": [Custom(add_one, shape=(-2,))]}, "Custom: a shape is"),
        ({"n": [Custom(None)]}, "Custom: generate_code must return a function"),
    ],
)
def test_a_pipeline_that_cannot_work_fails_at_construction(numbers, pipelines, message):
    with pytest.raises(PipelineError, match=message):
        Loader(numbers, pipelines=pipelines)
