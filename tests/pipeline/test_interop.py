import gc
import weakref

import numpy as np
import pytest
import torch

from stoker import UsageError
from stoker.interop import CudaArrayView, convert_dtype, convert_tensor, is_embedding, torch_dtype

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("name", NAMES.split())
def test_every_spelling_of_a_dtype_converts_both_ways(name):
    in_numpy, in_torch = np.dtype(name), getattr(torch, name)
    for spelling in (name, f"torch.{name}", in_numpy, in_numpy.type, in_numpy.str, in_torch):
        assert isinstance(convert_dtype(spelling, to="np"), np.dtype)
        assert convert_dtype(spelling, to="np") == in_numpy
        assert convert_dtype(spelling, to="pt") is torch_dtype(spelling) is in_torch


def test_torchs_aliases_keep_torchs_meaning():
    assert (torch_dtype("torch.float"), convert_dtype("torch.long", "np")) == (torch.float32, np.int64)
    assert (torch_dtype("bfloat16"), torch_dtype(">f4")) == (torch.bfloat16, torch.float32)


def test_none_passes_through():
    assert convert_dtype(None, "np") is convert_dtype(None, "pt") is torch_dtype(None) is convert_tensor(None) is None


@pytest.mark.parametrize(
    ("dtype", "to", "message"),
    [
        (torch.bfloat16, "np", "NumPy has no counterpart of the dtype bfloat16"),
        (torch.qint8, "np", "NumPy has no counterpart of the dtype qint8"),
        (object, "pt", "torch has no counterpart of the dtype object"),
        ("torch.zeros", "pt", "'torch.zeros' is not a dtype"),
        ("float33", "np", "'float33' is not a dtype"),
        ("float32", "tf", "to must be one of 'np', 'pt'"),
    ],
)
def test_a_dtype_without_a_counterpart_is_named(dtype, to, message):
    with pytest.raises(UsageError, match=message):
        convert_dtype(dtype, to)


class Exporter:
    """Another library's array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, Exporter, lambda array: array.__dlpack__()])
@pytest.mark.parametrize("options", [{}, {"device": "cpu", "dtype": "float32"}])
def test_nothing_is_copied_where_nothing_changes(wrap, options):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)[1:, ::2].T
    tensor, again = convert_tensor(wrap(array), "pt", **options), convert_tensor(wrap(array), "np", **options)
    assert tensor.data_ptr() == again.ctypes.data == array.ctypes.data
    assert tensor.tolist() == again.tolist() == array.tolist()


def test_a_tensor_keeps_its_gradient_and_an_array_leaves_it():
    tensor = torch.ones(2, requires_grad=True)
    assert convert_tensor(tensor) is tensor
    assert convert_tensor(tensor, "np").ctypes.data == tensor.data_ptr()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "array",
    [
        np.frombuffer(np.arange(3, dtype=np.int32).tobytes(), np.int32),
        np.frombuffer(bytearray(b"\0" + np.arange(3, dtype=np.int32).tobytes()), np.int32, offset=1),
        np.arange(3, dtype=">i4"),
        np.arange(2, -1, -1, dtype=np.int32)[::-1],
        np.array([(i, 9) for i in range(3)], "i4,u1")["f0"],
    ],
    ids=["read-only", "unaligned", "big-endian", "reversed", "member"],
)
def test_what_torch_cannot_view_is_copied_with_the_same_values(array):
    tensor = convert_tensor(array)
    assert (tensor.dtype, tensor.tolist()) == (torch.int32, [0, 1, 2])
    assert tensor.data_ptr() != array.ctypes.data
    assert convert_tensor(array, "np") is array


def test_lists_are_converted_and_stacked():
    assert convert_tensor([[1, 2], [3, 4]], dtype=np.float16).dtype == torch.float16
    assert convert_tensor([torch.ones(2), np.zeros(2, np.float32)], "np").tolist() == [[1, 1], [0, 0]]
    assert convert_tensor([], "np").shape == (0,)


def test_bfloat16_becomes_an_array_only_in_a_type_that_was_asked_for():
    tensor = torch.tensor([1.5], dtype=torch.bfloat16)
    assert convert_tensor(tensor, "np", dtype=np.float32).tolist() == [1.5]
    assert convert_tensor(np.array([3], np.uint16), dtype="bfloat16").tolist() == [3]
    with pytest.raises(UsageError, match="no counterpart of the dtype bfloat16"):
        convert_tensor(tensor, "np")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"],), "but got list"),
        (([[1], [1, 2]],), "equal lengths"),
        (([torch.ones(1), torch.ones(2)],), "cannot be stacked"),
        (([1], "np", "cuda"), "cannot be on cuda"),
        (([1], "pt", "gpu"), "'gpu' is not a device"),
        (([1], "pt", "cuda:99"), "cuda:99 was asked for"),
        (([1], "tf"), "return_tensors must be one of"),
    ],
)
def test_what_cannot_be_converted_is_explained(arguments, message):
    with pytest.raises(UsageError, match=message):
        convert_tensor(*arguments)


def test_embeddings_are_floating_point_arrays_and_tensors():
    assert all(map(is_embedding, [np.zeros(2, np.float16), torch.zeros(2, 3), torch.zeros(1, dtype=torch.bfloat16)]))
    assert not any(map(is_embedding, [np.zeros(2, int), torch.zeros(2).long(), np.zeros(1, complex), [0.5], "a", None]))


@pytest.mark.parametrize(("dtype", "typestr"), [(torch.float16, "<f2"), ("uint8", "|u1"), (np.bool_, "|b1")])
def test_a_cuda_view_has_the_complete_interface(dtype, typestr):
    interface = CudaArrayView(4096, [2, np.int64(3)], dtype).__cuda_array_interface__
    assert interface == {"version": 3, "shape": (2, 3), "typestr": typestr, "data": (4096, False), "strides": None}
    assert CudaArrayView(4096, (0, 3), dtype).__cuda_array_interface__["data"] == (0, False)


def test_a_cuda_view_keeps_its_owner_alive():
    owner = torch.zeros(1)
    view, alive = CudaArrayView(4096, 1, "f4", owner), weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((16, (2,), torch.bfloat16), "bfloat16"), ((0, (2,), "f4"), "pointer is 0"), ((16, (-2,), "f4"), "at least 0")],
)
def test_a_cuda_view_refuses_what_the_interface_cannot_say(arguments, message):
    with pytest.raises(UsageError, match=message):
        CudaArrayView(*arguments)
