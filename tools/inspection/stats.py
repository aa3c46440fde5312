"""`dump_dataset --stats`: the mean and deviation of each channel, the balance of classes, and the spread of sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.common.progress import progress_bar
from ...fields.image import pillow
from ..console import counted
from .contents import Contents, columns, plain
from .videos import STRIP_LENGTH, spread_frames, video_measures

#: The pixels read by default. That is all of CIFAR, or a few thousand photos, which give a mean to about half a level.
#: Of deep images, it is the number of values.
_PIXELS_READ = 500_000_000
#: A deep image is measured in pieces of this many values, since each takes several copies in float64.
_VALUES_AT_ONCE = 1 << 18
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}
_SIZE_MEMBERS = ("height", "width", "length", "count", "size")
_CLASSES_SHOWN = 20


def measure(contents: Contents, count: int | None, progress: bool) -> dict[str, Any]:
    """A report for each field. `count` is the number of images whose pixels are read."""
    reports: dict[str, Any] = {}
    for number in contents.fields if len(contents.storage) else ():
        entry, records = contents.entries[number], contents.storage.records(number)
        members = {name: records[name] for name in _SIZE_MEMBERS if name in (records.dtype.names or ())}
        if entry.type in ("int", "float"):
            members = {"value": records}
        elif number in contents.of_type("boxes", "keypoints", "instances"):  # Their height and width are the image's.
            members = {"count": records["count"]}
        elif number in contents.videos:
            members |= video_measures(records)
        report: dict[str, Any] = {"spread": {name: _spread(values) for name, values in members.items()}}
        if number in contents.images or number in contents.videos:
            report |= _channels(contents, number, count, progress)
        if number == contents.label:
            report["balance"] = _balance(contents, records)
        reports[entry.name] = report
    return reports


def stats_lines(reports: dict[str, Any], num_samples: int) -> Iterator[str]:
    if not num_samples:
        yield "there are no samples to measure"
    for name, report in reports.items():
        if report["spread"]:
            yield name
        if "mean" in report:
            share = "all" if report["images_read"] == num_samples else f"a random {report['images_read']:,} of"
            what, noun = (
                (f"{STRIP_LENGTH} frames of each", "video") if "fps" in report["spread"] else ("the pixels", "image")
            )
            yield f"  over {what} of {share} {counted(num_samples, noun)}:"
            yield from _band_lines(report) if "not_finite" in report else _channel_lines(report)
        if "balance" in report:
            yield from _balance_lines(report["balance"], num_samples)
        elif report["spread"]:
            spreads = [(member, *map(_number, spread.values())) for member, spread in report["spread"].items()]
            yield from columns([("", *_QUANTILES, "mean"), *spreads])


def _channel_lines(report: dict[str, Any]) -> Iterator[str]:
    rows = [
        (measure, "in 0..255", _numbers(report[measure], 1, 2), "in 0..1", _numbers(report[measure], 255, 4))
        for measure in ("mean", "std")
    ]
    return columns(rows, "    ")


def _band_lines(report: dict[str, Any]) -> Iterator[str]:
    """A table of the bands, and then the two lists that `NormalizeImage` takes."""
    names = ["min", "max", "mean", "std", *["not_finite"] * any(report["not_finite"])]
    rows = [(band, *map(_number, row)) for band, row in enumerate(zip(*map(report.__getitem__, names), strict=True))]
    yield from columns([("band", *(name.replace("_", " ") for name in names)), *rows], "    ")
    for name in ("mean", "std"):
        yield f"    {name} = [{', '.join(f'{float(value):.6g}' for value in report[name])}]"


def _spread(values: Array) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        quantiles = np.quantile(values, list(_QUANTILES.values()), method="nearest")
        numbers = [*quantiles.tolist(), float(values.mean())]
    return dict(zip([*_QUANTILES, "mean"], plain(numbers), strict=True))


def _channels(contents: Contents, number: int, count: int | None, progress: bool) -> dict[str, Any]:
    records = contents.storage.records(number)
    order = np.random.RandomState(0).permutation(len(records))
    field: Any = contents.fields[number]
    is_video = number in contents.videos
    is_deep = not is_video and field.is_deep
    if count is None:
        pixels = np.cumsum(records["height"][order].astype(np.float64) * records["width"][order])
        count = (
            int(
                np.searchsorted(pixels, _PIXELS_READ / (field.channels if is_deep else STRIP_LENGTH if is_video else 1))
            )
            + 1
        )
    chosen = np.sort(order[:count]).tolist()

    def images() -> Iterator[Array]:
        with progress_bar("reading pixels", len(chosen), progress) as bar:
            for index in chosen:
                value = contents.value(contents.sample(index), number)
                yield from value[spread_frames(value, STRIP_LENGTH)] if is_video else [value]
                bar.update()

    return (_bands(images(), field.channels) if is_deep else _levels(images())) | {"images_read": len(chosen)}


def _bands(images: Iterable[Array], channels: int) -> dict[str, Any]:
    """NaNs and infinities are counted, and left out of the rest.

    Each piece's squares are summed about its own mean, which keeps a small deviation of large values precise.
    """
    count, mean, squares, not_finite = np.zeros((4, channels))
    low, high, step = np.full(channels, np.nan), np.full(channels, np.nan), -(-_VALUES_AT_ONCE // channels)
    for pixels in (image.reshape(-1, channels) for image in images):
        for start in range(0, len(pixels), step):
            values = pixels[start : start + step].T.astype(np.float64, order="C")
            values[~np.isfinite(values)] = np.nan
            own = np.count_nonzero(~np.isnan(values), axis=1)
            own_mean = np.nansum(values, axis=1) / np.maximum(own, 1)
            share, shift = own / np.maximum(count + own, 1), own_mean - mean
            squares += np.nansum((values - own_mean[:, None]) ** 2, axis=1) + shift**2 * count * share
            count, mean, not_finite = count + own, mean + shift * share, not_finite + values.shape[1] - own
            low, high = np.fmin(low, np.fmin.reduce(values, axis=1)), np.fmax(high, np.fmax.reduce(values, axis=1))
    count, mean = np.where(count, [count, mean], np.nan)
    found = {
        "mean": mean,
        "std": np.sqrt(squares / count),
        "min": low,
        "max": high,
        "not_finite": not_finite.astype(int),
    }
    return {name: plain(values) for name, values in found.items()}


def _levels(images: Iterable[Array]) -> dict[str, Any]:
    histogram: Any = sum(np.reshape(pillow.image_from(image).histogram(), (-1, 256)) for image in images)
    shares, levels = histogram / histogram.sum(axis=1, keepdims=True), np.arange(256)
    mean = shares @ levels
    deviation = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    return {"mean": mean.tolist(), "std": deviation.tolist()}


def _balance(contents: Contents, labels: Array) -> list[dict[str, Any]]:
    counts = dict.fromkeys(range(len(contents.storage.description.classes or ())), 0)
    counts.update(zip(*(part.tolist() for part in np.unique(labels, return_counts=True)), strict=True))
    return [{"label": label, "class": contents.class_name(label), "count": counts[label]} for label in sorted(counts)]


def _balance_lines(balance: list[dict[str, Any]], num_samples: int) -> Iterator[str]:
    ranked = sorted(balance, key=lambda entry: -entry["count"])
    empty = sum(not entry["count"] for entry in ranked)
    sizes = f"largest {ranked[0]['count']:,}, smallest {ranked[-1]['count']:,}" + (f", {empty:,} empty" * bool(empty))
    yield f"  {counted(len(ranked), 'class', 'classes')}: {sizes}"
    rows = [
        (entry["label"], entry["class"] or "", f"{entry['count']:,}", f"{entry['count'] / num_samples:.1%}")
        for entry in ranked
    ]
    if len(rows) > _CLASSES_SHOWN:
        rows[_CLASSES_SHOWN // 2 : -_CLASSES_SHOWN // 2] = [("...", "", "", "")]
    yield from columns(rows, "    ")


def _numbers(values: list[float], divisor: int, digits: int) -> str:
    return f"[{', '.join(f'{value / divisor:.{digits}f}' for value in values)}]"


def _number(value: object) -> str:
    return f"{value:,.6g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)
