"""The `dump_dataset` command: its flags, and the order in which their actions run."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ...dataset_format.access.opening import open_storage
from ...dataset_format.access.stores import store_for
from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.files.locations import is_url, public_name
from ...dataset_format.write.output import output_exists
from ..console import BAD_DATA, OK, Parser, counted, home_path, json_object, say, warn
from .contents import Contents
from .damage import damage_lines, salvage, verify
from .export import export
from .preview import spread_indices, write_preview
from .stats import measure, stats_lines
from .summary import describe_sample, sample_lines, summarise, summary_lines

_PREVIEW_COUNT, _STRIP_COUNT = 32, 8

#: An action's result twice: as entries for the `--json` document, and as lines of text.
_Outcome = tuple[dict[str, Any], Iterable[str]]


def build_parser() -> Parser:
    parser = Parser(prog="dump_dataset", description="Show, check or export a Stoker dataset.", allow_abbrev=False)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a file or URL, or the shards of one dataset as a list or a glob")
    add("--json", action="store_true", help="print the summary and all other results as one JSON document")
    add("--sample", type=int, metavar="I", help="show one sample's values")
    add("--stats", action="store_true", help="show channel mean and deviation, class balance and the spread of sizes")
    add(
        "--preview",
        type=home_path,
        metavar="OUT.png",
        help="draw a sheet of labelled images or film strips, or the one that --sample names",
    )
    add("--count", type=int, metavar="N", help="the number of samples that --preview draws and --stats reads")
    add("--verify", action="store_true", help="check every sample, and name the damaged ones")
    add(
        "--salvage",
        type=home_path,
        metavar="OUT",
        help="write the intact samples to a new file, and list the lost ones",
    )
    add(
        "--export",
        type=home_path,
        metavar="DIR",
        help="restore the files to a new folder, or write tensors to OUT.safetensors",
    )
    add("--overwrite", action="store_true", help="let --salvage or --export OUT.safetensors replace a file")
    add("--storage-options", type=json_object, metavar="JSON", help="options for a URL's fsspec filesystem")
    return parser


def run(arguments: argparse.Namespace) -> int:
    if arguments.count is not None:
        whole_number("--count", arguments.count, 1)
        if not arguments.stats and arguments.preview is None:
            raise UsageError("--count is for --preview and --stats. Add one of them")
    contents = Contents(open_storage(arguments.files, storage_options=arguments.storage_options))
    _check_outputs(arguments)
    document: dict[str, Any] = {}
    for report, lines in _actions(contents, arguments):
        document |= report
        for line in () if arguments.json else lines:
            say(line)
    if arguments.json:
        print(json.dumps(summarise(contents) | document, indent=2))
    elif not document:
        for line in summary_lines(summarise(contents)):
            say(line)
    return BAD_DATA if arguments.verify and document["damaged"] else OK


def _actions(contents: Contents, arguments: argparse.Namespace) -> Iterator[_Outcome]:
    storage, progress = contents.storage, sys.stderr.isatty()
    index = None if arguments.sample is None else _checked_index(contents, arguments.sample)
    if arguments.salvage is not None:
        store, name = store_for(arguments.salvage, arguments.storage_options), public_name(arguments.salvage)
        damaged = salvage(storage, store, arguments.salvage, progress)
        yield {"damaged": damaged, "salvage": name}, damage_lines(storage, damaged, name)
    elif arguments.verify:
        damaged = verify(storage, progress)
        yield {"damaged": damaged}, damage_lines(storage, damaged, None)
    if index is not None:
        sample = describe_sample(contents, index)
        yield {"sample": sample}, sample_lines(contents, sample)
    if arguments.stats:
        stats = measure(contents, arguments.count, progress)
        yield {"stats": stats}, stats_lines(stats, len(storage))
    if arguments.preview is not None:
        count = arguments.count or (-(-_STRIP_COUNT // len(contents.videos)) if contents.videos else _PREVIEW_COUNT)
        indices = spread_indices(len(storage), count) if index is None else [index]
        write_preview(contents, indices, arguments.preview)
        report = {"path": arguments.preview, "samples": indices}
        yield {"preview": report}, [f"drew {counted(len(indices), 'sample')} in {arguments.preview}"]
    if arguments.export is not None:
        yield _export(contents, arguments.export, progress)


def _export(contents: Contents, path: str, progress: bool) -> _Outcome:
    report: dict[str, Any]
    if _is_tensor_file(path):
        from .export_tensors import export_safetensors

        export_safetensors(contents.storage, path)
        report = {"path": path, "left_out": []}
    else:
        report = export(contents, path, progress)
    for name in report["left_out"]:
        warn(f"field {name!r} was left out: this kind of export has no form for its type")
    if contents.videos and not _is_tensor_file(path):
        warn("the videos were encoded anew, as H.264 without sound, so they differ slightly from the stored frames")
    tables = f", with the tables {', '.join(report['tables'])}" if report.get("tables") else ""
    return {"export": report}, [f"exported {counted(len(contents.storage), 'sample')} to {path}{tables}"]


def _checked_index(contents: Contents, index: int) -> int:
    length = len(contents.storage)
    if not -length <= index < length:
        raise UsageError(f"{contents.storage.name} has {counted(length, 'sample')}, so there is no sample {index}")
    return index % length


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Check the outputs' names before any work is done, because a pass over a large dataset takes long."""
    tensor_file = arguments.export if arguments.export and _is_tensor_file(arguments.export) else None
    if "" in (arguments.salvage, arguments.export, arguments.preview):
        raise UsageError("an output's name is empty")
    if any(map(is_url, filter(None, (arguments.export, arguments.preview)))):
        raise UsageError("an export or a preview is written to a local path, not to a URL")
    for path in filter(None, (arguments.salvage, tensor_file)):
        if not arguments.overwrite and output_exists(path, arguments.storage_options):
            raise UsageError(f"{public_name(path)} exists. Name another file, or pass --overwrite")


def _is_tensor_file(path: str) -> bool:
    return path.lower().endswith(".safetensors")
