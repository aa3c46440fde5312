"""The `write_dataset` command: folders, archives and tables in, one Stoker file out."""

from __future__ import annotations

import contextlib
import os
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from ..dataset_format.errors import UsageError
from ..dataset_format.locations import is_url, public_name
from .console import warn
from .sources.base import SourceError, SourceOptions
from .sources.classes import read_class_list
from .sources.detection import MANIFEST, STOKER, Kind, detect, kind_of
from .write_arguments import build_parser, expand_sources, limits_set, refuse_unused, source_options
from .write_destination import Destination
from .write_samples import Conversion
from .write_summary import print_summary

__all__ = ["build_parser", "run"]


def run(arguments: Namespace) -> None:
    started = time.monotonic()
    names = expand_sources(arguments.sources)
    destination = Destination(arguments.output, arguments.shard_size, arguments.storage_options, arguments.ray)
    with limits_set(arguments):
        # What is not a local file or folder may still be a URL, or the name of a set of shards.
        kind = STOKER if all(map(destination.names_dataset, names)) else detect(_local_paths(names))
        refuse_unused(arguments, kind)
        _check_output(destination, names, kind, arguments.overwrite)
        if kind == STOKER:
            paths = destination.merge(names, arguments.shuffle, arguments.seed, not arguments.quiet)
            conversion = None
        else:
            paths, conversion = _convert(arguments, kind, names, destination)
        print_summary(destination, paths, conversion, time.monotonic() - started, arguments.quiet)


def _convert(
    arguments: Namespace, kind: Kind, names: list[str], destination: Destination
) -> tuple[list[str], Conversion]:
    options = source_options(arguments, destination.scratch)
    options.image_field()  # A wrong flag should not wait for the scan.
    if arguments.classes_from is not None:
        options = replace(options, classes=_classes_of(arguments.classes_from, destination, options))
    with contextlib.closing(kind.open(_local_paths(names), options)) as source:
        if options.classes is not None and source.classes is None:
            warn(f"--classes-from has no effect, since {names[0]} has no labels")
        while source.warnings:
            warn(source.warnings.pop(0))
        conversion = Conversion(source, options)
        paths = conversion.write(destination, arguments.workers, arguments.seed if arguments.shuffle else None)
    return paths, conversion


def _local_paths(names: list[str]) -> list[Path]:
    for name in filter(is_url, names):
        raise UsageError(f"{public_name(name)} is a URL, which is for Stoker files only. Download other sources first")
    return list(map(Path, names))


def _check_output(destination: Destination, names: list[str], kind: Kind, overwrite: bool) -> None:
    """All before the scan, which may take long."""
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
    if not overwrite and destination.exists():
        raise UsageError(f"{destination.name} exists already. Pass --overwrite to replace it")


def _classes_of(name: str, destination: Destination, options: SourceOptions) -> list[str]:
    if destination.names_dataset(name):
        classes = destination.open([name]).description.classes
    elif not os.path.exists(name):
        raise UsageError(f"--classes-from {name} does not exist. Convert the training set first")
    elif (kind := kind_of(Path(name))) == MANIFEST:
        classes = read_class_list(Path(name))
    else:
        with contextlib.closing(
            kind.open([Path(name)], SourceOptions(progress=options.progress, skip_bad=True))
        ) as source:
            classes = None if source.classes is None else list(source.classes)
    if not classes:
        raise UsageError(
            f"--classes-from {public_name(name)} has no class names. Give a labelled file or a list of names"
        )
    return classes
