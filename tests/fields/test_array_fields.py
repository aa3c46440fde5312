import math

import numpy as np
import pytest
import torch
from support import load, write

from stoker import CorruptDatasetError, Dataset, Loader, PipelineError, PipelineSpec, StokerError, UsageError
from stoker.fields import BytesField, FloatField, IntField, JSONField, NDArrayField, TextField, TorchTensorField
from stoker.fields.decoders import BytesDecoder, FloatDecoder, IntDecoder, LengthDecoder, NDArrayDecoder

NUMPY_TYPES = sorted({np.dtype(np.dtype(code).str) for code in "?" + np.typecodes["AllInteger"] + "efdFD"}, key=str)


def random_bits(dtype, shape, seed=0):
    """Any bit pattern, NaNs with payloads included."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    high = 2 if dtype.kind == "b" else 256
    return rng.integers(0, high, math.prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def one_value(tmp_path, field, value):
    return Dataset(write(tmp_path / "one.stoker", {"x": field}, [(value,)]))[0][0]


@pytest.mark.parametrize("field_order", "<>")
@pytest.mark.parametrize("value_order", "<>")
def test_every_dtype_keeps_its_bits_in_either_byte_order(tmp_path, field_order, value_order):
    arrays = [random_bits(dtype, (5, 2, 3)) for dtype in NUMPY_TYPES]
    fields = {str(dtype): NDArrayField(dtype.newbyteorder(field_order), (2, 3)) for dtype in NUMPY_TYPES}
    given = [array.astype(array.dtype.newbyteorder(value_order)) for array in arrays]
    path = write(tmp_path / "a.stoker", fields, list(zip(*given, strict=True)))
    for array, batch, value in zip(arrays, next(iter(Loader(path))), Dataset(path)[3], strict=True):
        assert (batch.numpy().dtype, batch.shape, value.dtype) == (array.dtype, array.shape, array.dtype)
        assert batch.numpy().tobytes() == array.tobytes()
        assert value.tobytes() == array[3].tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.int16, torch.bool])
def test_tensors_come_back_as_tensors_of_their_dtype(tmp_path, dtype):
    values = torch.linspace(-3, 3, 24).reshape(6, 4).to(dtype)
    path = write(tmp_path / "a.stoker", {"x": TorchTensorField(dtype, (4,))}, list(values))
    (batch,), (sample,) = next(iter(Loader(path))), Dataset(path)[2]
    assert batch.dtype == sample.dtype == dtype
    assert torch.equal(batch.float(), values.float())
    assert torch.equal(sample.float(), values[2].float())


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble, [("a", ">i4"), ("b", "<f2", (2,)), ("c", "S3")]])
def test_types_that_torch_lacks_are_delivered_as_arrays(tmp_path, dtype):
    values = np.arange(12).reshape(4, 3).astype(dtype)
    path = write(tmp_path / "a.stoker", {"x": NDArrayField(dtype, (3,))}, list(values))
    (batch,) = next(iter(Loader(path)))
    assert isinstance(batch, np.ndarray)
    assert (batch == values).all()
    assert (Dataset(path)[1][0] == values[1]).all()


@pytest.mark.skipif(np.finfo(np.longdouble).nmant != 63, reason="only x87 numbers have padding")
def test_the_padding_of_long_doubles_does_not_reach_the_file(tmp_path):
    clean, dirty = np.zeros(2, np.longdouble), np.zeros(2, np.longdouble)
    dirty.view(np.uint8)[-1] = 0xAB
    first, second = (
        write(tmp_path / name, {"x": NDArrayField(np.longdouble, (2,))}, [value]).read_bytes()
        for name, value in [("a", clean), ("b", dirty)]
    )
    assert first == second


def test_a_long_double_of_another_machine_is_refused():
    with pytest.raises(StokerError, match="7 bits of mantissa"):
        NDArrayField.from_parameters({"dtype": "float128", "mantissa_bits": 7, "shape": []})


@pytest.mark.parametrize(
    "value",
    [
        [[0, 1, 2], [3, 4, 5]],
        torch.arange(6.0, requires_grad=True).reshape(2, 3),
        np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3)),
        np.arange(5, -1, -1, dtype=np.float32)[::-1].reshape(2, 3),
        torch.tensor([[0.0, 3], [1, 4], [2, 5]]).T,
    ],
)
def test_lists_tensors_and_strided_arrays_are_accepted(tmp_path, value):
    assert one_value(tmp_path, NDArrayField(np.float32, (2, 3)), value).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_integers_in_a_list_are_stored_exactly(tmp_path):
    assert one_value(tmp_path, NDArrayField(np.uint64, 2), [2**64 - 1, 1]).tolist() == [2**64 - 1, 1]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_shapes_without_axes_or_without_elements_work(tmp_path, shape):
    path = write(tmp_path / "a.stoker", {"x": NDArrayField(np.int16, shape)}, [np.full(shape, 7, np.int16)] * 3)
    assert np.array_equal(load(path, [NDArrayDecoder()], "x"), np.full((3, *shape), 7))
    assert Dataset(path)[0][0].shape == shape


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (NDArrayField(np.float32, (2,)), np.zeros(2), "expected dtype float32, but got float64"),
        (NDArrayField("bfloat16", (2,)), np.zeros(2, np.uint16), "expected dtype bfloat16, but got uint16"),
        (NDArrayField(np.uint16, (2,)), torch.zeros(2, dtype=torch.bfloat16), "uint16, but got bfloat16"),
        (NDArrayField(np.uint8, (2, 3)), np.zeros((3, 2), np.uint8), r"shape \(2, 3\), but got \(3, 2\)"),
        (NDArrayField(np.uint8, (2,)), [1, 2, 3], r"For lengths that vary, use \(None,\)"),
        (NDArrayField(np.uint8, (None, 2)), [1, 2], r"shape \(None, 2\), but got \(2,\)"),
        (NDArrayField(np.uint8, (2,)), [1, 256], "256 does not fit in uint8"),
        (NDArrayField(np.uint64, (2,)), [1, -1], "-1 does not fit in uint64"),
        (NDArrayField(np.int32, (2,)), [1, 1.5], "1.5 does not fit in int32"),
        (NDArrayField(np.int32, (2,)), [1, math.nan], "does not fit in int32"),
        (NDArrayField(np.float16, (2,)), [1, 1e9], "does not fit in float16"),
        (NDArrayField(np.float32, (2,)), [1, [2, 3]], "evenly nested"),
        (NDArrayField(np.float32, ()), "1", "but got str"),
        (NDArrayField(np.float32, ()), None, "but got NoneType"),
        (NDArrayField(np.int64, (2,)), np.ma.array([1, 2], mask=[0, 1]), "would lose its mask"),
        (IntField(), 1.5, "not a whole number"),
        (IntField(), 2**63, "does not fit"),
        (IntField(), "3", "expected a number"),
        (IntField(), np.arange(2), r"shape \(2,\)"),
        (FloatField(), 1j, "expected a number"),
        (BytesField(), "text", "Use TextField"),
        (BytesField(), np.zeros(2, np.float32), "Use NDArrayField"),
        (TextField(), b"bytes", "expected a str"),
        (TextField(), "\ud800", "not valid Unicode"),
        (JSONField(), {"a": {1}}, "contains a set"),
    ],
)
def test_a_wrong_value_is_refused_by_sample_and_field(tmp_path, field, value, message):
    with pytest.raises(UsageError, match=f"sample 0, field 'x': .*{message}"):
        one_value(tmp_path, field, value)


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        (object, (2,), "numbers or bools"),
        ("U3", (2,), "numbers or bools"),
        ("flaot32", (2,), "'flaot32' is not a dtype"),
        (None, (2,), "dtype must be given"),
        (np.uint8, (2, None), "only the first axis"),
        (np.uint8, (-1, 2), "None makes the first one free"),
        (np.uint8, (None, 0), "cannot be empty"),
        (np.uint8, None, "shape must be a tuple"),
        (np.uint8, (1 << 30, 1 << 30), "too large"),
    ],
)
def test_an_impossible_field_is_refused(dtype, shape, message):
    with pytest.raises(UsageError, match=message):
        NDArrayField(dtype, shape)


def test_scalars_are_flat_unless_their_decoder_is_named(tmp_path):
    ints, floats = [-(2**63), 2**63 - 1, True, 4.0, torch.tensor([5])], [0.1, -math.inf, 3, np.float16(2), 1e308]
    path = write(tmp_path / "a.stoker", {"i": IntField(), "f": FloatField()}, zip(ints, floats, strict=True))
    flat = next(iter(Loader(path)))
    assert [batch.tolist() for batch in flat] == [[-(2**63), 2**63 - 1, 1, 4, 5], floats]
    columns = next(iter(Loader(path, pipelines={"i": [IntDecoder()], "f": [FloatDecoder()]})))
    assert [(batch.dtype, batch.shape) for batch in columns] == [(np.int64, (5, 1)), (np.float64, (5, 1))]
    assert [type(value) for value in Dataset(path)[2]] == [int, float]


def test_bytes_of_unequal_length_are_padded_with_zeros_and_have_lengths(tmp_path):
    values = [b"\xff" * 5, b"", [1, 0], np.array([9], np.uint8)] * 8
    path = write(tmp_path / "a.stoker", {"x": BytesField()}, [(value,) for value in values])
    pipelines = {"x": [BytesDecoder()], "n": PipelineSpec("x", LengthDecoder())}
    for rows, lengths, indices in Loader(path, 3, pipelines=pipelines, with_indices=True, batches_ahead=0):
        assert [bytes(row) for row in rows] == [bytes(values[i]).ljust(5, b"\0") for i in indices]
        assert lengths.tolist() == [len(values[i]) for i in indices]


def test_json_comes_back_from_a_batch_a_row_and_a_dataset(tmp_path):
    values = [{"id": 1, "name": "é\0\ud800"}, [], None, 10, "a" * 50]
    path = write(tmp_path / "a.stoker", {"x": JSONField()}, [(value,) for value in values])
    (batch,) = next(iter(Loader(path)))
    assert JSONField.unpack(batch) == JSONField.unpack(batch.numpy()) == values
    assert JSONField.unpack(batch[0]) == Dataset(path)[0][0] == values[0]
    with pytest.raises(UsageError, match="whole rows"):
        JSONField.unpack(batch[:, :3])


def test_json_takes_numpy_and_torch_values(tmp_path):
    value = {"a": np.int64(1), "b": np.arange(2), "c": torch.tensor([0.5])}
    assert one_value(tmp_path, JSONField(), value) == {"a": 1, "b": [0, 1], "c": [0.5]}


def test_a_decoder_for_another_field_names_the_right_one(tmp_path):
    path = write(tmp_path / "a.stoker", {"x": NDArrayField(np.uint8, (2,))}, [([1, 2],)])
    with pytest.raises(PipelineError, match="Use NDArrayDecoder"):
        Loader(path, pipelines={"x": [FloatDecoder()]})


def test_a_value_of_the_wrong_size_is_damage_even_if_its_checksum_agrees(tmp_path):
    class Short(NDArrayField):
        def encode(self, destination, value, malloc):
            destination[0] = malloc(value)[0]

    path = write(tmp_path / "a.stoker", {"x": Short(np.float32, (4,))}, [16, 12, 16])
    for read in (lambda: list(Loader(path)), lambda: Dataset(path)[1]):
        with pytest.raises(CorruptDatasetError, match="sample 1, field 'x': the value's size"):
            read()
