import gc
import json
import pickle
import tempfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from support import picture, write

from stoker import CorruptDatasetError, Dataset, Loader, UsageError
from stoker.dataset_format.access.opening import open_storage
from stoker.fields import ImageField, IntField, NDArrayField, TextField
from stoker.tools import dump_dataset, write_dataset
from stoker.tools.inspection.export_tensors import export_safetensors
from stoker.tools.sources.base import SourceError, SourceOptions
from stoker.tools.sources.tensors import DTYPES, open_source

safetensors = pytest.importorskip("safetensors.torch")

X, Y = np.arange(30, dtype=np.float32).reshape(5, 2, 3), np.arange(5)


def convert(*sources, workers=1):
    output = sources[0].with_name("out.stoker")
    assert write_dataset.main([*map(str, sources), str(output), "--workers", str(workers)]) == 0
    return output


def columns(path):
    return next(iter(Loader(path, as_dict=True)))


def source_of(*paths):
    return open_source(list(paths), SourceOptions())


def test_every_dtype_comes_back_from_safetensors_bit_for_bit(tmp_path):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for dtype in [getattr(torch, name) for name in DTYPES.values() if hasattr(torch, name)]:
        for name, shape in [("flat", (7,)), ("é grid", (7, 3, 5))]:
            size = int(np.prod(shape)) * dtype.itemsize
            bits = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8, generator=generator)
            tensors[f"{name} {dtype}"] = bits.view(dtype).reshape(shape)
    tensors["flat torch.float64"].view(torch.int64)[0] = 0x7FF0000000000001  # A signalling NaN.
    tensors["empty"] = torch.zeros(7, 0)
    source, exported = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    safetensors.save_file(tensors, source, {"format": "pt"})
    output = convert(source)
    assert dump_dataset.main([str(output), "--export", str(exported)]) == 0
    assert exported.read_bytes() == source.read_bytes()
    for name, batch in columns(output).items():
        assert (batch.dtype, batch.shape) == (tensors[name].dtype, tensors[name].shape)
        assert name == "empty" or torch.equal(batch.view(torch.uint8), tensors[name].view(torch.uint8))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_array_of_an_npz_is_a_field(tmp_path, save):
    arrays = {"x": X.astype(">f4"), "f": np.asfortranarray(X), "y": Y.astype(">i8"), "name": np.array(list("abcdé"))}
    save(tmp_path / "a.npz", **arrays)
    output = convert(tmp_path / "a.npz", workers=2)
    assert {name: np.asarray(batch).tolist() for name, batch in columns(output).items()} == {
        name: array.tolist() for name, array in arrays.items()
    }
    assert [type(field) for field in Dataset(output).fields.values()] == [NDArrayField] * 2 + [IntField, TextField]


def test_npy_files_are_fields_named_for_their_files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    loaded = columns(convert(tmp_path / "x.npy", tmp_path / "y.npy"))
    assert np.array_equal(loaded["x"], X) and np.array_equal(loaded["y"], Y)


def test_tensors_of_one_name_are_joined_across_any_number_of_files(tmp_path):
    paths = [tmp_path / f"{number}.npz" for number in range(200)]
    for number, path in enumerate(paths):
        np.savez(path, y=np.full(number % 3, number))
    source = source_of(*paths)
    expected = np.repeat(np.arange(200), np.arange(200) % 3).tolist()
    for reader in (source, pickle.loads(pickle.dumps(source))):
        assert [reader[index][0] for index in range(len(reader))] == expected


@pytest.mark.parametrize("misalignment", [0, 1])
def test_aligned_data_is_viewed_in_place_and_unaligned_data_is_copied(tmp_path, misalignment):
    entry = {"x": {"dtype": "F32", "shape": X.shape, "data_offsets": [0, X.nbytes]}}
    header = json.dumps(entry).encode().ljust(120 + misalignment)
    path = tmp_path / "a.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + X.tobytes())
    source = source_of(path)
    (row,) = source[2]
    mapped = np.frombuffer(source._columns[0].parts[0].file.bytes(), np.uint8)
    assert (row.ctypes.data == mapped.ctypes.data + 128 + misalignment + X[:2].nbytes) == (misalignment == 0)
    assert row.flags.aligned
    assert np.array_equal(row, X[2])


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_neither_a_source_nor_an_export_is_held_in_memory(tmp_path, name):
    big, path = np.zeros((400, 100_000), np.uint8), tmp_path / name
    savers = {".npy": np.save, ".npz": np.savez_compressed}
    savers.get(path.suffix, lambda path, array: safetensors.save_file({"a": torch.from_numpy(array)}, path))(path, big)
    tracemalloc.start()
    try:
        export_safetensors(open_storage(convert(path)), tmp_path / "out.safetensors")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < big.nbytes / 2
    assert (tmp_path / "out.safetensors").stat().st_size > big.nbytes


def test_unpacked_members_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    np.savez_compressed(tmp_path / "a.npz", x=X)
    source = source_of(tmp_path / "a.npz")
    assert len(list(tmp_path.iterdir())) == 2
    del source
    gc.collect()
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:4]}, r"'x' in .* has \(5, 2, 3\), 'y' in .* has \(4,\)"),
        ({"x": X, "version": np.array(1)}, "'version' in .* is one number"),
        ({"x": np.array([[1], None], object)}, "'x' in .* holds pickled Python objects"),
        ({"x": np.zeros(2, "M8[s]")}, r"datetime64\[s\] \(2,\), which no field holds"),
    ],
)
def test_arrays_that_are_not_a_dataset_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(SourceError, match=message):
        source_of(tmp_path / "a.npz")


def test_first_axes_that_agree_only_in_their_sums_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y[:4])
    np.savez(tmp_path / "b.npz", x=X[:4], y=Y)
    with pytest.raises(SourceError, match=r"'x' in .*a.npz has \(5, 2, 3\), 'y' in .*a.npz has \(4,\)"):
        source_of(tmp_path / "a.npz", tmp_path / "b.npz")


def test_an_archive_with_more_than_arrays_is_not_called_a_pickle(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("README.txt", "notes")
    with pytest.raises(SourceError, match=r"holds 'README\.txt' beside its arrays"):
        source_of(tmp_path / "a.npz")


def test_parts_of_unequal_shape_give_both_shapes(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    np.savez(tmp_path / "b.npz", x=X[:, 0])
    with pytest.raises(SourceError, match=r"float32 \(5, 2, 3\), but .* float32 \(5, 3\)"):
        source_of(tmp_path / "a.npz", tmp_path / "b.npz")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.npy", lambda data: data[:-4], "has 116 bytes of data"),
        ("a.npy", lambda data: data.replace(b"(5,", b"(-5"), "damaged header"),
        ("a.npy", lambda data: data[:20], "damaged header"),
        ("a.npz", lambda data: data.replace(X[3].tobytes(), X[0].tobytes()), "cannot be unpacked"),
        ("a.safetensors", lambda data: data[:-4], "is damaged"),
        ("a.pt", lambda data: data, "torch.save"),
    ],
)
def test_a_damaged_or_pickled_source_is_refused(tmp_path, capsys, name, damage, message):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "a.npz", x=X)
    safetensors.save_file({"x": torch.from_numpy(X)}, tmp_path / "a.safetensors")
    torch.save({"x": torch.from_numpy(X)}, tmp_path / "a.pt")
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes()))
    assert write_dataset.main([str(path), str(tmp_path / "out.stoker")]) == 1
    errors = capsys.readouterr().err
    assert name in errors and message in errors


def test_images_of_one_size_export_as_a_tensor(tmp_path):
    images = np.stack([picture(6, 5, seed) for seed in range(3)])
    path = write(tmp_path / "a.stoker", {"image": ImageField(), "label": IntField()}, zip(images, Y, strict=False))
    export_safetensors(open_storage(path), tmp_path / "a.safetensors")
    exported = safetensors.load_file(tmp_path / "a.safetensors")
    assert np.array_equal(exported["image"], images) and exported["label"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        (TextField(), ["a"], "has the type 'text'"),
        (NDArrayField(np.complex128, ()), [1j], "holds complex128"),
        (NDArrayField(np.uint8, (None,)), [[1], [1, 2]], r"shape \(1,\), but sample 1 is uint8 \(2,\)"),
    ],
)
def test_a_field_that_is_no_tensor_is_not_exported(tmp_path, field, values, message):
    path = write(tmp_path / "a.stoker", {"x": field}, [(value,) for value in values])
    with pytest.raises(UsageError, match=f"field 'x' .*{message}"):
        export_safetensors(open_storage(path), tmp_path / "a.safetensors")
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_value_is_not_exported(tmp_path):
    path = write(tmp_path / "a.stoker", {"x": NDArrayField(np.float32, (2, 3))}, list(X))
    path.write_bytes(path.read_bytes().replace(X[3].tobytes(), X[0].tobytes()))
    with pytest.raises(CorruptDatasetError, match="sample 3, field 'x'"):
        export_safetensors(open_storage(path), tmp_path / "a.safetensors")
