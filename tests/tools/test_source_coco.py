"""COCO's JSON as a source, as COCO, LVIS, CVAT and Roboflow write it."""

import json
import re
import sys
from collections import defaultdict

import numpy as np
import pytest
from support import sources as source_support
from support.annotated import (
    HEIGHT,
    TRIANGLE,
    WIDTH,
    boxes_of,
    coco,
    coco_image,
    coco_object,
    photo,
    put_coco,
    turned_photo,
    values_of,
)
from support.sources import make_tar, make_zip, png, put

from stoker.tools.dump_dataset import main as dump_dataset

convert = source_support.convert
mask_tools = pytest.importorskip("pycocotools.mask")
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

PERSON = {"id": 1, "name": "person", "keypoints": ["left_eye", "right_eye"], "skeleton": [[1, 2]]}


@pytest.fixture
def read(convert, tmp_path):
    return lambda document, *flags, files=None: convert(put_coco(tmp_path / "in", document, files=files), *flags)


def test_boxes_keep_their_category_ids_and_attributes(read):
    objects = [coco_object(7), coco_object(8, category_id=1, bbox=[0.5, 1, 2, 3], iscrowd=1, area=4.5, score=0.25)]
    result = read(coco(objects, info={"year": 2017}))
    assert list(result.dataset.fields) == ["image", "boxes", "image_id"] and result.keys == ["1.png", "2.png"]
    assert boxes_of(result) == [[[4, 2, 14, 8], [0.5, 1, 2.5, 4]], []]
    first = values_of(result, "boxes")[0]
    assert [first[part].tolist() for part in ("labels", "iscrowd", "area", "id")] == [[3, 1], [0, 1], [55, 4.5], [7, 8]]
    assert np.array_equal(first["score"], [np.nan, 0.25], equal_nan=True) and first["canvas_size"] == (HEIGHT, WIDTH)
    assert result.dataset.classes == ["0", "cat", "2", "dog"] and values_of(result, "image_id") == [1, 2]
    header = result.dataset.metadata["coco"]
    assert header["info"] == {"year": 2017} and header["categories"][1] == {"id": 3, "name": "dog", "label": 3}
    assert "warning" not in result.err


def test_every_form_of_outline_gives_the_mask_of_pycocotools(read):
    noise = np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.1
    noise[:, 5:25] = True
    packed = mask_tools.encode(np.asfortranarray(noise, np.uint8))
    runs = np.diff(np.flatnonzero(np.diff(noise.T.reshape(-1), prepend=False, append=~noise[-1, -1])), prepend=0)
    square = [30, 10, 38, 10, 38, 18, 30, 18]
    outlines = [
        [TRIANGLE, square],
        np.reshape(TRIANGLE, (3, 2)).tolist(),
        TRIANGLE,
        [[1, 1, 5, 5], TRIANGLE],
        [],
        packed | {"counts": packed["counts"].decode()},
    ]
    outlines.append({"size": [HEIGHT, WIDTH], "counts": runs.tolist()})
    result = read(coco([coco_object(n, segmentation=outline) for n, outline in enumerate(outlines)]))
    one, other = (
        mask_tools.decode(mask_tools.frPyObjects([each], HEIGHT, WIDTH))[..., 0] for each in (TRIANGLE, square)
    )
    masks, none = values_of(result, "instances")
    assert np.array_equal(masks, [one | other, one, one, one, 0 * one, noise, noise]) and one.any()
    assert none.shape == (0, HEIGHT, WIDTH) and "without an outline, which get an empty instance mask: 1" in result.err


def test_real_instances_equal_the_masks_of_pycocotools(convert, real_data):
    from pycocotools.coco import COCO

    path = real_data / "coco_json/annotations/instances.json"
    result = convert(path, "--root", real_data / "coco_json/images")
    reference, count = COCO(path), 0
    for _, boxes, masks, image_id in result.dataset:
        objects = reference.imgToAnns[image_id]
        assert len(masks) == len(objects) and boxes["labels"].tolist() == [each["category_id"] for each in objects]
        for mask, each in zip(masks, objects, strict=True):
            assert np.array_equal(mask, reference.annToMask(each))
            count += 1
    assert count == 85 and result.dataset.classes[90] == "toothbrush"


def test_real_files_of_one_split_are_joined(convert, real_data):
    paths = [real_data / f"coco_json/annotations/{name}.json" for name in ("instances", "person_keypoints", "captions")]
    result, people = convert(*paths), defaultdict(dict)
    for each in json.loads(paths[1].read_text())["annotations"]:
        people[each["image_id"]][each["id"]] = each["keypoints"]
    assert len(result.dataset) == 12 and sum(map(len, boxes_of(result))) == 85
    for _, boxes, _, keypoints, captions, image_id in result.dataset:
        wanted = [people[image_id].get(number, [0] * 51) for number in boxes["id"]]
        assert keypoints["keypoints"].reshape(-1, 51).tolist() == wanted and len(captions) >= 5


def test_keypoints_of_different_categories_get_the_union_of_their_names(read):
    bird = {"id": 3, "name": "bird", "keypoints": ["beak", "left_eye"], "skeleton": [[0, 1]]}
    objects = [
        coco_object(1, category_id=1, keypoints=[5, 6, 2, 7, 8, 1]),
        coco_object(2, keypoints=[1, 2, 2, 3, 4, 2]),
    ]
    result = read(coco([*objects, coco_object(3, keypoints=[])], categories=[PERSON, bird]))
    field = result.dataset.fields["keypoints"]
    assert field.names == ["left_eye", "right_eye", "beak"]
    assert (field.flip_pairs, field.skeleton) == ([[0, 1]], [[0, 1], [2, 0]])
    rows = values_of(result, "keypoints")[0]["keypoints"].reshape(3, 9).tolist()
    assert rows == [[5, 6, 2, 7, 8, 1, 0, 0, 0], [3, 4, 2, 0, 0, 0, 1, 2, 2], [0] * 9]


def test_files_are_joined_by_image_and_by_annotation(convert, tmp_path):
    cat, person = coco_object(1), coco_object(2, category_id=1, segmentation=[TRIANGLE])
    documents = {
        "a.json": coco([cat, person], categories=[{"id": 1, "name": "person"}, {"id": 3, "name": "cat"}]),
        "b.json": coco([person | {"bbox": [4.0, 2, 10, 6], "keypoints": [5, 6, 2, 7, 8, 1]}], categories=[PERSON]),
        "c.json": coco([{"id": 1, "image_id": 2, "caption": text} for text in ("007", "A cat\n")], categories=[]),
    }
    result = convert(*(put_coco(tmp_path, document, name) for name, document in documents.items()))
    assert boxes_of(result, "labels") == [[3, 1], []] and values_of(result, "captions") == [[], ["007", "A cat\n"]]
    assert values_of(result, "keypoints")[0]["keypoints"][:, 0, 0].tolist() == [0, 5]
    assert list(convert(tmp_path / "c.json").dataset.fields) == ["image", "captions", "image_id"]


def test_annotations_without_a_place_are_labels(read):
    notes = [{"id": n, "image_id": n, "category_id": category} for n, category in ((1, 3), (2, 1))]
    assert values_of(read(coco(notes)), "label") == [3, 1]
    several = read(coco([*notes, notes[0] | {"category_id": 1}]))
    assert type(several.dataset.fields["label"]).__name__ == "MultiLabelField" and "boxes" not in several.dataset.fields


def test_an_images_id_is_not_shown_as_its_class(read, capsys):
    assert dump_dataset([str(read(coco()).path), "--sample=0"]) == 0
    assert not re.search("image_id.*cat", capsys.readouterr().out)


def test_a_file_without_annotations_has_images_without_objects(read):
    result = read({"images": [coco_image(1)], "categories": [{"id": 1, "name": "cat"}]})
    assert boxes_of(result) == [[]] and "annotations do not list: 1, 2.png" in result.out


def test_ids_may_be_text_and_of_mixed_types(read):
    images = [coco_image(1, id="007"), coco_image(2, id="2")]
    objects = [coco_object("a", image_id="007", category_id="n02"), coco_object("b", image_id=2.0, category_id="n01")]
    result = read(coco(objects, images, categories=[{"id": "n02", "name": "dog"}, {"id": "n01", "name": "cat"}]))
    assert values_of(result, "image_id") == ["007", "2"] and boxes_of(result, "labels") == [[0], [1]]
    assert result.dataset.classes == ["dog", "cat"] and "numbered in their order" in result.err


def test_classes_from_renumbers_by_name(read, tmp_path):
    names = put(tmp_path, {"names.txt": b"dog\nbird\n"}) / "names.txt"
    result = read(coco(), "--classes-from", names)
    assert boxes_of(result, "labels") == [[0], []] and result.dataset.classes == ["dog", "bird"]
    assert read(coco([coco_object(category_id=1)]), "--classes-from", names).failed(1, "'cat'")
    other = put_coco(tmp_path / "other", coco([], categories=[{"id": 2, "name": "dog"}]))
    assert boxes_of(read(coco(), "--classes-from", other), "labels") == [[2], []]


def test_a_roboflow_export_keeps_two_categories_of_one_name_apart(read):
    categories = [{"id": 0, "name": "dog", "supercategory": "none"}, {"id": 1, "name": "dog", "supercategory": "dog"}]
    objects = [
        coco_object(n, image_id=0, category_id=n, segmentation=[[]] * n, bbox=["4", 2, "10.5", 6]) for n in (0, 1)
    ]
    document = coco(objects, [coco_image(1, id=0, extra={"name": "1.png"})], categories=categories)
    train = read(document)
    assert "instances" not in train.dataset.fields and boxes_of(train)[0][0] == [4, 2, 14.5, 8]
    assert boxes_of(read(document, "--classes-from", train.path), "labels") == [[0, 1]] and "warning" not in train.err


def test_a_roboflow_export_is_read_from_its_zip_or_its_folder(convert, tmp_path):
    documents = {"train": coco(), "valid": coco([coco_object(image_id=2, bbox=[1, 1, 2, 2])])}
    files = {f"{split}/_annotations.coco.json": json.dumps(each).encode() for split, each in documents.items()}
    files |= {f"{split}/{n}.PNG": photo(n) for split in documents for n in (1, 2)} | {"notes.json": b"{}"}
    archive, folder, flags = make_zip(tmp_path / "z", files), put(tmp_path / "in", files), ("--annotations", "coco")
    plain = convert(folder / "valid/_annotations.coco.json")
    assert boxes_of(plain) == [[], [[1, 1, 3, 3]]] and plain.keys == ["1.PNG", "2.PNG"]
    for source in archive, folder:
        assert convert(source, *flags, "--split", "val").path.read_bytes() == plain.path.read_bytes()
    assert convert(archive, *flags).failed(2, "val.stoker --annotations coco --split val")


def test_cocos_own_archives_need_no_unpacking(convert, read, tmp_path):
    documents = {"instances_val2017": coco(), "instances_train2017": coco([])}
    documents["captions_val2017"] = coco([{"id": 1, "image_id": 2, "caption": "A"}], categories=[])
    files = {f"annotations/{name}.json": json.dumps(each).encode() for name, each in documents.items()}
    images = {f"val2017/{n}.png": photo(n) for n in (1, 2, 3)}
    flags = "--annotations", "coco", "--split", "val", "--root", make_zip(tmp_path / "images", images)
    result = convert(make_zip(tmp_path / "annotations", files), *flags, "--workers", 2)
    assert boxes_of(result) == [[[4, 2, 14, 8]], []] and values_of(result, "captions") == [[], ["A"]]
    assert "annotations do not list: 1, 3.png" in result.out
    assert read(coco(), "--root", make_tar(tmp_path / "t", images)).path.read_bytes() == read(coco()).path.read_bytes()


def test_a_cvat_export_finds_its_images_and_keeps_its_attributes(convert, tmp_path):
    objects = [coco_object(attributes={"occluded": True, "rotation": 30.0, "colour": "red"})]
    files = {f"images/default/{n}.png": photo(n) for n in (1, 2)}
    path = put(tmp_path, files | {"annotations/instances_default.json": json.dumps(coco(objects)).encode()})
    result = convert(path / "annotations/instances_default.json")
    assert boxes_of(result, "occluded") == [[True], []] and "rotated boxes" in result.err
    assert "--column colour=json" in result.err
    kept = convert(path / "annotations/instances_default.json", "--column", "colour=json")
    assert values_of(kept, "colour") == [["red"], []]


@pytest.mark.parametrize("root", ["", "train2017"])
def test_lvis_names_its_images_by_their_urls(convert, tmp_path, root):
    image = {"id": 1, "coco_url": "http://images.example/train2017/1.png", "neg_category_ids": [1]}
    entry = {"id": 1, "image_id": 1, "category_id": 3, "bbox": [4, 2, 10, 6], "area": 5, "segmentation": [TRIANGLE]}
    put(tmp_path, {"coco/train2017/1.png": photo(), "lvis.json": json.dumps(coco([entry], [image])).encode()})
    result = convert(tmp_path / "lvis.json", "--root", tmp_path / "coco" / root, "--column", "neg_category_ids=json")
    assert boxes_of(result, "iscrowd") == [[False]] and values_of(result, "neg_category_ids") == [[1]]


def test_the_folders_of_another_machine_are_dropped_only_if_the_names_stay_distinct(read):
    assert read(coco(images=[coco_image(1, file_name="C:\\upload\\7\\1.png")])).keys == ["1.png"]
    images = [coco_image(n, file_name=f"{n}/1.png") for n in (1, 2)]
    assert read(coco(images=images)).failed(1, "1/1.png", "--root")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_order_of_keys_and_the_encoding_change_nothing(convert, read, tmp_path, encoding):
    document = coco(categories=[{"id": 3, "name": "chien é"}])
    text = json.dumps(dict(reversed(document.items())), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    clean = read(document)
    assert (
        convert(put(tmp_path / "in", {"b": text.encode(encoding)}) / "b").path.read_bytes() == clean.path.read_bytes()
    )


def test_a_row_of_a_manifest_with_annotations_is_not_taken_for_coco(convert, tmp_path):
    row = {"path": "1.png", "annotations": [{"bbox": [1, 2, 3, 4]}]}
    assert list(convert(put_coco(tmp_path, row)).dataset.fields) == ["image", "annotations"]


def test_odd_boxes_are_kept_and_counted(read):
    corners = [[30, 2, 20, 6], [14, 8, -10, -6], [0.1, 0.1, 0.5, 0.5], [50, 2, 5, 5], [0, 0, WIDTH + 0.5, HEIGHT]]
    objects = [coco_object(n, bbox=box) for n, box in enumerate(corners)]
    objects.append({"id": 9, "image_id": 2, "category_id": 1, "segmentation": [TRIANGLE]})
    result = read(coco(objects))
    assert boxes_of(result)[0][:2] == [[30, 2, 50, 8], [4, 2, 14, 8]] and boxes_of(result)[1] == [
        [4.1, 2.3, 30.5, 17.2]
    ]
    for words in ("clips: 1, 1.png", "exchanged: 1", "not valid: 2", "without a box", "without an area"):
        assert words in result.err


def test_keypoints_and_outlines_that_will_not_load_as_they_seem_are_counted(read):
    result = read(coco([coco_object(keypoints=[41, 5, 2, 40, 20, 2, 99, 99, 0], segmentation=[[1, 1, 5, 5]])]))
    for words in ("load as not labelled: 1,", "a flip will exchange none", "cover no pixel"):
        assert words in result.err


def test_annotations_of_a_larger_original_are_scaled(read):
    runs = {"size": [2 * HEIGHT, 2 * WIDTH], "counts": [2 * HEIGHT * WIDTH] * 2}
    doubled = [2 * value for value in TRIANGLE]
    objects = [coco_object(1, category_id=1, segmentation=[doubled], keypoints=[8, 4, 2, 0, 0, 0])]
    images = [coco_image(1, height=2 * HEIGHT, width=2 * WIDTH)]
    result = read(coco([*objects, coco_object(2, category_id=1, segmentation=runs)], images, categories=[PERSON]))
    assert (
        boxes_of(result)[0][0] == [2, 1, 7, 4] and boxes_of(result, "area")[0][0] == 55 / 4 and "resized" in result.err
    )
    polygon, half = values_of(result, "instances")[0]
    assert np.array_equal(polygon, mask_tools.decode(mask_tools.frPyObjects([TRIANGLE], HEIGHT, WIDTH))[..., 0])
    assert half[:, WIDTH // 2 :].all() and not half[:, : WIDTH // 2].any()
    assert values_of(result, "keypoints")[0]["keypoints"][0, 0].tolist() == [4, 2, 2]


def test_max_resolution_shrinks_the_instances_with_the_image(read):
    result = read(coco([coco_object(segmentation=[TRIANGLE])]), "--max-resolution", 20)
    image, boxes, masks, _ = result.dataset[0]
    assert image.shape[:2] == masks.shape[1:] == (10, 20) and boxes["canvas_size"] == (HEIGHT, WIDTH)


def test_the_stated_size_shows_whether_exif_was_regarded(read):
    as_saved, upright = (coco(images=[coco_image(1, height=h, width=w)]) for h, w in ((HEIGHT, WIDTH), (WIDTH, HEIGHT)))
    files = {"1.png": turned_photo(6)}
    assert "warning" not in read(upright, files=files).err
    assert read(as_saved, files=files).failed(1, "1.png", "20x40", "40x20", "pass --no-orientation")
    assert read(as_saved, "--no-orientation", files=files).dataset[0][0].shape[:2] == (HEIGHT, WIDTH)
    assert read(upright, "--no-orientation", files=files).failed(1, "Leave out --no-orientation")
    assert "taken to fit the upright photo: 1" in read(as_saved, files={"1.png": turned_photo(3)}).err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"image_id": 9}, ["annotation 5", "image_id, 9,"]),
        ({"category_id": 2}, ["1.png", "annotation 5", "category_id 2"]),
        ({"category_id": None}, ["1.png", "category_id"]),
        ({"bbox": [1, 2, 3]}, ["1.png", "annotation 5", "left, top, width and height"]),
        ({"bbox": [1, 2, float("nan"), 4]}, ["annotation 5", "must be numbers"]),
        ({"area": "large"}, ["annotation 5", "must be numbers"]),
        ({"keypoints": [1, 2, 2, 4]}, ["annotation 5", "4 numbers for 1 keypoints"]),
        ({"segmentation": [[1, 2, 3, 4, 5]]}, ["1.png", "lists of x and y"]),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e9]]}, ["far outside"]),
        ({"segmentation": [[0, 0, 600, 600] * 20]}, ["pixels long"]),
        ({"segmentation": "abc"}, ["'size' and 'counts'"]),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, ["do not cover"]),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "55o"}}, ["'size' and 'counts'"]),
        ({"segmentation": {"size": [2, 5], "counts": "55"}}, ["is 5x2", "40x20"]),
    ],
)
def test_a_bad_annotation_is_named_and_can_be_skipped(read, changes, words):
    document = coco([coco_object(5, **changes), coco_object(6, image_id=2)])
    assert read(document).failed(1, *words, "--skip-bad")
    result = read(document, "--skip-bad")
    assert result.keys[-1] == "2.png" and boxes_of(result)[-1] == [[4, 2, 14, 8]] and "1 bad sample" in result.out


def test_a_missing_image_and_one_of_another_shape_are_named(read):
    document = coco(images=[coco_image(1), coco_image(7)])
    assert read(document).failed(1, "7.png", "a.json lists it", "--root", "--skip-bad")
    assert read(document, "--skip-bad").keys == ["1.png"]
    assert read(coco(), files={"1.png": png(0, 30, 30)}).failed(1, "1.png", "30x30", "40x20", "Correct the size")


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (coco(images=[coco_image(1), coco_image(2, id=1)]), ["the id 1 to 1.png and to 2.png"]),
        (coco(categories=[{"id": 3, "name": "a"}, {"id": 3, "name": "b"}]), ["the id 3 to 'a' and to 'b'"]),
        (coco(images=[{"file_name": "1.png"}]), ["has no 'id'"]),
        (coco(images=[]), ["lists no images"]),
        (coco(annotations={"1": 2}), ["'annotations' must be a list"]),
        (coco([{"image_id": 1, "segments_info": []}]), ["panoptic"]),
    ],
)
def test_a_file_that_cannot_be_read_without_guessing_is_refused(read, document, words):
    assert read(document, "--skip-bad").failed(1, *words)


def test_a_cut_file_is_refused(convert, tmp_path):
    path = put(tmp_path, {"a.json": json.dumps(coco()).encode()[:-30]}) / "a.json"
    assert convert(path).failed(1, "not valid JSON", "download it again")


def test_repeated_images_are_counted(read):
    result = read(coco(images=[coco_image(1), coco_image(1), coco_image(1, id=4)], videos=[{"id": 1}]))
    assert values_of(result, "image_id") == [1, 4] and "repeated entries of an image: 1" in result.out
    assert "under several ids" in result.err and "videos" in result.err


def test_without_pycocotools_the_instances_can_be_dropped(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    document = coco([coco_object(segmentation=[TRIANGLE])])
    assert read(document).failed(1, "stoker[coco]", "--column instances=drop")
    assert list(read(document, "--column", "instances=drop").dataset.fields) == ["image", "boxes", "image_id"]


def test_workers_write_the_same_file_and_the_same_account(read):
    document = coco([coco_object(bbox=[30, 2, 20, 6], segmentation=[TRIANGLE])])
    one, two = read(document, "--codec", "raw"), read(document, "--codec", "raw", "--workers", 2)
    assert one.path.read_bytes() == two.path.read_bytes() and "clips: 1" in two.err


def test_objects_without_ids_are_matched_between_files_by_their_boxes(convert, tmp_path):
    objects = [coco_object(None, bbox=[left, 2, 5, 5]) for left in (1, 2, 2)]
    posed = [each | {"keypoints": [number + 2, 3, 2]} for number, each in enumerate(objects)]
    result = convert(put_coco(tmp_path, coco(objects)), put_coco(tmp_path, coco(posed), "b.json"))
    assert [box[0] for box in boxes_of(result)[0]] == [1, 2, 2]
    assert values_of(result, "keypoints")[0]["keypoints"][:, 0, 0].tolist() == [2, 3, 4]


def test_an_annotation_without_a_place_among_objects_gets_a_warning(convert, tmp_path):
    nowhere = coco_object(2, image_id=2, bbox=[], segmentation=[])
    result = convert(put_coco(tmp_path, coco([coco_object(), nowhere])))
    assert "go into the field 'label': 1, 2.png" in result.err
    assert "the field 'label'" not in convert(put_coco(tmp_path, coco([nowhere]))).err
