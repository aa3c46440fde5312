"""The flags of `write_dataset`: their parser, the options that they become, and the refusal of those without effect."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path

from ...dataset_format.common import limits
from ...dataset_format.common.errors import UsageError
from ...fields.image.field import CODECS
from ...fields.image.record import DTYPES
from ..console import Parser, home_path, json_object
from ..sources.base import SourceOptions
from ..sources.detection import ANNOTATED_KINDS, COCO_TREE, FOLDER, SIDECAR_OPTIONS, STOKER, TAR, TENSORS, ZIP, Kind
from ..sources.tables.columns import field_name

_LIMITS = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
_COLUMN_TYPES = (
    "int",
    "float",
    "text",
    "json",
    "bytes",
    "image",
    "video",
    "mask",
    "deep",
    "array",
    "multilabel",
    "columns",
    "drop",
)
_IMAGE_OPTIONS = (
    "codec",
    "mode",
    "max_resolution",
    "quality",
    "apply_orientation",
    "fps",
    "mask_dtype",
    "background",
    "array_columns",
    "deep_columns",
    "deep_dtype",
)
#: The options that only some kinds of source take.
_KINDS_OPTIONS = (
    "masks",
    "sidecars",
    "numeric_labels",
    "class_per_source",
    "root",
    "webdataset",
    "pairs",
    "annotations",
    "split",
    "videos",
    *SIDECAR_OPTIONS,
)
#: The flags whose spelling does not follow from their option's name.
_FLAGS = {"apply_orientation": "--no-orientation", "pairs": "--pair"}
_FLAGS |= dict.fromkeys(("column_types", "array_columns", "deep_columns", "json_columns"), "--column")
#: With one of these codecs, or with deep columns, a Stoker file is repacked, and these options apply to it.
_REPACKING_CODECS, _REPACKING_OPTIONS = ("tiled", "tiled-jpeg"), ("codec", "quality", "deep_columns", "deep_dtype")
_VIDEO_REPACKING_OPTIONS = ("max_resolution", "fps", "column_types")


def build_parser() -> Parser:
    parser = Parser(
        prog="write_dataset",
        usage="%(prog)s SOURCE... OUTPUT [options]",
        description="Convert images or videos and their labels into one Stoker file.",
        epilog="Exit codes: 0, 1 for bad data, 2 for bad usage.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    kinds = (
        "folders, zip or tar archives, WebDataset shards, manifests, COCO's JSON, YOLO's data.yaml, LeRobot datasets, "
        "or Parquet, tensor, FFCV or Stoker files"
    )
    add(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help=f"""{kinds}; or a composed source, such as 'Join("a.stoker", "b.stoker")'""",
    )
    add("output", metavar="OUTPUT", help="the path or URL to write, such as train.stoker")
    add("--workers", type=_whole(1), default=-1, metavar="N", help="processes that encode (default: one a core)")
    add("--shuffle", action="store_true", help="store the samples in a random order")
    add("--seed", type=_whole(0, 2**32 - 1), default=0, metavar="S", help="of that order (default: 0)")
    add(
        "--classes-from",
        type=home_path,
        metavar="FILE",
        help="take the labels of this Stoker file, folder or list of names",
    )
    add("--skip-bad", action="store_true", help="leave out samples that cannot be read, and list them")
    add("--overwrite", action="store_true", help="replace OUTPUT if it exists")
    add("--quiet", action="store_true", help="print only warnings, skipped samples and errors")

    add = parser.add_argument_group("images").add_argument
    add(
        "--codec",
        choices=CODECS,
        help="auto (default) keeps files as they are; tiled loads fastest and adds no loss; "
        "tiled-jpeg and jpeg re-encode other formats; raw stores pixels",
    )
    add("--max-resolution", type=_whole(1), metavar="N", help="shrink images whose longest side is larger")
    add("--quality", type=_whole(1, 100), metavar="Q", help="of the JPEGs that are encoded (default: 90)")
    add("--mode", type=str.upper, choices=("RGB", "L", "RGBA"), help="the channels to deliver (default: RGB)")
    add("--no-orientation", dest="apply_orientation", action="store_const", const=False, help="ignore EXIF orientation")
    add("--background", metavar="COLOUR", help="put behind transparent pixels, such as white or '#808080'")
    add(
        "--masks",
        type=lambda text: Path(home_path(text)),
        metavar="FOLDER",
        help="pair each image with the mask of the same stem",
    )
    add("--mask-dtype", choices=("uint8", "uint16"), help="default: the depth of some of the masks")
    add("--deep-dtype", choices=DTYPES, help="for --column NAME=deep (default: the depth of some of the images)")

    add = parser.add_argument_group("videos, to which --codec, --max-resolution and --quality apply too").add_argument
    add("--videos", action="store_const", const=True, help="store the videos of a source that could be read otherwise")
    add("--fps", type=_rate, metavar="RATE", help="with a tiled codec, the most frames to keep of each second")

    add = partial(
        parser.add_argument_group("folders and archives of them").add_argument, action="store_const", const=True
    )
    add("--sidecars", help="store files such as 1.txt beside 1.jpg, and the columns of metadata.jsonl or metadata.csv")
    add("--numeric-labels", help="give a class folder that is named by a number that number as its label")
    add("--class-per-source", help="make each folder or archive one class, named as it is")

    add = parser.add_argument_group("annotations and pairs").add_argument
    add("--annotations", choices=ANNOTATED_KINDS, help="read a folder or an archive as COCO, YOLO or Pascal VOC")
    add("--split", metavar="NAME", help="the part of such a dataset to take, such as train")
    add(
        "--pair",
        dest="pairs",
        type=_pair,
        action="append",
        metavar="NAME=FOLDER",
        help="add a field with a second image for each image, such as high=DIV2K_train_HR",
    )

    add = parser.add_argument_group("archives and tables").add_argument
    add(
        "--root",
        type=home_path,
        metavar="FOLDER",
        help="the folder to take from an archive, or where the paths in a table or in annotations start",
    )
    add("--webdataset", action=BooleanOptionalAction, help="whether a tar is a shard (default: by content)")
    add("--image-column", metavar="NAME", help="the column of images, if its name does not tell")
    add("--label-column", metavar="NAME", help="the column of labels, if its name does not tell")
    add("--label-separator", type=_separator, metavar="TEXT", help="what stands between the labels of multi-label data")
    add(
        "--column",
        dest="column_types",
        type=_column,
        action="append",
        metavar="NAME=TYPE",
        help=f"{', '.join(_COLUMN_TYPES)}. deep keeps every bit and band of an image field, from any source. "
        "array does too, in an array field. columns adds a field for each key of a JSON field",
    )
    add("--decimal", choices=(".", ","), metavar="MARK", help="the mark before a fraction: . or ,")
    add(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="of a manifest, sidecars, annotations, a shard's text or a zip's names, if not Unicode, such as cp1251",
    )

    add = parser.add_argument_group("shards, object storage and clusters").add_argument
    add("--shard-size", metavar="SIZE", help="write several files of at most this size, such as 500MB")
    add("--storage-options", type=json_object, metavar="JSON", help="fsspec's options for URLs")
    add("--ray", nargs="?", const=True, metavar="ADDRESS", help="encode on a Ray cluster, into shards")

    add = parser.add_argument_group("limits").add_argument
    for limit in _LIMITS:
        flag = limit.variable.lower().removeprefix("stoker").replace("_", "-")
        add(
            f"-{flag}",
            dest=limit.variable,
            type=_whole(1),
            metavar="N",
            help=f"{limit.unit} (default: {limit.default})",
        )
    return parser


def source_options(arguments: Namespace, scratch: str | None) -> SourceOptions:
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(SourceOptions)}
    given |= {"column_types": dict(arguments.column_types or ()), "progress": not arguments.quiet, "scratch": scratch}
    return SourceOptions(**{name: value for name, value in given.items() if value is not None})


def refuse_unused(arguments: Namespace, kind: Kind) -> None:
    """Refuse a flag that has no effect on this kind of source, before time is spent on the conversion."""
    unused = {STOKER: (*_IMAGE_OPTIONS, "classes_from", "json_columns"), TENSORS: _IMAGE_OPTIONS}.get(kind, ())
    allowed = (*kind.options, *(SIDECAR_OPTIONS if arguments.sidecars else ()))
    if is_repacking := kind == STOKER and repacks(arguments):
        allowed = (*_REPACKING_OPTIONS, *_VIDEO_REPACKING_OPTIONS)
    if arguments.deep_dtype is not None and arguments.deep_columns is None:
        raise UsageError("--deep-dtype is for the fields that are stored as deep images. Add --column image=deep")
    if arguments.split is not None and kind in (FOLDER, ZIP, TAR):
        raise UsageError("--split is for annotated datasets. Say which kind this is, as in --annotations yolo")
    is_listed_whole = arguments.annotations and kind != COCO_TREE and any(map(os.path.isdir, arguments.sources))
    if arguments.root is not None and is_listed_whole:
        raise UsageError("--root is for an archive or a data.yaml. Name the folder itself as the source")
    if arguments.numeric_labels and arguments.classes_from is not None:
        raise UsageError("--numeric-labels and --classes-from each decide the labels. Leave one out")
    if kind == STOKER and arguments.codec is not None and not is_repacking:
        raise UsageError(
            "this codec does not apply to a Stoker file, whose images are copied as they are or repacked only as "
            "tiles. Pass --codec tiled"
        )
    for name in (*_KINDS_OPTIONS, *unused):
        if getattr(arguments, name) is not None and name not in allowed:
            flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
            reason = ", whose samples are copied as they are" if kind == STOKER and not is_repacking else ""
            advice = ". Pass it when you convert the source files" if kind == STOKER else ""
            if kind == STOKER and name in ("max_resolution", "fps"):
                advice += ". For videos, add --codec tiled-jpeg"
            raise UsageError(f"{flag} does not apply to a {kind.name}{reason}{advice}")
    if kind == STOKER and not is_repacking and (arguments.skip_bad or arguments.ray):
        advice = "; `dump_dataset --salvage` leaves out damaged samples" if arguments.skip_bad else ""
        raise UsageError(f"{'--skip-bad' if arguments.skip_bad else '--ray'} does not apply to a Stoker file{advice}")


def repacks(arguments: Namespace) -> bool:
    changes_types = arguments.deep_columns is not None or "video" in (arguments.column_types or {}).values()
    return arguments.codec in _REPACKING_CODECS if arguments.codec else changes_types


@contextlib.contextmanager
def limits_set(arguments: Namespace) -> Iterator[None]:
    """Set the limits' environment variables from the flags. Workers inherit them, whether forked or spawned."""
    given = {limit.variable: str(value) for limit in _LIMITS if (value := getattr(arguments, limit.variable))}
    before = {name: os.environ[name] for name in given if name in os.environ}
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given:
            del os.environ[name]
        os.environ.update(before)


def _whole(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= (most or int(text)):
                return int(text)
        rule = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ArgumentTypeError(f"must be a whole number {rule}, not {text!r}")

    return parse


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError, ArithmeticError):
        if 1e-6 <= (rate := float(Fraction(text))) <= 1e6:
            return rate
    raise ArgumentTypeError(f"must be a number above 0, such as 10, 7.5 or 30000/1001, not {text!r}")


def _separator(text: str) -> str:
    if not text:
        raise ArgumentTypeError("must not be empty. For a space, put it in quotes: ' '")
    return text.replace("\\t", "\t")


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ArgumentTypeError(f"{name!r} is not a text encoding that Python knows") from None
    return name


def _column(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in _COLUMN_TYPES:
        raise ArgumentTypeError(f"must be NAME=TYPE with one of the types {', '.join(_COLUMN_TYPES)}, not {text!r}")
    return field_name(name), kind


def _pair(text: str) -> tuple[str, Path]:
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise ArgumentTypeError(f"must be NAME=FOLDER, such as high=HR, not {text!r}")
    return field_name(name), Path(home_path(folder))


def _sort_columns(arguments: Namespace) -> None:
    """Leave to the source only the types that it handles. The others apply to the fields of any source."""
    types = dict(arguments.column_types or ())
    for kind, option in (("array", "array_columns"), ("deep", "deep_columns"), ("columns", "json_columns")):
        setattr(arguments, option, [name for name in types if types[name] == kind] or None)
        types = {name: other for name, other in types.items() if other != kind}
    keys = tuple(f"{name}." for name in arguments.json_columns or ())
    arguments.key_types = {name: kind for name, kind in types.items() if name.startswith(keys)}
    arguments.column_types = {name: kind for name, kind in types.items() if not name.startswith(keys)} or None
    if field_name(arguments.label_column or "").startswith(keys):
        arguments.label_key, arguments.label_column = arguments.label_column, None


def sort_flags(arguments: Namespace) -> None:
    """Turn the flags that may be repeated, `--column` and `--pair`, into the options that they stand for."""
    _sort_columns(arguments)
    if arguments.pairs and len(dict(arguments.pairs)) < len(arguments.pairs):
        raise UsageError("--pair names one field twice. Give each folder a name of its own")
    arguments.pairs = dict(arguments.pairs or ()) or None
