"""YOLO's and Pascal VOC's folders as sources, in their usual layouts."""

import io

import numpy as np
import pytest
from PIL import Image
from support import sources as source_support
from support.annotated import HEIGHT, WIDTH, boxes_of, photo, turned_photo, values_of, voc_xml
from support.sources import make_tar, make_zip, png, put

convert = source_support.convert

LINE, CORNERS = b"1 0.25 0.5 0.2 0.4\n", [6, 6, 14, 14]
YOLO, VOC = ("--annotations", "yolo"), ("--annotations", "voc")


def splits(images, labels):
    """The split train has a.png with a box and b.png without a file. The other split has c.png."""
    files = {f"{images[0]}/a.png": photo(0), f"{images[0]}/b.png": photo(1), f"{images[1]}/c.png": photo(2)}
    return files | {f"{labels[0]}/a.txt": LINE, f"{labels[1]}/c.txt": b"0 0.5 0.5 1 1\n"}


ULTRALYTICS = splits(("images/train", "images/val"), ("labels/train", "labels/val"))
ROBOFLOW = splits(("train/images", "valid/images"), ("train/labels", "valid/labels"))
LAYOUTS = {
    "ultralytics": ULTRALYTICS
    | {
        "data.yaml": b"path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: no\n  1: 010\n"
    },
    "roboflow": ROBOFLOW
    | {"data.yaml": b"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\nnames: ['no', '010']"},
    "colab": ROBOFLOW
    | {"data.yaml": b"names: [no, 010]\ntrain: [/content/pets/train/images]\nval: C:\\pets\\valid\\images\n"},
    "lists": splits(("images/all",) * 2, ("labels/all",) * 2)
    | {"data.yaml": b"# Pets\ntrain: t.txt\nval: v.txt\nnames: [no, 010]", "v.txt": b"images/all/c.png"}
    | {"t.txt": b"./images/all/a.png\r\n./images/all/b.png\r\n"},
    "darknet": splits(("obj",) * 2, ("obj",) * 2)
    | {"obj.names": b"no\n010\n", "train.txt": b"data/obj/a.png\ndata/obj/b.png\n", "valid.txt": b"data/obj/c.png\n"},
    "folders": splits(("train2017", "val2017"), ("train2017", "val2017")) | {"train2017/classes.txt": b"no\n010\n"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_usual_layouts_of_yolo(convert, tmp_path, layout):
    if "data.yaml" in LAYOUTS[layout]:
        pytest.importorskip("yaml")
    folder = put(tmp_path / "in", LAYOUTS[layout])
    result = convert(folder, *YOLO, "--split", "train")
    assert boxes_of(result) == [[CORNERS], []] and boxes_of(result, "labels") == [[1], []]
    assert result.dataset.classes == ["no", "010"] and list(result.dataset.fields) == ["image", "boxes"]
    assert "without a file of annotations, which get no objects: 1" in result.err and "this split: 1" in result.out
    assert boxes_of(convert(folder, *YOLO, "--split", "valid")) == [[[0, 0, WIDTH, HEIGHT]]]
    assert convert(folder, *YOLO).failed(2, "train.stoker --annotations yolo --split train")
    if "data.yaml" in LAYOUTS[layout]:
        assert convert(folder / "data.yaml", "--split", "train").path.read_bytes() == result.path.read_bytes()


def test_an_archive_gives_the_same_file_and_warnings_as_its_folder(convert, tmp_path):
    files = ROBOFLOW | {"classes.txt": b"cat\ndog\n", "train/labels/a.txt": b"1 0.9 0.5 0.4 0.4"}
    packed = {f"pets/{name}": data for name, data in files.items()}
    sources = put(tmp_path / "in", files), make_zip(tmp_path / "z", packed), make_tar(tmp_path / "t", packed, "gz")
    results = [convert(source, *YOLO, "--split", "train") for source in sources]
    assert len({result.path.read_bytes() for result in results}) == 1
    assert all("clips: 1, train/images/a.png" in result.err for result in results)


def test_a_data_yaml_may_be_outside_its_dataset(convert, tmp_path):
    pytest.importorskip("yaml")
    folder, rest = put(tmp_path / "datasets/pets", ULTRALYTICS), "\nnames: [cat, dog]"
    texts = {
        "a": f"path: {folder}\ntrain: images/train",
        "b": f"train: {folder}/images/train",
        "c": "train: images/train",
        "d": "path: pets\ntrain: images/train",
    }
    put(tmp_path / "configs", {name: (text + rest).encode() for name, text in texts.items()})
    for words in (["a"], ["b"], ["c", "--root", folder], ["d"]):
        assert boxes_of(convert(tmp_path / "configs" / words[0], *words[1:])) == [[CORNERS], []]
    # The images that happen to lie below it are not its own.
    assert convert((tmp_path / "configs/c").rename(tmp_path / "c")).failed(2, "'images/train'", "--root")


@pytest.fixture
def read_lines(convert, tmp_path):
    def run(text, *flags, files=None):
        members = {"images/a.png": photo(), "images/b.png": photo(), "labels/a.txt": text, "labels/b.txt": b""}
        return convert(put(tmp_path / "in", members | {"classes.txt": b"cat\ndog\n"} | (files or {})), *YOLO, *flags)

    return run


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf\r\n 1.0\t.25  5e-1 0.2 0.4 \r\n\r\n",
        LINE.decode().encode("utf-16"),
        b"1 0,25 0,5 0,2 0,4",
        b"1,0.25,0.5,0.2,0.4",
        b"# class, box\n1, 0.25, 0.5, 0.2, 0.4",
    ],
)
def test_lines_as_other_programs_write_them(read_lines, text):
    assert boxes_of(read_lines(text)) == [[CORNERS], []]


def test_polygons_give_boxes_and_instances(read_lines):
    pytest.importorskip("pycocotools")
    result = read_lines(b"0 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5\n1 0.25 0.5 0.2 0.4 0.75\n")
    rectangle, empty = values_of(result, "instances")[0]
    assert boxes_of(result)[0] == [[10, 5, 30, 10], CORNERS] and boxes_of(result, "confidence")[0][1] == 0.75
    assert rectangle[5:10, 10:30].all() and rectangle.sum() == 100 and not empty.any()


@pytest.mark.parametrize(("size", "points"), [(3, b"0.1 0.2 1 0 0 0"), (2, b"0.1 0.2 0 0")])
def test_poses_give_keypoints(read_lines, size, points):
    pytest.importorskip("yaml")
    description = b"kpt_shape: [2, %d]\nflip_idx: [1, 0]\nnames: [cat, dog]" % size
    result = read_lines(LINE.strip() + b" " + points + b"\n" + LINE, files={"data.yaml": description})
    rows = values_of(result, "keypoints")[0]["keypoints"].reshape(2, 6).tolist()
    assert rows == [[4, 4, 1 if size == 3 else 2, 0, 0, 0], [0] * 6] and boxes_of(result)[0] == [CORNERS] * 2
    assert result.dataset.fields["keypoints"].flip_pairs == [[0, 1]]
    assert read_lines(LINE.strip() + b" 0.1", files={"data.yaml": description}).failed(1, "line 1", "kpt_shape asks")
    in_pixels = LINE.strip() + b" " + points.replace(b"0.1", b"4")
    assert read_lines(in_pixels, files={"data.yaml": description}).failed(1, "line 1", "fractions of the image")
    assert read_lines(LINE, files={"data.yaml": description.replace(b"1, 0", b"1, 1")}).failed(1, "must swap pairs")


def test_what_is_in_doubt_in_a_yolo_folder_is_said(read_lines):
    result = read_lines(LINE.strip() + b" 0.9 1", files={"images/a.jpg": photo(), "classes.txt": b"a\r\r\nb\r\r\n"})
    assert result.dataset.classes == ["a", "b"] and "If they are poses" in result.err
    assert "only in their extension, and get its annotations too: 1, images/a.png" in result.err
    assert read_lines(LINE, files={"classes.txt": b"a\n\nb\nc"}).failed(1, "classes.txt, line 2 is empty")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"2 0.5 0.5 0.1 0.1", "one of the 2 classes"),
        (b"cat 0.5 0.5 0.1 0.1", "must be numbers"),
        (b"0 0.5 0.5 nan 0.1", "must be numbers"),
        (b"0 0.5 0.5 0.1", "a box has 4"),
        (b"0 20 10 4 4", "fractions of the image"),
        (b"0 0.5 0.5 0.1 0.1 0.5 0.5 2", "kpt_shape"),
        (b"0 0.5 0.5 0.1 0.1 0.5 0.5 2 0.5 0.5 2", "kpt_shape"),
    ],
)
def test_a_bad_line_is_named_and_its_image_can_be_skipped(read_lines, text, words):
    assert read_lines(LINE + text).failed(1, "labels/a.txt, line 2", words, "--skip-bad")
    assert read_lines(LINE + text, "--skip-bad").keys == ["images/b.png"]


def test_labels_of_a_missing_image_are_named(read_lines):
    files = {"labels/README.txt": b"Hello", "labels/gone.txt": LINE}
    assert read_lines(LINE, files=files).failed(1, "labels/gone.txt", "no image named 'gone'", "--skip-bad")
    result = read_lines(LINE, "--skip-bad", files=files)
    assert len(result.keys) == 2 and "1 bad sample" in result.out and "README.txt" in result.out


def test_classes_from_renumbers_yolos_classes_or_names_them(convert, read_lines, tmp_path):
    names = put(tmp_path, {"names": b"dog\ncat\n"}) / "names"
    assert boxes_of(read_lines(LINE, "--classes-from", names), "labels") == [[0], []]
    (tmp_path / "in/classes.txt").unlink()
    result = convert(tmp_path / "in", *YOLO, "--classes-from", names)
    assert boxes_of(result, "labels") == [[1], []] and result.dataset.classes == ["dog", "cat"]


def test_fractions_refer_to_the_upright_photo(read_lines):
    result = read_lines(LINE, files={"images/a.png": turned_photo(6)})
    assert boxes_of(result)[0] == [[3, 12, 7, 28]] and "--no-orientation" in result.err


def test_real_yolo_boxes_beside_a_folder_of_masks(convert, real_data):
    result = convert(real_data / "coco", *YOLO)
    assert len(result.keys) == 20 and "outside the folders of images: 20" in result.out
    for key, (image, boxes) in zip(result.keys, result.dataset, strict=True):
        rows = np.loadtxt(real_data / "coco/boxes" / f"{key[7:-4]}.txt", ndmin=2)
        centres = boxes["boxes"].reshape(-1, 2, 2).mean(axis=1) / image.shape[1::-1]
        assert np.allclose(centres, rows[:, 1:3], atol=1e-5) and boxes["labels"].tolist() == rows[:, 0].tolist()


def palette_png(labels):
    image, file = Image.fromarray(labels), io.BytesIO()
    image.putpalette(bytes(range(256)) * 3)
    image.save(file, "PNG")
    return file.getvalue()


OBJECTS = np.zeros((HEIGHT, WIDTH), np.uint8)
OBJECTS[:8, :10], OBJECTS[10:, 20:], OBJECTS[9] = 1, 2, 255
CLASSES = np.choose(np.minimum(OBJECTS, 3), [0, 12, 15, 255]).astype(np.uint8)
PART = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
DOG, PERSON = ("dog", (1, 1, 10, 8), "<difficult>1</difficult>"), ("person", (21, 11, 40, 20), PART)
DEVKIT = {f"JPEGImages/{name}.png": photo() for name in "abc"} | {
    "Annotations/a.xml": voc_xml(DOG, PERSON, database="The VOC2007 Database"),
    "Annotations/b.xml": voc_xml(),
    "Annotations/c.xml": voc_xml(("cat", (0, 2.5, 4, 5), "<truncated>True</truncated>")),
    "ImageSets/Main/train.txt": b"b\r\na\r\n",
    "ImageSets/Main/val.txt": b"c\n",
    "ImageSets/Main/dog_train.txt": b"b -1\na  1\n",
    "ImageSets/Segmentation/train.txt": b"a\n",
    "SegmentationClass/a.png": palette_png(CLASSES),
    "SegmentationObject/a.png": palette_png(OBJECTS),
}


def test_the_splits_of_the_voc_challenge(convert, tmp_path):
    source = make_tar(tmp_path / "voc.tar", {f"VOCdevkit/VOC2007/{name}": data for name, data in DEVKIT.items()})
    train, val = (convert(source, *VOC, "--split", split) for split in ("train", "val"))
    assert train.keys == ["JPEGImages/b.png", "JPEGImages/a.png"] and list(train.dataset.fields) == ["image", "boxes"]
    assert boxes_of(train) == [[], [[0, 0, 10, 8], [20, 10, 40, 20]]] and boxes_of(val) == [[[0, 1.5, 4, 5]]]
    assert boxes_of(train, "labels")[1] == [12, 15] and boxes_of(train, "difficult")[1] == [True, False]
    assert boxes_of(val, "truncated") == [[True]] and val.dataset.classes[8] == "cat"
    assert "--split Segmentation/train" in train.err and "<part> tags" in train.out
    assert convert(source, *VOC).failed(2, "'train', 'val', 'Segmentation/train'. ")
    assert convert(source, *VOC, "--split", "test").failed(2, "--split names 'test'")


def test_voc_masks_and_instances(convert, tmp_path):
    result = convert(put(tmp_path / "in", DEVKIT), *VOC, "--split", "segmentation/train")
    assert list(result.dataset.fields) == ["image", "boxes", "instances", "mask"] and "warning" not in result.err
    assert np.array_equal(values_of(result, "instances")[0], [OBJECTS == 1, OBJECTS == 2])
    assert np.array_equal(values_of(result, "mask")[0], CLASSES)
    files = {name: data for name, data in DEVKIT.items() if not name.startswith(("Annotations", "SegmentationObject"))}
    masks_only = convert(put(tmp_path / "masks", files), *VOC, "--split", "Segmentation/train")
    assert list(masks_only.dataset.fields) == ["image", "mask"]
    put(tmp_path / "in", {"SegmentationClass/a.png": png(0, 5, 5)})
    assert convert(tmp_path / "in", *VOC, "--split", "Segmentation/train").failed(1, "a.png", "its mask is 5x5")


def test_two_years_of_voc_follow_each_other(convert, tmp_path):
    result = convert(put(tmp_path / "07", DEVKIT), put(tmp_path / "12", DEVKIT), *VOC, "--split", "val")
    assert result.keys == ["07/JPEGImages/c.png", "12/JPEGImages/c.png"]
    assert convert(tmp_path, *VOC, "--split", "val").keys == result.keys


def test_xml_beside_the_images_gives_all_splits_the_same_labels(convert, tmp_path):
    declared = b'\n<?xml version="1.0" encoding="GBK"?>' + voc_xml(("猫", (1, 1, 4, 4)), size=(0, 0)).decode().encode(
        "gbk"
    )
    wrapped = voc_xml(DOG).replace(b"<object>", b"<objects><object>").replace(b"</object>", b"</object></objects>")
    files = {"train/a.png": photo(), "train/a.xml": wrapped, "valid/b.png": photo(), "valid/b.xml": declared}
    result = convert(put(tmp_path / "in", files), *VOC, "--split", "val")
    assert result.dataset.classes == ["dog", "猫"] and boxes_of(result, "labels") == [[1]]
    put(tmp_path / "in", {"labelmap.txt": b"# label:color_rgb\nbackground:0,0,0::\ndog:1,2,3::\n"})
    assert boxes_of(convert(tmp_path / "in", *VOC, "--split", "train"), "labels") == [[1]]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"Annotations/a.xml": voc_xml(DOG)[:-20]}, ["Annotations/a.xml", "not valid XML"]),
        ({"Annotations/a.xml": voc_xml(("dog", (1, 1, "x", 4)))}, ["Annotations/a.xml", "corners of 'dog'"]),
        ({"Annotations/a.xml": voc_xml(DOG).replace(b"bndbox", b"polygon")}, ["needs a <name>, and a <bndbox>"]),
        ({"Annotations/a.xml": voc_xml(DOG, size=(7, 7))}, ["a.png", "40x20", "7x7"]),
        ({"Annotations/gone.xml": voc_xml(DOG)}, ["gone.xml", "no image named 'gone'"]),
        ({"ImageSets/Main/train.txt": b"b\ngone\n"}, ["gone", "no such image"]),
    ],
)
def test_a_bad_voc_sample_is_named_and_can_be_skipped(convert, tmp_path, files, words):
    arguments = put(tmp_path / "in", DEVKIT | files), *VOC, "--split", "train"
    assert convert(*arguments).failed(1, *words, "--skip-bad")
    assert "1 bad sample" in convert(*arguments, "--skip-bad").out


@pytest.mark.parametrize("flags", [YOLO, VOC])
def test_a_folder_without_annotations_is_refused(convert, tmp_path, flags):
    assert convert(put(tmp_path / "in", {"images/a.png": photo()}), *flags).failed(1, "the folder that holds both")


def test_a_folder_around_all_splits_does_not_merge_them(convert, tmp_path):
    source = make_zip(tmp_path / "a.zip", {f"train_data/{name}": data for name, data in ULTRALYTICS.items()})
    assert convert(source, *YOLO).failed(2, "'train', 'val'")
    assert convert(source, *YOLO, "--split", "train").keys == ["images/train/a.png", "images/train/b.png"]
    alone = {f"train_data/{name}": data for name, data in ULTRALYTICS.items() if "/val/" in name}
    assert len(convert(put(tmp_path / "in", alone), *YOLO, "--split", "val").keys) == 1


@pytest.mark.parametrize("others", [{}, {"set/images/d.png": photo(3), "set/labels/d.txt": LINE}])
def test_a_missing_split_does_not_get_other_images(convert, tmp_path, others):
    files = {f"set/{name}": data for name, data in ROBOFLOW.items() if name.startswith("train")}
    put(tmp_path, files | others | {"data.yaml": b"path: set\ntrain: train/images\nval: valid/images\nnames: [a, b]"})
    assert convert(tmp_path / "data.yaml", "--split", "val").failed(2, "are 'train'")
    assert "has 'valid/images' for 'val', but no images are there" in convert(tmp_path / "data.yaml").err
