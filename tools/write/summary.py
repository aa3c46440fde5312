"""What `write_dataset` says when it has finished: what was stored, what was not, and how to keep it."""

from __future__ import annotations

import sys

import numpy as np

from ...dataset_format.common.account import SLOW_SHARE
from ...dataset_format.common.arguments import format_size
from ...dataset_format.read.storage import Storage
from ...fields.image.field import ImageField
from ...fields.image.record import ENCODED, INDEXED_JPEG, count_kinds
from ...fields.scalar_fields import IntField
from ...fields.video.field import VideoField
from ...fields.video.record import PACKETS
from ..console import counted, say, warn
from ..inspection.videos import video_kinds, video_totals
from ..sources.names import some
from .destination import Destination
from .samples import Conversion

_GAIN_FOR_INDEXED = "baseline JPEGs about twice as fast, from 1.2 times the bytes"
_GAIN_FOR_SLOW = (
    "progressive JPEGs and PNGs over ten times as fast, from about 1.3 and 0.9 times the bytes "
    "(lossy WebP grows sevenfold)"
)


def print_summary(
    destination: Destination, paths: list[str], conversion: Conversion | None, seconds: float, is_quiet: bool
) -> None:
    """Print the warnings, the skipped samples and what was written. `conversion` is None if files were merged."""
    storage = destination.open(paths)
    if conversion is not None:
        _print_warnings(conversion, storage)
    if not len(storage):
        warn(f"{destination.name} holds no samples")
    if is_quiet:
        return
    size = format_size(sum(shard.file_size for shard in storage.shards))
    shards = f" in {counted(len(storage.shards), 'shard')}" if destination.shard_size or destination.ray else ""
    say(f"Wrote {destination.name}: {counted(len(storage), 'sample')}, {size}{shards}, {seconds:.1f} s")
    classes = storage.description.classes
    lines = [("fields", ", ".join(f"{entry.name} ({entry.type})" for entry in storage.description.fields))]
    lines.append(("classes", "none" if classes is None else f"{len(classes):,}"))
    is_auto = conversion is not None and conversion.options.codec == "auto"
    advice = _describe_images(storage, lines, is_auto) + _describe_videos(storage, lines, is_auto)
    if conversion is not None:
        lines += _account_lines(conversion)
    width = max(len(title) for title, _ in lines)
    for title, text in lines:
        say(f"  {title:{width}}  {text}")
    for line in dict.fromkeys(advice):
        say(line)


def _print_warnings(conversion: Conversion, storage: Storage) -> None:
    for warning in conversion.source.warnings:
        warn(warning)
    _warn_of_one_class(conversion, storage)
    for entry in conversion.account:
        if entry.remark.level == "warning":
            warn(entry.text(entry.remark.flag_cure))
    for bad in conversion.skipped:
        say(f"skipped {bad}", sys.stderr)


def _warn_of_one_class(conversion: Conversion, storage: Storage) -> None:
    """A folder such as images/ around all of the images is taken for a class, while the labels are elsewhere."""
    labels = [
        entry for entry in storage.description.fields if (entry.name, entry.type) == ("label", IntField.type_name)
    ]
    tables, classes = conversion.source.label_tables, storage.description.classes or []
    if not labels or len(storage) < (1 if tables else 2):
        return
    low, high = labels[0].range_of("")
    if low == high:
        name = f"class '{classes[low]}'" if 0 <= low < len(classes) else f"label {low}"
        hint = f". The labels may be in {some(tables, 3)}" if tables else ""
        warn(f"all {counted(len(storage), 'sample')} get the one {name}{hint}")


def _account_lines(conversion: Conversion) -> list[tuple[str, str]]:
    lines: list[tuple[str, str]] = []
    for entry in sorted(conversion.account, key=lambda entry: (entry.remark.level, entry.remark.what)):
        is_warning = entry.remark.level == "warning"
        lines.append(
            (entry.remark.level, f"{entry.title()} (see above)" if is_warning else entry.text(entry.remark.flag_cure))
        )
    if conversion.skipped:
        lines.append(("skipped", f"{counted(len(conversion.skipped), 'bad sample')}, listed above"))
    return lines


def _describe_videos(storage: Storage, lines: list[tuple[str, str]], is_auto: bool) -> list[str]:
    advice = []
    for number, entry in enumerate(storage.description.fields):
        if entry.type == VideoField.type_name and len(storage):
            records = storage.records(number)
            kinds = ", ".join(f"{count:,} as {kind}" for kind, count in video_kinds(records).items())
            lines.append(
                (entry.name, f"{kinds}; {video_totals(int(records['frames'].sum()), records['duration'].sum())}")
            )
            if is_auto and (records["codec"] == PACKETS).any():
                advice.append("--codec tiled-jpeg would load clips several times as fast, from many times the bytes.")
    return advice


def _describe_images(storage: Storage, lines: list[tuple[str, str]], is_auto: bool) -> list[str]:
    """Add a line to `lines` for each image field. If the codec was auto, return what others would gain and cost."""
    advice = []
    for number, entry in enumerate(storage.description.fields):
        if entry.type != ImageField.type_name or not len(storage):
            continue
        records = storage.records(number)
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in count_kinds(records).items())
        if "dtype" in entry.parameters:
            kinds += f", with {counted(entry.parameters['channels'], 'band')} of {entry.parameters['dtype']}"
        lines.append((entry.name, kinds))
        pixels = records["height"].astype(np.float64) * records["width"]
        slow, indexed = (pixels[records["codec"] == codec].sum() / pixels.sum() for codec in (ENCODED, INDEXED_JPEG))
        if slow >= SLOW_SHARE:
            advice.append(f"Pillow decodes {slow:.0%} of the pixels, which is the slow way.")
        gains = [gain for share, gain in ((indexed, _GAIN_FOR_INDEXED), (slow, _GAIN_FOR_SLOW)) if share >= SLOW_SHARE]
        if gains:
            advice.append(
                f"--codec tiled adds no loss, and loads {' and '.join(gains)}. An older Stoker cannot read it."
            )
        if slow >= SLOW_SHARE and entry.parameters.get("mode") != "RGBA":
            advice.append("--codec jpeg would load faster too, at some loss in those images.")
    return advice if is_auto else []
