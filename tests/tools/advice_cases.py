"""For each message of the two commands that gives advice, an input that gets it. `test_faults_advice.py` runs them."""

import base64
import io
import json
import shlex
import shutil
import subprocess
import tarfile
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from support import encode, picture, write
from support.annotated import coco, coco_image, coco_object, photo, turned_photo, voc_xml
from support.sources import make_tar, make_zip, pixels, png

from stoker.fields import IntField
from stoker.tools import dump_dataset, write_dataset

COMMANDS = {"write_dataset": write_dataset.main, "dump_dataset": dump_dataset.main}


class Case(NamedTuple):
    #: Words of the message, as they stand in the source.
    says: str
    #: The arguments of `write_dataset`, without the output, or a whole command.
    command: str
    #: Files to make beside a.png, b.png and the class folders in pets/. A function writes its own file.
    files: dict | None = None
    #: The values that the user would give to advised flags, where the message cannot know them.
    values: dict | None = None
    #: For advice in backticks: the whole shell command, and the command to run after it.
    shell: tuple[str, str] | None = None
    #: Arguments that the advice replaces.
    replaces: str = ""


def tar(members, link=None):
    def make(path):
        make_tar(path, members)
        if link:
            with tarfile.open(path, "a") as archive:
                member = tarfile.TarInfo(link[0])
                member.type, member.linkname = tarfile.LNKTYPE, link[1]
                archive.addfile(member)

    return make


def parquet(names=None, **columns):
    def make(path):
        arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
        writer.write_table(
            arrow.table(columns, metadata={"huggingface": json.dumps(features)} if names else None), path
        )

    return make


def japanese_zip(path):
    """As Windows packs it. Python would write the names as UTF-8."""
    data = make_zip(path, {"QQ/1.png": png(0), "ZZ/1.png": png(1)}).read_bytes()
    path.write_bytes(data.replace(b"QQ/", "猫/".encode("cp932")).replace(b"ZZ/", "表/".encode("cp932")))


def numbers(damaged=False, **options):
    def make(path):
        write(path, {"n": IntField()}, [(n,) for n in range(3)], **options)

    def make_damaged(path):
        assert write_dataset.main(["pets", str(path), "--workers=1", "--quiet"]) == 0
        data = bytearray(path.read_bytes())
        data[100] ^= 1
        path.write_bytes(data)

    return make_damaged if damaged else make


def shell(command):
    return lambda path: run_shell(command)


def heic(path):
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(picture(96, 96))).save(path)


def bands(path):
    pytest.importorskip("tifffile").imwrite(path, np.zeros((4, 4, 13), np.uint16), planarconfig="contig")


def floats(path):
    pytest.importorskip("tifffile").imwrite(path, np.full((6, 8), 0.5, np.float32))


def turned(orientation):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels(0)).save(file, "JPEG", exif=exif)
    return file.getvalue()


MASK, DEEP = encode(pixels(0)[..., :1], "PNG"), encode(np.full((6, 8, 1), 300, np.uint16), "PNG")
DRAWING = np.tile(pixels(0, 2, 2).repeat(7, axis=0).repeat(7, axis=1), (30, 30, 1))
CLEAR = encode(np.zeros((4, 4, 4), np.uint8), "PNG")
SHARD = [(f"{n}.{suffix}", data) for n in range(3) for suffix, data in (("png", png(n)), ("cls", b"%d" % n))]
NOTED = {"c/": b"", "c/1.png": png(0), "c/1.txt": b"a", "c/2.png": png(1), "c/2.txt": b"b"}
SPLITS = {f"s/{split}/{name}/1.png": png(0) for split in ("train", "val") for name in ("cat", "dog")}
PAIRED = {"s/images/1.png": png(0), "s/masks/1.png": MASK}
LATE_DEEP_MASK = {f"{folder}/{n:02}.png": MASK for n in range(40) for folder in "im"} | {"m/01.png": DEEP}


def csv(says, text, flags="", **others):
    return Case(says, f"t.csv {flags}", {"t.csv": text} | others.pop("files", {}), **others)


def coco_case(says, document, flags="", files=None, **others):
    text = document if isinstance(document, bytes) else json.dumps(document)
    return Case(says, f"t.json {flags}", {"t.json": text, "1.png": photo(), "2.png": photo()} | (files or {}), **others)


YOLO = {"y/images/1.png": photo(), "y/labels/1.txt": "0 .5 .5 .5 .5"}
VOC = {f"v/JPEGImages/{n}.png": png(n) for n in (1, 2)} | {
    "v/Annotations/1.xml": voc_xml(("a", (1, 1, 4, 4)), size=(6, 8))
}
SEGMENTED = VOC | {"v/ImageSets/Main/all.txt": "1\n2", "v/ImageSets/Segmentation/all.txt": "1"}
EXPORTED = {"_annotations.coco.json": json.dumps(coco()).encode(), "1.png": photo(), "2.png": photo()}
SIZED_UPRIGHT = coco(images=[coco_image(1, height=40, width=20)])

CASES = [
    Case("keeps it as it is written", "t.csv", {"t.csv": "path,label\na.png,1.1\nb.png,1.10\n"}),
    Case("no int64 holds", "t.parquet", {"t.parquet": parquet(n=np.array([2**63], np.uint64))}),
    Case("name their code page", "t.zip", {"t.zip": japanese_zip}),
    Case("Or name its encoding", "t.tar", {"t.tar": tar({"1.png": png(0), "1.txt": b"caf\xe9"})}),
    # Images and masks.
    Case("keeps every value, in an image field", "d", {"d/1.png": DEEP}),
    Case("keeps every value, in an image field", "d", {"d/1.tif": bands}),
    Case("keeps every value, in an image field", "d --skip-bad", {"d/1.tif": bands}),
    Case("keeps every value, in an image field", "i --masks m", {"i/1.png": png(0), "m/1.tif": floats}),
    Case(
        "Pass --deep-dtype",
        "d --column image=deep --deep-dtype=uint8",
        {"d/1.png": DEEP},
        replaces="--deep-dtype=uint8",
    ),
    Case("is for the fields that are stored as deep", "pets --deep-dtype uint16"),
    Case("keeps every value, in an array field", "i --masks m", {"i/1.png": png(0), "m/1.png": png(1)}),
    Case("keeps the transparency", "d", {"d/1.png": CLEAR}),
    Case("puts a colour behind them", "d --codec jpeg", {"d/1.png": CLEAR}),
    Case("stores them in less room", "d", {"d/1.heic": heic}),
    Case("would load faster", "d", {"d/1.png": encode(picture(100, 100), "PNG")}),
    Case("adds no loss, and loads", "d", {"d/1.png": encode(picture(100, 100), "PNG")}),
    Case("puts a colour behind them", "d --codec tiled-jpeg", {"d/1.png": CLEAR}),
    Case("loads them faster", "d --codec=tiled", {"d/1.png": encode(DRAWING, "PNG")}),
    Case("masks were drawn without regard", "i --masks m", {"i/1.jpg": turned(3), "m/1.png": MASK}),
    Case("mask was drawn without regard", "i --masks m", {"i/1.jpg": turned(6), "m/1.png": MASK}),
    Case("Pass --mask-dtype uint16", "i --masks m", LATE_DEEP_MASK),
    # Folders and archives.
    Case("goes on without it", "pets", {"pets/cat/0.png": b"junk"}),
    Case("look like splits", "s", SPLITS),
    Case("look like splits", "s", {"s/train/1.png": png(0), "s/test/1.png": png(0)}),
    Case("look like splits", "s.tar", {"s.tar": tar(SPLITS)}),
    Case("To pair images with masks, run", "s", PAIRED),
    Case("To pair images with masks, pass", "s/images s/masks", PAIRED, {"--masks": "s/masks"}, replaces="s/masks"),
    Case("If the folders in that are the classes", "s", {f"s/all/{name}/1.png": png(0) for name in "abc"}),
    Case("gives each class the number", "s", {f"s/{n}/1.png": png(0) for n in (2, 10)}),
    Case("has no effect on its own", "pets --seed 3"),
    Case("If each source is a class", "pets/cat pets/dog"),
    Case("stores them as a field", "pets", {"pets/cat/1.txt": "A cat"}),
    Case("stores their columns", "pets", {"pets/metadata.csv": "file_name,text\ncat/1.png,A cat\n"}),
    Case("or name its encoding, as in --encoding cp1252", "pets --sidecars", {"pets/cat/1.txt": b"caf\xe9"}),
    Case("To store this one's columns", "s", {"s/images/1.png": png(0), "s/labels.txt": "1.png\tcat\t0\t0\t4\t4\n"}),
    Case("holds the splits", "s", {"s/train-0.tar": tar(SHARD), "s/train-1.tar": tar(SHARD), "s/val.tar": tar(SHARD)}),
    Case("If it is a shard", "a.tar", {"a.tar": tar(NOTED)}),
    Case("overrules that", "a.tar --column text=drop", {"a.tar": tar(NOTED)}),
    Case("looks like a folder", "a.tar --column text=drop", {"a.tar": tar(SPLITS)}),
    Case("Few of the first samples have one", "a.tar", {"a.tar": tar([*SHARD, ("2.json", b"1")])}),
    *(
        Case(
            says,
            "a.tar",
            {"a.tar": tar([*SHARD, ("3.png", png(0)), ("3.cls", b"cat")]), "names": "ant\nbee\ncat\n"},
            {"--classes-from": "names"},
        )
        for says in ("keeps it as it is", "If it is a class's name")
    ),
    # Tables.
    csv("leaves that column out", "path,label\na.png,\nb.png,\n"),
    csv("looks like several labels", "path,label\na.png,fog\nb.png,rain\na.png,fog rain\n"),
    csv("If it is several labels", 'path,label\na.png,"1,2"\n', values={"--decimal": ","}),
    csv("can be read in more than one way", "path;my n\na.png;1.200\n"),
    csv("gives multi-hot batches", '{"path": "a.png", "labels": ["x", "y"]}\n'),
    csv("stores the images", "path,other\na.png,b.png\n"),
    csv("is in quotes, and stays text", '{"path": "a.png", "n": "1.5"}\n'),
    csv("as most of that column's values are", "path,n\na.png,1\nb.png,2\na.png,few\n"),
    csv("gives no labels", "path,breed\na.png,pug\n", values={"--label-column": "breed"}),
    csv("could be the label. Choose", "path,class,category\na.png,x,y\n", values={"--label-column": "class"}),
    csv("name the column by its place", "a.png,1,2\n"),
    csv(
        "needs labels. Say which", "path,tags\na.png,x y\n", "--label-separator ' '", values={"--label-column": "tags"}
    ),
    csv("' paths. Choose with", "left,right\na.png,b.png\n", values={"--image-column": "left"}),
    csv("or name the column with", "id,label\na,x\n", values={"--image-column": "id"}),
    csv("which holds the images", "path,x\na.png,b.png\n", "--column path=text", values={"--image-column": "x"}),
    csv("names the folder that paths start from", "path\ncat/1.png\n", values={"--root": "pets"}),
    csv("was read as Windows-1252", "path,label\na.png,čaj\n".encode("cp1250"), values={"--encoding": "cp1250"}),
    csv("Save the file as UTF-8", "path,label\na.png,кошка\n".encode("cp1251"), values={"--encoding": "cp1251"}),
    Case("holds images in Base64", "p", {"p": parquet(image=[base64.b64encode(png(0)).decode()])}),
    Case("only in the names of folders", "x=a/p x=b/p", {"x=a/p": parquet(n=[1]), "x=b/p": parquet(n=[2])}),
    Case("no float holds the", "p", {"p": parquet(n=[2**53 + 1, None])}),
    Case(
        "the files' classes differ",
        "p q",
        {"p": parquet(["x"], label=[0]), "q": parquet(["y"], label=[0]), "names": "x\ny\n"},
        {"--classes-from": "names"},
    ),
    # Annotations and pairs.
    Case("To store its boxes, pass", "y", YOLO),
    Case("reads their boxes", "v", VOC),
    Case(
        "To store this one's annotations",
        "c",
        {"c/t.json": json.dumps(coco()), **{f"c/x/{n}.png": photo() for n in (1, 2)}},
    ),
    Case("--annotations coco reads them", "a.tar", {"a.tar": tar(EXPORTED)}),
    Case("that those start from", "t.yaml", YOLO | {"t.yaml": "train: images\nnames: [a]"}, {"--root": "y"}),
    Case("If both were saved the same way up", "a --pair b=b", {"a/1.jpg": turned_photo(3), "b/1.png": photo()}),
    Case("To store them as pairs", "s", {"s/LR/1x2.png": png(0), "s/HR/1.png": png(0, 12, 16)}),
    Case("To convert each, run", "v --annotations voc", SEGMENTED),
    Case(
        "takes only images that have them",
        "v --annotations voc --split=all",
        SEGMENTED | {"v/SegmentationClass/1.png": MASK},
    ),
    Case(
        "leaves out those masks",
        "v --annotations voc --split Segmentation/all",
        SEGMENTED | {"v/SegmentationObject/1.png": png(0)},
    ),
    Case("Say which kind this is", "y --split other", YOLO),
    Case("takes a list", "y --annotations yolo", YOLO | {"names": "cat\n"}, {"--classes-from": "names"}),
    coco_case("annotations were made without regard", coco(), files={"1.png": turned_photo(3)}),
    coco_case("it was annotated without regard", coco(), files={"1.png": turned_photo(6)}),
    coco_case("stores these values", coco([coco_object(colour="red")])),
    coco_case("takes any value", coco([coco_object(colour="red")]), "--column colour=int"),
    coco_case("Save it as UTF-8", json.dumps(coco(info="é"), ensure_ascii=False).encode("cp1252")),
    coco_case(
        "To match them by name",
        coco(),
        "u.json",
        {"u.json": json.dumps(coco(categories=[{"id": 3, "name": "bird"}])), "names": "dog\nbird\n"},
        values={"--classes-from": "names"},
    ),
    # Other programs.
    csv("converts it", '[{"path": "a.png"}]', shell=("jq -c '.[]' t.csv > t.jsonl", "t.jsonl")),
    Case(
        "compressed with Zstandard",
        "a.tar.zst",
        {"a.tar.zst": shell("tar cf - pets | zstd > a.tar.zst")},
        shell=("unzstd a.tar.zst", "a.tar"),
    ),
    Case(
        "joins the parts",
        "a.zip",
        {"pets/cat/2.png": png(0, 200, 200), "a.zip": shell("zip -qr -s 64k a.zip pets")},
        shell=("zip -s 0 a.zip --out joined.zip", "joined.zip"),
    ),
    Case(
        "is a link or a sparse file",
        "a.tar",
        {"a.tar": tar([*SHARD, ("3.png", png(0))], link=("3.cls", "0.cls"))},
        shell=("mkdir x && tar xf a.tar -C x && cd x && tar -h --hard-dereference -cf ../b.tar *", "b.tar"),
    ),
    # Stoker files.
    Case(
        "--codec tiled keeps it",
        "a.stoker --codec=tiled-jpeg",
        {"a.stoker": shell("write_dataset pets a.stoker --mode RGBA")},
    ),
    Case("repacked only as tiles", "a.stoker --codec=raw", {"a.stoker": shell("write_dataset pets a.stoker")}),
    Case("has nothing to encode", "a.stoker --codec tiled", {"a.stoker": numbers()}),
    Case("Pass --overwrite to replace it", "write_dataset pets old.stoker", {"old.stoker": numbers()}),
    Case(
        "Name another file", "dump_dataset a.stoker --salvage b.stoker", {"a.stoker": numbers(), "b.stoker": numbers()}
    ),
    Case("keep the rest with", "dump_dataset a.stoker --verify", {"a.stoker": numbers(True)}, replaces="--verify"),
    Case("in its place", "dump_dataset a.stoker --preview a.jpg", {"a.stoker": numbers()}, replaces="--preview a.jpg"),
    Case(
        "needs an image field",
        "dump_dataset a.stoker --preview a.jpg",
        {"a.stoker": numbers()},
        replaces="--preview a.jpg",
    ),
    Case(
        "Add one of them",
        "dump_dataset a.stoker --count 1",
        {"a.stoker": shell("write_dataset pets a.stoker")},
        {"--preview": "a.jpg"},
    ),
    Case(
        "leaves out damaged samples",
        "a.stoker --skip-bad",
        {"a.stoker": numbers(True)},
        shell=("dump_dataset --salvage b.stoker a.stoker", "b.stoker"),
    ),
    Case(
        "lists every damaged sample",
        "dump_dataset a.stoker --sample 0",
        {"a.stoker": numbers(True)},
        shell=("dump_dataset --verify a.stoker", "dump_dataset a.stoker --salvage b.stoker"),
    ),
    Case(
        "To convert a folder", "dump_dataset pets", shell=("write_dataset pets OUT.stoker", "dump_dataset OUT.stoker")
    ),
    Case(
        "Convert your data with",
        "dump_dataset t.csv",
        {"t.csv": "path\n" + "a.png\n" * 50},
        shell=("write_dataset t.csv b.stoker", "b.stoker"),
    ),
    Case(
        "Write it again with",
        "dump_dataset a.stoker",
        {"a.stoker": ""},
        shell=("write_dataset pets a.stoker --overwrite", "a.stoker"),
    ),
    Case(
        "with the first's classes",
        "a.stoker b.stoker",
        {
            "d/dog/1.png": png(0),
            "a.stoker": shell("write_dataset pets a.stoker"),
            "b.stoker": shell("write_dataset d b.stoker"),
        },
        shell=("write_dataset --classes-from a.stoker d c.stoker", "a.stoker c.stoker"),
    ),
    # These only name flags that were given, so there is no advice to follow. The test holds them to that.
    Case("as an array, but the images are in", "pets --column x=array"),
    Case("as deep, but the images are in", "pets --column x=deep"),
    Case("as deep, but", "a.stoker --column x=deep", {"a.stoker": shell("write_dataset pets a.stoker")}),
    Case("cannot shrink them", "pets --column image=deep --max-resolution 4"),
    Case("does not shrink the images", "pets --column image=array --max-resolution 4"),
    Case("each decide the labels", "pets --numeric-labels --classes-from pets"),
    Case("JPEG has no alpha channel", "pets --codec jpeg --mode RGBA"),
    Case("has no class names", "pets --classes-from pets/cat"),
    Case("has no effect, since", "pets/cat --classes-from pets"),
    Case("Convert the training set first", "pets --classes-from absent"),
    Case("are not among those of", "pets --classes-from names", {"names": "cat\n"}),
    Case("must list class names", "pets --classes-from names", {"names": "[1]"}),
    Case("Give each class one name", "pets --classes-from names", {"names": "cat\ncat\n"}),
    Case("is not valid JSON", "pets --classes-from names", {"names": "[cat"}),
    csv("--classes-from has only", "path,label\na.png,5\n", "--classes-from pets"),
    csv("has numbers as names", "path,label\na.png,0\n", "--classes-from names", files={"names": "7\n8\n"}),
    Case("needs classes named", "pets --numeric-labels"),
    Case("the same label as", "s --numeric-labels", {"s/1/1.png": png(0), "s/01/1.png": png(0)}),
    Case("no file is named as an image is", "pets --sidecars"),
    Case("has no images under", "a.tar --root x", {"a.tar": tar(SPLITS)}),
    Case("is for archives of folders", "a.tar --root x --webdataset", {"a.tar": tar(SPLITS)}),
    Case("is not a folder", "pets --masks a.png"),
    Case("but the splits of", "y --annotations yolo --split val", YOLO),
    Case("Name the folder itself", "y --annotations yolo --root y", YOLO),
    Case("which the source has already", "pets --pair image=pets"),
    Case("names one field twice", "pets --pair a=pets --pair a=pets"),
    Case("would change the scale", "a --pair b=b --max-resolution 4", {"a/1.png": png(0), "b/1.png": png(0, 12, 16)}),
    Case("into columns, but the JSON is in", "pets --column json=columns"),
    coco_case("cannot give it another type", coco(), "--column boxes=text"),
    coco_case("as its EXIF data turns it", SIZED_UPRIGHT, "--no-orientation", {"1.png": turned_photo(6)}),
    csv("is not a folder", "path\na.png\n", "--root a.png"),
]
#: Advice that cannot be followed here: one needs a Git server, and test_beton.py and test_ffcv_compat.py run the other.
NOT_FOLLOWED = ["git lfs pull", "import stoker.ffcv_compat"]
#: This advice comes only without pycocotools, and test_source_coco.py follows it.
NOT_FOLLOWED.append("Or pass --column instances=drop")
#: These are about videos. test_video_commands.py and test_lerobot.py get each, and convert with what it advises.
NOT_FOLLOWED += ["--fps drops frames", "shrinks only the videos", "can only make videos", "--fps is for videos"]
NOT_FOLLOWED += ["To store its episodes", "For videos, add --codec", "would load clips", "videos are kept as they are"]
NOT_FOLLOWED += ["For videos, choose one of", "=drop leaves them out", "--fps would leave", "--column can only drop"]
NOT_FOLLOWED += ["To load clips of them", "--videos makes them the samples", "on their own, without --videos"]
NOT_FOLLOWED += ["For a folder of GIFs"]
#: This is the command's wording of the advice that `VideoField` gives for packets that cannot be kept.
NOT_FOLLOWED.append("Pass --codec tiled or --codec tiled-jpeg")


def run_shell(command):
    words = shlex.split(command)
    if words[0] in COMMANDS:
        assert COMMANDS[words[0]](words[1:]) == ("--verify" in words)  # It exits with 1 when it finds damage.
        return
    for program in {"sh", *words} & {"sh", "jq", "zstd", "unzstd", "zip", "tar"}:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    subprocess.run(["sh", "-c", command], check=True, capture_output=True)
