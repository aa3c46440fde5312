"""`stoker.ffcv_compat`: FFCV's names, defaults and ways of being extended."""

import importlib
import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from ffcv_scripts.list_api import describe
from PIL import Image
from support import encode, picture, write

import stoker
import stoker.ffcv_compat as ffcv

SCRIPTS = Path(__file__).parent / "ffcv_scripts"
#: Steps of FFCV's own engine that have no underscore. docs/ffcv.md lists them.
ABSENT = {
    "DatasetWriter.finalize",
    "DatasetWriter.prepare",
    "NormalizeImage.generate_code_cpu",
    "NormalizeImage.generate_code_gpu",
    "Operation.declare_shared_memory",
    "Operation.generate_code_for_shared_state",
    "PipelineSpec.accept_decoder",
    "QuasiRandom.prepare_data_structures",
    "Reader.read_allocation_table",
    "Reader.read_field_descriptors",
    "Reader.read_header",
    "Reader.read_metadata",
    "count_samples_in_shard",
    "from_shard",
    "generate_order_inner",
    "handle_sample",
    "worker_job_indexed_dataset",
    "worker_job_webdataset",
}
REFUSED = {"Pipeline", "allocate_query", "cast_int_to_byte_ptr"}
#: None here means the same as FFCV's default, or that Stoker chooses.
NONE_BY_DEFAULT = {"chunksize", "custom_fields", "custom_handlers", "page_size", "pipelines"}
IMAGES = np.stack([picture(80, 80, seed) for seed in range(10)])


def listed_names():
    lines = (line.split(" ", 2) for line in (SCRIPTS / "api.txt").read_text().splitlines())
    return [(module, name, "".join(signature)) for module, name, *signature in lines]


def parameters(signature):
    return [part.partition("=")[::2] for part in signature[1:-1].split(", ") if part]


def test_every_public_name_of_ffcv_is_there_with_its_signature():
    for module, name, signature in listed_names():
        if name in ABSENT:
            continue
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        if name in REFUSED:
            with pytest.raises(stoker.StokerError, match=f"{name} is part of FFCV's engine"):
                found()
        elif not signature.startswith("("):
            assert not signature or describe(found) == signature
        elif name.endswith(".encode"):  # Only the writer calls it, by position.
            assert len(parameters(describe(found))) == 3
        else:
            theirs, ours = parameters(signature), parameters(describe(found))
            assert [argument for argument, _ in ours[: len(theirs)]] == [argument for argument, _ in theirs], name
            for (argument, expected), (_, default) in zip(theirs, ours, strict=False):
                assert expected in ("", default) or (argument in NONE_BY_DEFAULT and default == "None"), (
                    name,
                    argument,
                )
            assert all(default or argument.startswith("*") for argument, default in ours[len(theirs) :]), name


def test_a_star_import_gives_ffcvs_transforms():
    names = {}
    exec("from ffcv.transforms import *", names)
    expected = {name for module, name, _ in listed_names() if module == "ffcv.transforms"}
    assert names.keys() - {"__builtins__"} == expected
    assert ffcv.transforms is sys.modules["ffcv.transforms"]


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def test_nothing_is_aliased_until_it_is_imported_and_an_imported_ffcv_is_not_replaced():
    script = (
        "import sys, types, stoker, stoker.fields\n"
        "assert not any(name.startswith('ffcv') for name in sys.modules)\n"
        "sys.modules['ffcv'] = types.ModuleType('ffcv')\n"
        "import stoker.ffcv_compat"
    )
    assert "ImportError: ffcv has already been imported" in run_python("-c", script).stderr


@pytest.mark.integration
def test_it_works_as_a_pytest_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from ffcv.loader import Loader\n\ndef test_it():\n    assert Loader.__module__.startswith('stoker')\n"
    )
    assert "1 passed" in run_python("-m", "pytest", "-p", "stoker.ffcv_compat", cwd=tmp_path).stdout


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    fields = {"image": ffcv.fields.RGBImageField(), "label": ffcv.fields.IntField()}
    return write(tmp_path_factory.mktemp("compat") / "data.beton", fields, zip(IMAGES, range(10), strict=True))


def labels(loader):
    return [label for *_, batch in loader for label in batch.ravel().tolist()]


def test_the_defaults_are_ffcvs(path):
    batches = list(ffcv.Loader(path, 4))
    assert [(images.shape, labels.shape) for images, labels in batches] == [((4, 80, 80, 3), (4, 1))] * 2
    assert all(isinstance(output, torch.Tensor) for output in batches[0])
    assert inspect.signature(stoker.Loader).parameters["drop_last"].default is False
    with pytest.raises(TypeError, match="batch_size"):
        ffcv.Loader(path)


def test_numpys_seed_decides_an_unseeded_order(path):
    def order(seed):
        np.random.seed(seed)
        return labels(ffcv.Loader(path, 5, order=ffcv.loader.OrderOption.RANDOM))

    assert order(1) == order(1) != order(2)


def test_the_reader_describes_the_file(path):
    for reader in (ffcv.Loader(path, 4).reader, ffcv.reader.Reader(path)):
        assert (reader.num_samples, reader.num_fields, reader.field_names) == (10, 2, ["image", "label"])
        assert isinstance(reader.handlers["image"], ffcv.fields.RGBImageField)
        assert reader.metadata["f1"].tolist() == list(range(10))
        assert reader.metadata["f0"][["mode", "width", "height"]][0].item() == (1, 80, 80)


def test_a_decoder_found_through_the_loader_can_be_resized(path):
    loader = ffcv.Loader(path, 4, pipelines={"image": [ffcv.fields.decoders.RandomResizedCropRGBImageDecoder((8, 8))]})
    loader.pipeline_specs["image"].decoder.output_size = (12, 12)
    assert next(iter(loader))[0].shape == (4, 12, 12, 3)


@pytest.mark.parametrize("order", list(stoker.OrderOption))
def test_the_next_traversal_order_is_what_comes(path, order):
    loader = ffcv.Loader(path, 3, order=order, indices=[9, 1, 2, 5, 6, 7])
    loader.next_epoch = 3
    assert loader.next_traversal_order().tolist() == labels(loader)
    assert loader.next_epoch == 4


def test_the_indices_can_be_replaced_between_epochs(path):
    loader = ffcv.Loader(path, 2)
    loader.traversal_order.indices = np.array([7, 3, 4, 8, 1], np.uint64)
    assert (len(loader), labels(loader)) == (2, [7, 3, 4, 8])
    loader.indices = [5, 6]
    assert (labels(loader), labels(loader.filter("label", lambda label: label > 0))) == ([5, 6], [5, 6])


class Rolling(ffcv.traversal_order.Sequential):
    def sample_order(self, epoch):
        return np.roll(super().sample_order(epoch), epoch)


def test_a_users_traversal_order_is_followed(path):
    loader = ffcv.Loader(path, 2, order=Rolling, indices=[1, 2, 3, 4, 5])
    assert (len(loader), labels(loader), labels(loader)) == (2, [1, 2, 3, 4], [5, 1, 2, 3])
    even = loader.filter("label", lambda label: label % 2 == 0)
    assert (labels(even), labels(even)) == ([2, 4], [4, 2])
    second_rank = ffcv.Loader(path, 5, seed=0, rank=1, world_size=2)
    second_rank.traversal_order = Rolling(second_rank)
    assert labels(second_rank) == [1, 3, 5, 7, 9]


def test_a_pickled_loader_keeps_its_traversal_order_and_attributes(path):
    loader = ffcv.Loader(path, 2, order=Rolling, indices=[1, 2, 3, 4, 5])
    assert (loader.reader.num_samples, labels(loader)) == (10, [1, 2, 3, 4])
    other = pickle.loads(pickle.dumps(loader))
    assert labels(other) == labels(loader) == [5, 1, 2, 3]
    assert (other.distributed, other.reader.num_samples) == (False, 10)


def test_a_state_is_restored_after_the_indices_were_replaced(path):
    first, second = ffcv.Loader(path, 2, seed=0), ffcv.Loader(path, 2, seed=0)
    first.indices = second.indices = [7, 5, 3, 1]
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert labels(second) == [3, 1]


def test_changing_one_word_of_ffcvs_loader_import_works():
    from stoker.loader import Loader, OrderOption

    assert (Loader, OrderOption) == (stoker.Loader, stoker.OrderOption)


def test_set_num_threads_leaves_torch_and_numba_alone(monkeypatch):
    monkeypatch.setattr(ffcv.pipeline.Compiler, "num_threads", 1)
    before = torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS
    ffcv.pipeline.Compiler.set_num_threads(37)
    assert (ffcv.pipeline.Compiler.num_threads, torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS) == (
        37,
        *before,
    )


@pytest.fixture
def own():
    return importlib.import_module("ffcv_scripts.extensions")


def first_batch(path, **options):
    return [np.asarray(output) for output in next(iter(ffcv.Loader(path, 3, **options)))]


def test_users_fields_round_trip(tmp_path, own):
    fields = {
        "points": own.PointsField(2),
        "word": own.WordField(3),
        "short": own.ShortField(),
        "name": own.NameField(),
        "pair": own.PairField(),
    }
    rows = [(np.full((n, 2), n, "f4"), "ab"[:n], -n, "x" * n, complex(n, 2)) for n in range(3)]
    ffcv.DatasetWriter(tmp_path / "a.beton", fields, num_workers=1).from_indexed_dataset(rows)
    classes = {name: type(field) for name, field in fields.items()}
    points, words, shorts, names, pairs = first_batch(tmp_path / "a.beton", custom_fields=classes)
    assert points[:, :, 0].tolist() == [[-1, -1], [1, -1], [2, 2]]
    assert words.tobytes() == b"   a  ab "
    assert (shorts.dtype, shorts.tolist()) == (np.int16, [[0], [-1], [-2]])
    assert names.tobytes() == b"\0\0x\0xx"
    assert pairs.tolist() == [[0, 2], [1, 2], [2, 2]]
    with pytest.raises(ValueError, match="custom_fields"):
        ffcv.Loader(tmp_path / "a.beton", 3)


def test_users_operations_run(path, own):
    operations = [own.AlwaysVerticalFlip(), own.AddIndex(), ffcv.transforms.ToTensor(), own.HalveTensor()]
    images, _ = first_batch(path, pipelines={"image": operations}, indices=[4, 0, 2])
    np.testing.assert_array_equal(images, (IMAGES[[4, 0, 2], ::-1] + np.reshape([4, 0, 2], (3, 1, 1, 1))) / 2)


@pytest.mark.filterwarnings("error::numba.NumbaWarning")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_users_image_decoders_read_every_kind_of_image(tmp_path, own, monkeypatch, compiled):
    monkeypatch.setattr(ffcv.pipeline.Compiler, "is_enabled", compiled)
    sources = [IMAGES[0], encode(IMAGES[1]), encode(IMAGES[2], "PNG")]
    path = write(tmp_path / "a.stoker", {"image": stoker.fields.ImageField()}, [(source,) for source in sources])
    expected = np.stack([stoker.Dataset(path)[n][0] for n in range(3)])
    spec = ffcv.pipeline.PipelineSpec
    pipelines = {
        "image": [own.UpsideDownDecoder()],
        "negative": spec("image", own.NegativeDecoder()),
        "corner": spec("image", transforms=[own.TopLeftDecoder(24), ffcv.transforms.RandomHorizontalFlip(1)]),
    }
    upside_down, negative, corner = first_batch(path, pipelines=pipelines)
    np.testing.assert_array_equal(upside_down, expected[:, ::-1])
    np.testing.assert_array_equal(negative, 255 - expected)
    np.testing.assert_array_equal(corner, expected[:, :24, 23::-1])


def test_a_users_image_decoder_is_refused_where_it_would_misread(tmp_path, path, own):
    gray = write(tmp_path / "a.stoker", {"image": stoker.fields.ImageField(mode="L")}, [(IMAGES[0],)])
    with pytest.raises(stoker.PipelineError, match=r"UpsideDownDecoder: .*upright 8-bit RGB images only"):
        ffcv.Loader(gray, 1, pipelines={"image": [own.UpsideDownDecoder()]})
    with pytest.raises(stoker.PipelineError, match=r"needs ffcv\.Loader"):
        stoker.Loader(path, pipelines={"image": [own.UpsideDownDecoder()]})


def test_the_image_helpers_check_their_bounds():
    data, out = ffcv.fields.rgb_image.encode_jpeg(IMAGES[0], 90), np.zeros((16, 32, 3), np.uint8)
    whole = np.zeros_like(IMAGES[0])
    ffcv.libffcv.imdecode(data, whole, 80, 80)
    ffcv.libffcv.imdecode(data, out, 80, 80, 16, 32, 16, 48, 1, 1, True, True)
    np.testing.assert_array_equal(out, whole[48:64, ::-1][:, 16:48])
    ffcv.libffcv.resize_crop(whole, 0, 32, 10, 74, out)
    np.testing.assert_array_equal(out, Image.fromarray(whole[:32, 10:74]).resize((32, 16), Image.Resampling.BILINEAR))
    assert ffcv.fields.rgb_image.resizer(whole[:40], 20).shape == (10, 20, 3)
    with pytest.raises(ValueError, match="memcpy"):
        ffcv.libffcv.imdecode(data, out, 80, 80)
    with pytest.raises(stoker.PipelineError, match="not within an image"):
        ffcv.libffcv.resize_crop(whole, 0, 81, 0, 80, out)


def test_the_crop_helpers_give_boxes_within_the_image():
    assert ffcv.transforms.utils.fast_crop.get_center_crop(40, 60, 0.5) == (10, 20, 20, 20)
    boxes = {ffcv.fields.rgb_image.get_random_crop(40, 60, (0.25, 0.25), (1.5, 1.5)) for _ in range(50)}
    assert len(boxes) > 30
    assert all(top <= 20 and left <= 30 and size == [20, 30] for top, left, *size in boxes)


def test_the_small_helpers(tmp_path):
    utils, buffer = ffcv.utils, np.zeros(4, np.uint8)
    assert list(utils.chunks([1, 2, 3], 2)) == [[1, 2], [3]]
    assert [n for n in range(9) if utils.is_power_of_2(n)] == [1, 2, 4, 8]
    assert [utils.align_to_page(n, 8) for n in (0, 8, 9)] == [0, 8, 16]
    (tmp_path / "file").write_bytes(b"..ab\0")
    with open(tmp_path / "file", "rb") as file:
        assert ffcv.libffcv.read(file.fileno(), buffer, 2) == 3
    assert utils.decode_null_terminated_string(buffer) == "ab"


#: The largest difference from FFCV, where there is one: other JPEG decoders, resize filters and rounding.
TOLERANCES = {"jpeg": 4, "upside_down_jpeg": 4, "shrunk": 1, "normalized": 1e-6, "halves": 2e-3, "losses": 1e-6}


def distance(first, second):
    """Kolmogorov and Smirnov's."""
    points = np.union1d(first, second)
    shares = [np.searchsorted(np.sort(draws), points, "right") / len(draws) for draws in (first, second)]
    return np.abs(shares[0] - shares[1]).max()


def assert_same_results(theirs, ours):
    assert theirs.files == ours.files
    for name in theirs.files:
        assert (theirs[name].shape, theirs[name].dtype) == (ours[name].shape, ours[name].dtype), name
        if name.startswith("random_"):  # Equal distributions pass this for 1,500 draws in all but 1 of 10**5 tries.
            assert distance(theirs[name], ours[name]) < 0.09, name
        else:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=TOLERANCES.get(name, 0), err_msg=name)


@pytest.mark.integration
def test_one_training_script_gives_the_same_on_ffcv_and_on_stoker(tmp_path):
    python = Path(os.environ.get("STOKER_PEERS", tmp_path)) / "venv" / "bin" / "python"
    if not python.exists():
        pytest.skip("needs FFCV in $STOKER_PEERS/venv; see docs/benchmarks.md")
    theirs, ours = tmp_path / "ffcv", tmp_path / "stoker"
    theirs.mkdir(), ours.mkdir()
    subprocess.run([python, "training.py", theirs], cwd=SCRIPTS, check=True)
    aliased = "import runpy, stoker.ffcv_compat; runpy.run_path('training.py', run_name='__main__')"
    subprocess.run([sys.executable, "-c", aliased, ours], cwd=SCRIPTS, check=True)
    assert_same_results(np.load(theirs / "results.npz"), np.load(ours / "results.npz"))
