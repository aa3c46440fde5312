"""The `write_dataset` command: the steps of a conversion, from finding the kind of source to printing the summary."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...dataset_format.access.opening import DatasetSource
from ...dataset_format.common.account import Account
from ...dataset_format.common.errors import UsageError
from ...dataset_format.files.locations import (
    expand_braces,
    is_pattern,
    is_url,
    location_text,
    natural_order,
    public_name,
)
from ...dataset_format.layout import MAGIC
from ..console import warn
from ..sources.base import IndexedSource, Source, SourceError, SourceOptions
from ..sources.detection import FOLDER, MANIFEST, STOKER, Kind, detect, files_in_place_of, kind_of, kind_of_folders
from ..sources.folders.pairs import PairedImages
from ..sources.names import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, extension_of, head_of
from ..sources.tables.classes import read_class_list
from .composed import composed_source
from .destination import Destination
from .flags import build_parser, limits_set, refuse_unused, repacks, sort_flags, source_options
from .repack import RepackedSource
from .samples import Conversion
from .summary import print_summary
from .videos import check_video_flags

__all__ = ["build_parser", "run"]  # What `run_command` calls.

#: A file with such an extension is never replaced: it is an input, and the output's name was forgotten.
_INPUT_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | {"csv", "tsv", "json", "jsonl", "parquet", "zip", "tar", "gz"}


def expand_sources(names: list[str]) -> list[str]:
    """Expand wildcards, which Windows' shells do not, and braces: shard-{000..127}.tar and {train,extra}.tar."""
    expanded = []
    for name in map(location_text, names):
        if os.path.exists(name):
            expanded.append(name)
        elif (spelled := expand_braces(name)) != [name]:
            expanded += expand_sources(spelled)
        elif is_pattern(name) and not is_url(name) and not name.endswith(".stoker"):
            expanded += sorted(glob.glob(name), key=natural_order) or [name]
        else:
            expanded.append(name)
    return expanded


def run(arguments: Namespace) -> None:
    started = time.monotonic()
    sort_flags(arguments)
    if "" in (*arguments.sources, arguments.output):  # As a path, it would be the current folder.
        raise UsageError("a source's or the output's name is empty. If it is a shell's variable, set that")
    composed = composed_source(arguments.sources, arguments.storage_options)
    names = expand_sources(arguments.sources) if composed is None else []
    destination = Destination(arguments.output, arguments.shard_size, arguments.storage_options, arguments.ray)
    with limits_set(arguments):
        # What is not a local file or folder may still be a URL, or the name of a set of shards.
        kind = (
            STOKER
            if composed or all(map(destination.names_dataset, names))
            else detect(_local_paths(names), arguments.annotations)
        )
        left_out, videos = Account(), bool(arguments.videos)
        kind = kind_of_folders(names, videos, warn) if kind == FOLDER else kind
        is_one_folder = kind == FOLDER and len(names) == 1
        if is_one_folder and (files := files_in_place_of(Path(names[0]), left_out, not arguments.quiet, videos)):
            kind, names = detect(files), list(map(str, files))
        refuse_unused(arguments, kind)
        if arguments.seed and not arguments.shuffle:
            warn("--seed has no effect on its own. To store the samples in a random order, add --shuffle")
        _check_output(destination, names, kind, arguments.overwrite)
        conversion: Conversion | None
        if kind == STOKER and repacks(arguments):
            paths, conversion = _repack(arguments, composed or names, destination)
        elif kind == STOKER:
            paths = destination.merge(composed or names, arguments.shuffle, arguments.seed, not arguments.quiet)
            conversion = None
        else:
            paths, conversion = _convert(arguments, kind, names, destination)
            conversion.account.merge(left_out)
        print_summary(destination, paths, conversion, time.monotonic() - started, arguments.quiet)


def _convert(
    arguments: Namespace, kind: Kind, names: list[str], destination: Destination
) -> tuple[list[str], Conversion]:
    options = source_options(arguments, destination.scratch)
    if options.codec.endswith("jpeg") and options.mode == "RGBA":
        raise UsageError(
            f"JPEG has no alpha channel, so --codec {options.codec} does not go with --mode RGBA. Leave one out"
        )
    options.image_field()  # Raises for wrong image flags now, and not after a long scan.
    if arguments.classes_from is not None:
        options = replace(options, classes=_classes_of(arguments.classes_from, destination, options))
    with contextlib.closing(_open(kind, names, options)) as source:
        check_video_flags(arguments, source)
        conversion = Conversion(source, options)
        if options.classes is not None and source.classes is None:
            warn(f"--classes-from has no effect, since {names[0]} has no labels")
        while source.warnings:
            warn(source.warnings.pop(0))
        paths = conversion.write(destination, arguments.workers, arguments.seed if arguments.shuffle else None)
    return paths, conversion


def _open(kind: Kind, names: list[str], options: SourceOptions) -> Source:
    source = kind.open(_local_paths(names), options)
    if not options.pairs:
        return source
    assert isinstance(source, IndexedSource)
    try:
        return PairedImages(source, options)
    except BaseException:
        source.close()
        raise


def _repack(arguments: Namespace, names: DatasetSource, destination: Destination) -> tuple[list[str], Conversion]:
    options, seed = source_options(arguments, destination.scratch), arguments.seed if arguments.shuffle else None
    conversion = Conversion(RepackedSource(partial(destination.open_to_scan, names), options, seed), options)
    paths = conversion.write(destination, arguments.workers, None)
    # The usual cures are flags for converting the source files, which do not apply here.
    remarks, conversion.account = conversion.account, Account()
    for entry in remarks:
        cure = "To keep that, convert the source files again" if entry.remark.level == "warning" else ""
        conversion.account.add_entry(entry._replace(remark=entry.remark._replace(flag_cure=cure)))
    return paths, conversion


def _local_paths(names: list[str]) -> list[Path]:
    for name in filter(is_url, names):
        raise UsageError(f"{public_name(name)} is a URL, which is for Stoker files only. Download other sources first")
    return list(map(Path, names))


def _check_output(destination: Destination, names: list[str], kind: Kind, overwrite: bool) -> None:
    """Check that the output can be written. This comes before the scan of the source, which may take long."""
    destination.check_folder()
    output = destination.output
    if os.path.isfile(output) and kind != STOKER:
        # `write_dataset *.tar --overwrite`, with the output forgotten, must not destroy the last archive.
        is_source = any(os.path.samefile(name, output) for name in names)
        with contextlib.suppress(SourceError):
            is_source = is_source or (kind_of(Path(output)) == kind and not output.endswith(".stoker"))
        if is_source:
            raise UsageError(
                f"the last argument is the output, but {output} is a {kind.name}. Add a name, such as out.stoker"
            )
    if os.path.isfile(output) and extension_of(output) in _INPUT_EXTENSIONS and head_of(output, len(MAGIC)) != MAGIC:
        raise UsageError(
            f"the last argument is the output, but {output} holds other data. Add a name, such as out.stoker"
        )
    if not overwrite and destination.exists():
        raise UsageError(f"{destination.name} exists already. Pass --overwrite to replace it")


def _classes_of(name: str, destination: Destination, options: SourceOptions) -> list[str]:
    """Read the class names of `--classes-from`, which is a Stoker file, a list of names, or another source."""
    if destination.names_dataset(name):
        classes = destination.open([name]).description.classes
    elif not os.path.exists(name):
        raise UsageError(f"--classes-from {name} does not exist. Convert the training set first")
    elif (kind := detect([Path(name)], options.annotations)) == MANIFEST:
        classes = read_class_list(Path(name))
    else:
        with contextlib.closing(
            kind.open([Path(name)], SourceOptions(progress=options.progress, skip_bad=True, split=options.split))
        ) as source:
            classes = None if source.classes is None else list(source.classes)
    if not classes:
        raise UsageError(
            f"--classes-from {public_name(name)} has no class names. Give a labelled file or a list of names"
        )
    return classes
