"""Storing keypoints, instance masks and the attributes of boxes.

`frozen/v1-targets.stoker` was written once by `write_frozen`. Never write it again.
"""

import hashlib
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from spec_reader import read_file
from support import picture, write
from support.targets import load_objects, objects, turned, write_objects
from torchvision import tv_tensors

from stoker import CorruptDatasetError, Dataset, Loader, PipelineError, PipelineSpec, StokerError
from stoker.dataset_format.common.account import ConversionWarning
from stoker.fields import BoxField, ImageField, InstanceMaskField, KeypointField
from stoker.fields import decoders as D
from stoker.tools.dump_dataset import main
from stoker.tools.write_dataset import main as write_dataset

FROZEN = Path(__file__).parents[2] / "frozen" / "v1-targets.stoker"
FROZEN_SHA256 = "cdadddcc194b7c3b5edf8576403b2e85d7be057ff2924e007cb88bd221a804c1"


def frozen_sample(count):
    numbers, (rows, columns) = np.arange(count), np.indices((6, 9))
    corners = np.float32(numbers[:, None] + [0, 0, 4, 3])
    attributes = {"iscrowd": numbers == 1, "area": np.float32(numbers + 0.5), "id": 2**40 + numbers}
    return {
        "image": np.zeros((6, 9, 3), np.uint8),
        "mask": np.zeros((6, 9), np.uint8),
        "boxes": {"boxes": corners, "labels": numbers, "canvas_size": None, **attributes},
        "keypoints": {"keypoints": np.float32(np.arange(9 * count).reshape(-1, 3, 3) % 5 + 1), "canvas_size": None},
        "instances": (rows + columns) % 4 <= numbers[:, None, None],
    }


def write_frozen(path):
    return write_objects(path, map(frozen_sample, range(4)))


def stored(tmp_path, field, value):
    return Dataset(write(tmp_path / "one.stoker", {"value": field}, [(value,)]))[0][0]


def test_the_frozen_file_is_read_by_stoker_and_from_the_specification(tmp_path):
    assert hashlib.sha256(FROZEN.read_bytes()).hexdigest() == FROZEN_SHA256
    for path in FROZEN, write_frozen(tmp_path / "new.stoker"):
        loaded = load_objects(path, [D.SimpleRGBImageDecoder()])
        for count, sample in enumerate(read_file(path.read_bytes())[1]):
            expected = frozen_sample(count)
            np.testing.assert_equal(sample, {None: None, **expected})
            np.testing.assert_equal(Dataset(path)[count], tuple(expected.values()))
            np.testing.assert_equal(loaded[count]["instances"][:count], expected["instances"])
            np.testing.assert_equal(loaded[count]["keypoints"][:count], expected["keypoints"]["keypoints"])
            for name in "iscrowd", "area", "id":
                np.testing.assert_equal(loaded[count][name], np.pad(expected["boxes"][name], (0, 3 - count)))


def features_of(path):
    return struct.unpack_from("<I", path.read_bytes(), 12)[0]


@pytest.mark.parametrize(
    ("field", "features"),
    [
        (BoxField("xywh", attributes={}), 0),
        (BoxField(attributes={"id": int}), 0x8),
        (KeypointField(2), 0x8),
        (InstanceMaskField(), 0x8),
    ],
)
def test_a_file_that_older_versions_cannot_read_says_so_even_without_objects(tmp_path, field, features):
    assert features_of(write(tmp_path / "a.stoker", {"value": field}, [([],)])) == features


def test_repacking_keeps_them_and_their_feature_bit(tmp_path):
    assert write_dataset([str(FROZEN), str(tmp_path / "a.stoker"), "--codec=tiled", "--workers=1"]) == 0
    assert features_of(tmp_path / "a.stoker") & 0x8
    np.testing.assert_equal(list(Dataset(tmp_path / "a.stoker")), list(Dataset(FROZEN)))


def test_a_key_that_is_not_stored_is_reported(tmp_path):
    with pytest.warns(ConversionWarning, match=r"'iscrowd' is not stored.*attributes=\{'iscrowd': dtype"):
        stored(tmp_path, BoxField(), {"boxes": [[0, 0, 1, 1]], "iscrowd": [0]})


@pytest.mark.parametrize("order", [1, -1])
def test_coordinates_that_missed_their_photos_turn_are_reported(tmp_path, order):
    def write_turned(canvas, **options):
        fields = {"image": ImageField(**options), "boxes": BoxField()}
        sample = {"image": turned(picture(16, 24)), "boxes": {"boxes": [[0, 0, 9, 9]], "canvas_size": canvas}}
        write(tmp_path / "a.stoker", dict(list(fields.items())[::order]), [sample])

    with pytest.warns(ConversionWarning, match="canvas_size is not turned.*apply_orientation=False"):
        write_turned((24, 16))
    with warnings.catch_warnings(action="error"):
        write_turned((24, 16), apply_orientation=False)
        write_turned((16, 24))


def test_dump_dataset_shows_and_exports_them(tmp_path, capsys):
    options = ["--sample=3", "--stats", "--verify", f"--preview={tmp_path}/a.png", f"--export={tmp_path}/out"]
    assert [main([str(FROZEN), *more]) for more in ([], options)] == [0, 0]
    shown = capsys.readouterr().out
    assert shown.count("count 0 to 3") >= 3 and '"areas": [14, 28, 41]' in shown
    np.testing.assert_array_equal(np.load(tmp_path / "out/instances/3.npz")["masks"], frozen_sample(3)["instances"])
    assert '"iscrowd": [false, true, false]' in (tmp_path / "out/samples.jsonl").read_text()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([[1, 2, 1, 3, 4, 0]], [[[1, 2, 1], [3, 4, 0]]]),
        ([1, 2, 1, 3, 4, 0], [[[1, 2, 1], [3, 4, 0]]]),
        ([[1, 2], [np.nan, np.nan]], [[[1, 2, 2], [0, 0, 0]]]),
        (tv_tensors.KeyPoints([[[1, 2], [3, 4]]], canvas_size=(5, 6)), [[[1, 2, 2], [3, 4, 2]]]),
        ([], np.zeros((0, 2, 3))),
    ],
)
def test_forms_of_keypoints(tmp_path, value, expected):
    found = stored(tmp_path, KeypointField(2), value)
    np.testing.assert_array_equal(found["keypoints"], expected)
    assert found["canvas_size"] == getattr(value, "canvas_size", None)


def test_flip_pairs_come_from_the_names():
    names = ["nose", "left_eye", "right_eye", "RightHip", "LeftHip", "l_toe", "r_toe", "cleft", "cright", "left_ear"]
    assert KeypointField(names).flip_pairs == [[1, 2], [4, 3], [5, 6]]
    assert KeypointField(names, flip_pairs=[]).flip_pairs == []
    assert KeypointField(["lwrist", "rwrist", "eyeR", "eyeL", "lip", "tail"]).flip_pairs == [[0, 1], [3, 2]]
    corners = [f"{eye}Eye{corner}Corner" for eye in ("Left", "Right") for corner in ("Left", "Right")]
    assert KeypointField(corners).flip_pairs == [[0, 3], [1, 2]]


def test_instance_masks_are_exact_and_small_in_every_form(tmp_path):
    noise = np.random.default_rng(0).random((3, 20, 30)) < [[[0.5]], [[1]], [[0]]]
    for value in noise, torch.from_numpy(noise), [noise[0] * np.uint8(255), noise[1].tolist(), None]:
        np.testing.assert_array_equal(stored(tmp_path, InstanceMaskField(), value), noise)
    assert stored(tmp_path, InstanceMaskField(), [None]).shape == (1, 0, 0)
    masks = objects(480, 640, 0, count=20)["instances"]
    np.testing.assert_array_equal(stored(tmp_path, InstanceMaskField(), masks), masks)
    assert (tmp_path / "one.stoker").stat().st_size < masks.size / 100


def test_they_line_up_with_an_image_that_was_shrunk(tmp_path):
    sample, canvas = objects(80, 120, 1), {"canvas_size": (80, 120)}
    fields = {"image": ImageField(max_resolution=60), "points": KeypointField(3)}
    with pytest.raises(StokerError, match="keypoints in pixels must say which size"):
        write(tmp_path / "a.stoker", fields, [(sample["image"], sample["keypoints"])])
    values = sample["image"], {"keypoints": sample["keypoints"], **canvas}, sample["instances"]
    fields["masks"] = InstanceMaskField(max_resolution=60)
    ((_, points, masks),) = Loader(write(tmp_path / "a.stoker", fields, [values]), 1)
    np.testing.assert_allclose(points[0], sample["keypoints"] / [2, 2, 1], rtol=1e-6)
    np.testing.assert_array_equal(masks[0], sample["instances"][:, 1::2, 1::2])
    fields["masks"] = InstanceMaskField()
    with pytest.raises(PipelineError, match=r"sample 0.*\(80, 120\).*\(40, 60\).*same max_resolution"):
        list(Loader(write(tmp_path / "b.stoker", fields, [values]), 1))


ONE = {"boxes": [[0, 0, 1, 1]]}


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (lambda: BoxField(attributes=["area"]), None, "must map names to dtypes"),
        (lambda: BoxField(attributes={"labels": "int64"}), None, "other than"),
        (lambda: BoxField(attributes={"area": "int64"}), None, "dtype of 'area'.*float32"),
        (lambda: BoxField(attributes={"id": "uint8"}), ONE, "has the attribute 'id'"),
        (lambda: BoxField(attributes={"id": "uint8"}), ONE | {"id": [1, 2]}, "1 boxes, but id"),
        (lambda: BoxField(attributes={"id": "uint8"}), ONE | {"id": [256]}, "cannot hold 256"),
        (lambda: BoxField(attributes={"iscrowd": "bool"}), ONE | {"iscrowd": [2]}, "cannot hold 2"),
        (lambda: KeypointField(["a", "a"]), None, "differ from each other"),
        (lambda: KeypointField(3, flip_pairs=[(0, 1), (1, 2)]), None, "more than once"),
        (lambda: KeypointField(3, skeleton=[(1, 3)]), None, "from 0 to 2"),
        (lambda: KeypointField(3), np.zeros((1, 4, 3)), r"shape \(N, 3, 3\)"),
        (lambda: KeypointField(1), [[1, 1, -1]], "visibility"),
        (lambda: KeypointField(1), [[np.inf, 1, 1]], "finite"),
        (lambda: KeypointField(1), {"keypoints": [[1, 1]], "visible": [0]}, "'visible' would not be stored"),
        (lambda: KeypointField(1, normalized=True), [[30, 1, 1]], "normalized=False"),
        (InstanceMaskField, np.zeros((4, 4), int), "map of instance numbers"),
        (InstanceMaskField, [np.eye(2, dtype=int), np.eye(3, dtype=int)], "one size"),
        (InstanceMaskField, [[[1, 2]]], "binary"),
    ],
)
def test_bad_input_is_refused(tmp_path, field, value, message):
    with pytest.raises(StokerError, match=message):
        stored(tmp_path, field(), value)


def test_an_unknown_attribute_lists_the_known_ones():
    with pytest.raises(PipelineError, match="no attribute 'crowd', but 'iscrowd', 'area', 'id'"):
        Loader(FROZEN, 1, pipelines={"crowd": PipelineSpec("boxes", D.BoxAttributeDecoder("crowd"))})


def writing_raw(field, numbers, record):
    """The field, changed to write these numbers and this record whatever they mean."""

    class Raw(type(field)):
        def encode(self, destination, value, malloc):
            pointer, buffer = malloc(4 * len(numbers))
            buffer[:] = np.array(numbers, "<u4").view(np.uint8)
            destination[0] = pointer, *record

    field.__class__ = Raw
    return field


@pytest.mark.parametrize(
    ("field", "numbers", "record"),
    [
        (InstanceMaskField, [0, 1, 3, 17], (1, 4, 4)),
        (InstanceMaskField, [0, 1, 5, 3], (1, 4, 4)),
        (InstanceMaskField, [0, 2, 0, 3], (1, 4, 4)),
        (InstanceMaskField, [0, 9, 1, 0, 3], (2, 4, 4)),
        (InstanceMaskField, [0, 1, 0, 3], (2**32 - 1, 4, 4)),
        (InstanceMaskField, [0, 1, 0, 3], (1, 0, 0)),
        (lambda: KeypointField(2), [0] * 6, (2, 0, 0)),
        (lambda: BoxField(attributes={"id": "int32"}), [0] * 5, (1, 0, 0)),
    ],
)
def test_data_that_contradicts_its_record_is_damage(tmp_path, field, numbers, record):
    path = write(tmp_path / "a.stoker", {"value": writing_raw(field(), numbers, record)}, [(None,)])
    for read in (lambda: Dataset(path)[0]), (lambda: list(Loader(path, 1))):
        with pytest.raises(CorruptDatasetError, match="sample 0"):
            read()
