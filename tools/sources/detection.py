"""Finding out what kind of source a file is from its first bytes. Only a video is also known by its extension."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import re
import shlex
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ...dataset_format.common.account import Account
from ...dataset_format.common.downloads import failed_download
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.progress import progress_bar
from ...dataset_format.files.locations import natural_order
from ...dataset_format.layout import MAGIC, is_beton
from .base import OnlyVideosError, Source, SourceError, SourceOptions
from .folders.tree import remark_on
from .names import (
    SPLITS,
    archive_stem,
    has_video_extension,
    head_of,
    is_hidden_folder,
    is_image_file,
    is_system_file,
    is_video_file,
    some,
    starts_as_video,
)
from .tables.manifest_rows import is_coco, start_of

_log = logging.getLogger(__name__)

_HEAD_SIZE = 4096
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0")
_ZIP_STARTS = (b"PK\3\4", b"PK\5\6")
_UTF_16_OR_32 = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_YAML_START = re.compile(r"""\s*(#|---|%YAML|["']?\w+["']?[ \t]*:(\s|$))""")
_USE_PYTHON = "read it in Python and give its samples to DatasetWriter"
#: What to do about formats that are not supported, by the bytes that they start with.
_ADVICE: dict[bytes | tuple[bytes, ...], str] = {
    b"\x28\xb5\x2f\xfd": "It is compressed with Zstandard: unpack it with `unzstd`",
    b"7z\xbc\xaf": "It is a 7z archive: unpack it and give the folder",
    b"Rar!": "It is a RAR archive: unpack it and give the folder",
    b"\xd0\xcf\x11\xe0": "If it is a spreadsheet, save it as CSV",
    b"\x89HDF": f"It is an HDF5 file: {_USE_PYTHON}",
    (b"ARROW1", b"\xff\xff\xff\xff"): "If it is an Arrow file, as in Hugging Face's cache, save it as Parquet",
}


class Kind(NamedTuple):
    """A kind of source. Its module is imported only when it is needed."""

    name: str
    module: str
    recognises: Callable[[bytes], bool]
    #: Which of the options that apply to only some kinds of source this kind takes.
    options: tuple[str, ...] = ()

    def open(self, paths: Sequence[Path], options: SourceOptions) -> Source:
        _log.debug("opening %s as a %s, with %d more", paths[0], self.name, len(paths) - 1)
        open_source: Callable[..., Source] = import_module(f".{self.module}", __package__).open_source
        with contextlib.suppress(OnlyVideosError):
            return open_source(list(paths), options)
        return open_source(list(paths), replace(options, videos=True))


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" or head.startswith(_COMPRESSED) or (len(head) >= 1024 and not any(head))


def _is_tensors(head: bytes) -> bool:
    if head.startswith(b"PK\3\4"):
        first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return first_name.endswith(b"/data.pkl") or (first_name.endswith(b".npy") and b"/" not in first_name)
    is_safetensors = head[8:9] == b"{" and head[4:8] == bytes(4)
    return is_safetensors or head.startswith((b"\x93NUMPY", b"\x80\x02\x8a\x0a"))


def _is_beton(head: bytes) -> bool:
    if head.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, 8)
    return is_beton(head)


def _is_text(head: bytes) -> bool:
    has_controls = any(0 < byte < 9 or 13 < byte < 26 for byte in head)
    return head.startswith(_UTF_16_OR_32) or not (has_controls or head.startswith(b"%PDF"))


_TABLE_OPTIONS = ("root", "image_column", "label_column", "label_separator", "column_types", "videos")
_FOLDER_OPTIONS = ("masks", "pairs", "sidecars", "numeric_labels", "class_per_source", "videos")
_ARCHIVE_OPTIONS = (*_FOLDER_OPTIONS, "root", "encoding")
#: With `--sidecars`, these apply to the tables and the text files in a folder or an archive.
SIDECAR_OPTIONS = ("image_column", "label_column", "label_separator", "column_types", "decimal", "encoding")

FOLDER = Kind("folder", "folders.folder", lambda head: False, _FOLDER_OPTIONS)
#: Stoker files are merged by copying their samples, so they need no source module.
STOKER = Kind("Stoker file", "", lambda head: head.startswith(MAGIC))
LEROBOT = Kind("LeRobot dataset", "tables.lerobot", lambda head: False, ("column_types", "videos"))
TENSORS = Kind("file of tensors", "tensors", _is_tensors)
MANIFEST = Kind("manifest", "tables.manifest", _is_text, (*_TABLE_OPTIONS, "decimal", "encoding"))
ZIP = Kind("zip archive", "folders.zip_archive", lambda head: head.startswith(_ZIP_STARTS), _ARCHIVE_OPTIONS)
TAR = Kind("tar archive", "folders.tar_archive", _is_tar, (*_ARCHIVE_OPTIONS, "webdataset", "column_types"))
# These are texts, as a manifest is. `kind_of` tells them apart by more than their first bytes.
_ANNOTATION_OPTIONS = ("root", "column_types", "encoding", "annotations")
COCO = Kind("COCO file", "annotations.coco", lambda head: False, _ANNOTATION_OPTIONS)
YOLO = Kind("YOLO dataset", "annotations.yolo", lambda head: False, (*_ANNOTATION_OPTIONS, "split"))
COCO_TREE = COCO._replace(name="COCO dataset", options=YOLO.options)
VOC = Kind("Pascal VOC dataset", "annotations.voc", lambda head: False, YOLO.options)
#: The choices of `--annotations`. Without that flag, a folder or an archive is read as class folders.
ANNOTATED_KINDS = {"coco": COCO_TREE, "yolo": YOLO, "voc": VOC}
_VIDEO_FILE = Kind("video file", "video_files", starts_as_video, ("videos",))
_FILE_KINDS = (
    STOKER,
    Kind("Parquet file", "tables.parquet", lambda head: head.startswith(b"PAR1"), _TABLE_OPTIONS),
    TENSORS,
    ZIP,
    Kind("FFCV file", "beton", _is_beton),
    TAR,
    _VIDEO_FILE,
    MANIFEST,
)


def is_yolo_description(text: str) -> bool:
    """Whether a text is a data.yaml. YOLO's other files, such as that of a run's settings, have no such keys."""
    return re.search(r"""(?m)^[ \t]*["']?(names|nc)["']?[ \t]*:""", text) is not None


def detect(paths: Sequence[Path], annotations: str | None = None) -> Kind:
    """Return the kind of the sources, which must all be of one kind. `annotations` is that of `--annotations`."""
    kinds = [kind_of(path) for path in paths]
    if annotations is not None:
        kinds = [ANNOTATED_KINDS[annotations] if kind in (FOLDER, ZIP, TAR) else kind for kind in kinds]
    for path, kind in zip(paths, kinds, strict=True):
        if kind != kinds[0]:
            raise UsageError(
                f"the sources are of two kinds, {kinds[0].name} ({paths[0]}) and {kind.name} ({path}). "
                "Convert each kind alone, then give the results to write_dataset to merge them"
            )
    return kinds[0]


def kind_of_folders(names: Sequence[str], videos: bool, warn: Callable[[str], None]) -> Kind:
    """Tell LeRobot datasets from folders of images. `videos` is that of `--videos`."""
    if not all(map(_is_lerobot, folders := list(map(Path, names)))):
        return FOLDER
    if videos or not any(map(_has_loose_images, folders)):
        return LEROBOT
    warn(f"{names[0]} is a LeRobot dataset, but is read as a folder of images. To store its episodes, pass --videos")
    return FOLDER


def _is_lerobot(folder: Path) -> bool:
    return b'"codebase_version"' in head_of(str(folder / "meta" / "info.json"), 1 << 20)


def _has_loose_images(lerobot: Path) -> bool:
    """An unfinished recording leaves some. Without `--videos`, the dataset then counts as a folder of images."""
    return any(lerobot.glob("images/**/*.png"))


def files_in_place_of(folder: Path, account: Account, progress: bool, videos: bool) -> list[Path]:
    """Return the archives or Parquet files of a downloaded folder that has no images of its own, or else nothing.

    With `videos`, it is videos that the folder must lack.

    Archives come first, since img2dataset writes a Parquet file of metadata beside each shard. The other files
    are added to `account`.
    """
    with progress_bar("scanning", None, progress, " files") as bar:
        bar.leave = False  # It usually ends at the first file, and the folder's own scan follows.
        files = sorted(_files_unless(is_video_file if videos else is_image_file, folder, bar), key=natural_order)
    usable = [path for path in files if not is_system_file(os.path.basename(path))]
    chosen = [path for path in usable if archive_stem(path) != path] or [
        path for path in usable if path.endswith(".parquet")
    ]
    by_split: dict[str, list[str]] = {}
    for path in chosen:
        words = re.findall(r"[a-z]+", os.path.relpath(path, folder).lower())
        by_split.setdefault(next((word for word in words if word in SPLITS), "other"), []).append(path)
    if len(by_split) > 1:
        commands = [
            shlex.join(["write_dataset", *_shortened(paths), f"{split}.stoker"]) for split, paths in by_split.items()
        ]
        raise UsageError(
            f"{folder} holds the splits {some(by_split)}. To convert each on its own, run: {' && '.join(commands)}"
        )
    for path in sorted(set(files) - set(chosen)) if chosen else ():
        account.add(remark_on(path), os.path.relpath(path, folder))
    return list(map(Path, chosen))


def _files_unless(is_sample: Callable[[str, Callable[[], bytes]], bool], folder: Path, bar: Any) -> list[str]:
    files = []
    for parent, folders, names in os.walk(folder):
        if any(os.path.islink(os.path.join(parent, name)) for name in folders):
            return []  # It may lead to images.
        folders[:] = [name for name in folders if not is_hidden_folder(name)]
        for name in names:
            files.append(path := os.path.join(parent, name))
            read_head = partial(head_of, path) if os.path.isfile(path) else bytes
            if not is_system_file(name) and is_sample(name, read_head):
                return []
            bar.update()
    return files


def _shortened(paths: list[str]) -> list[str]:
    """One wildcard pattern for the paths, if there is one that matches nothing else."""
    pattern = f"{os.path.commonprefix(paths)}*{os.path.splitext(paths[0])[1]}"  # noqa: RUF071 - a part of a name is meant.
    return [pattern] if len(paths) > 1 and set(glob.glob(pattern)) == set(paths) else paths


def kind_of(path: Path) -> Kind:
    if path.is_dir():
        return FOLDER
    if not path.is_file():
        state = "is not a file or a folder" if path.exists() else "does not exist"
        raise UsageError(f"the source {path} {state}")
    with open(path, "rb") as file:
        head = file.read(_HEAD_SIZE)
    if not head:
        raise SourceError(f"{path} is empty (0 bytes)")
    if head.startswith(b"PK\7\x08") or (path.suffix == ".zip" and path.with_suffix(".z01").exists()):
        command = shlex.join(["zip", "-s", "0", str(path.with_suffix(".zip")), "--out", "joined.zip"])
        raise SourceError(f"{path} is one part of a split archive. `{command}` joins the parts")
    if problem := failed_download(head):
        raise SourceError(f"{path} is {problem}")
    advice = next((text for magic, text in _ADVICE.items() if head.startswith(magic)), None)
    for kind in _FILE_KINDS:
        is_named = kind == _VIDEO_FILE and has_video_extension(path.name)  # Many containers have no fixed first bytes.
        if is_named or (kind.recognises(head) and not (kind == MANIFEST and advice)):
            return _kind_of_text(start_of(path)) if kind == MANIFEST else kind
    known = ", ".join(kind.name for kind in (FOLDER, *_FILE_KINDS))
    advice = advice or f"For images or videos, give their folder. For another format, {_USE_PYTHON}"
    raise SourceError(f"{path} starts with {head[:8]!r} and is none of these: {known}. {advice}")


def _kind_of_text(start: str) -> Kind:
    if is_coco(start):
        return COCO
    # A caption in a table can have a line that starts with "names:", so the first line must be YAML's too.
    return YOLO if is_yolo_description(start) and _YAML_START.match(start) else MANIFEST
