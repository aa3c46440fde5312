"""LeRobot datasets as a source: each episode is one sample, with a video for each camera and a row for each frame.

In version 2, each episode has files of its own. In version 3, many share one table and one video of each camera.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....dataset_format.common.account import Remark, report
from ....dataset_format.common.errors import UsageError, describe_exception
from ....dataset_format.common.limits import FIELDS, check_json_depth
from ....dataset_format.common.memory import Array
from ....fields.array.bytes_fields import JSONField, TextField
from ....fields.array.field import NDArrayField
from ....fields.base import Field
from ....fields.image.arrays import read_array
from ....fields.scalar_fields import IntField
from ....fields.video.field import VideoField, VideoSpan
from ....fields.video.store import VideoWriter
from ..base import IndexedSource, Source, SourceError, SourceOptions
from ..folders.tree import read_file
from ..names import is_system_file
from . import columns
from .parquet_table import ParquetTable

#: These only count frames and episodes, which a sample's number and its rows do too.
_COUNTERS = ("frame_index", "index", "episode_index")
_KEPT_INFO = ("fps", "robot_type", "splits", "features")
_MOST_TASKS = 1 << 24

_COUNTING = Remark("ignored", "columns that only count the frames")
_UNDECLARED = Remark("warning", "columns that meta/info.json does not list, and are not stored", "List them there")
_EPISODE_STATS = Remark("ignored", "tables of each episode's statistics")
_DEPTH_VIDEOS = Remark(
    "warning", "depth videos, which load as 8-bit levels and not as distances", "--column <field>=drop leaves them out"
)
_SEVERAL_TASKS = Remark(
    "warning", "episodes with several tasks, of which 'task' is the first", "'task_index' has that of each frame"
)


class _Episode(NamedTuple):
    number: int
    length: int
    table: Path
    #: For each camera that is stored as a video, its file and the second at which the episode starts there.
    videos: dict[str, tuple[Path, float]]


class _EpisodeVideo(NamedTuple):
    """A value for `VideoField`, which must turn out to have a frame for each of the episode's rows."""

    span: VideoSpan
    length: int

    def _store_video(self, writer: VideoWriter, field: VideoField) -> None:
        self.span._store_video(writer, field)
        if len(writer) != self.length:
            raise UsageError(
                f"the episode has {self.length} rows, but {len(writer)} frames in {self.span.source!s}. "
                "Copy that file again"
            )


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    if len(paths) > 1:
        raise UsageError("LeRobot datasets are converted one at a time. Then merge the results, or give them to Mix")
    if options.fps is not None:
        raise UsageError(
            "--fps would leave the videos with fewer frames than the actions have rows. Leave it out, and skip frames "
            "when loading, with offsets and the step of FrameWindows"
        )
    return LeRobotEpisodes(paths[0], options)


class LeRobotEpisodes(IndexedSource):
    """The fields are the dataset's features under their own names, and then `episode_index` and `task`."""

    def __init__(self, root: Path, options: SourceOptions) -> None:
        super().__init__({})
        self._root = root.absolute()
        with self._reading("meta/info.json") as path:
            info = _parse(path.read_bytes())
            version, self._fps, features = str(info["codebase_version"]), float(info["fps"]), dict(info["features"])
            if not version.startswith(("v2.", "v3.")):
                raise SourceError(f"{root} is a LeRobot dataset of version {version}, and Stoker reads v2 and v3")
            if not 0 < self._fps < 1e6:
                raise ValueError(f"fps is {self._fps}")
            self._add_fields(features, options)
        is_shared = version.startswith("v3.")
        self._episodes = sorted(self._shared_episodes(info) if is_shared else self._separate_episodes(info))
        if not self._episodes:
            raise SourceError(f"{root} has no episodes. If it is being recorded, call its finalize() first")
        if len(self._episodes) != (declared := info.get("total_episodes", len(self._episodes))):
            self.warnings.append(f"meta/info.json counts {declared} episodes, but {len(self._episodes)} are listed")
        self._tasks = self._read_tasks(is_shared)
        self.keys = [f"episode_{episode.number:06d}" for episode in self._episodes]
        self.metadata = {name: info[name] for name in _KEPT_INFO if name in info} | {"tasks": self._tasks}
        if (self._root / "meta/stats.json").exists():
            with self._reading("meta/stats.json") as path:
                self.metadata["stats"] = _parse(path.read_bytes())
        if (self._root / "meta/episodes_stats.jsonl").exists():
            self.account.add(_EPISODE_STATS, "meta/episodes_stats.jsonl")
        with contextlib.suppress(OSError, SourceError):  # The episode is reported when it is read.
            for name in sorted(ParquetTable(self._episodes[0].table).types.keys() - {*features, *_COUNTERS}):
                self.account.add(_UNDECLARED, name)

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        episode = self._episodes[index]
        rows = self._rows_of(episode)
        tasks = _numbers(rows, "task_index", np.dtype(np.int64), ())
        if not 0 <= tasks[0] < len(self._tasks):
            raise UsageError(f"its task_index is {tasks[0]}, but the table of tasks has only {len(self._tasks)}")
        if (tasks != tasks[0]).any():
            report(_SEVERAL_TASKS)
        values = [self._value(name, episode, rows) for name in self._kinds]
        return (*values, episode.number, self._tasks[tasks[0]])

    def close(self) -> None:
        _read_groups.cache_clear()

    def _add_fields(self, features: dict[str, Any], options: SourceOptions) -> None:
        FIELDS.check(len(features), f"{self._root} has")
        columns.check_forced_types(list(features), options, self._root)
        self._kinds: dict[str, str] = {}
        for name, feature in features.items():
            if (forced := columns.forced_type(name, options)) not in (None, "drop"):
                raise UsageError(f"a LeRobot dataset declares its types, so --column can only drop '{name}'")
            if forced or name in _COUNTERS:
                self.account.add(columns.DROPPED_COLUMNS if forced else _COUNTING, name, name != "episode_index")
            else:
                self._kinds[name], self.fields[name] = self._field_for(name, feature, options)
                self.columns[name] = name
        self.fields["episode_index"] = IntField()
        self.fields[columns.free_name("task", self.fields)] = TextField()

    def _field_for(self, name: str, feature: dict[str, Any], options: SourceOptions) -> tuple[str, Field]:
        kind, details = feature["dtype"], feature.get("info") or feature.get("video_info") or {}
        is_depth = details.get("is_depth_map") or details.get("video.is_depth_map")
        if kind == "video":
            self.account.add(_DEPTH_VIDEOS, total=bool(is_depth), field=name)
            return kind, options.video_field()
        if kind == "image" and is_depth:
            return "depth", NDArrayField(np.float32, (None, *(side for side in feature["shape"] if side != 1)))
        if kind == "image":
            return kind, replace(options, fps=self._fps).video_field(is_of_frames=True)
        if not kind.startswith(("float", "int", "uint", "bool")):
            return "json", JSONField()
        shape = tuple(feature["shape"])  # LeRobot gives a feature of shape (1,) as a number.
        return "array", NDArrayField(np.dtype(kind), (None, *(() if shape == (1,) else shape)))

    @property
    def _cameras(self) -> list[str]:
        return [name for name, kind in self._kinds.items() if kind == "video"]

    def _separate_episodes(self, info: dict[str, Any]) -> Iterator[_Episode]:
        with self._reading("meta/episodes.jsonl") as path:
            for row in _lines(path):
                number = int(row["episode_index"])
                place = {"episode_index": number, "episode_chunk": number // info["chunks_size"]}
                files = {name: info["video_path"].format(video_key=name, **place) for name in self._cameras}
                videos = {name: (self._root / file, 0.0) for name, file in files.items()}
                yield _Episode(number, int(row["length"]), self._root / info["data_path"].format(**place), videos)

    def _shared_episodes(self, info: dict[str, Any]) -> Iterator[_Episode]:
        def file_of(template: str, row: dict[str, Any], column: str, **others: str) -> Path:
            place = {name: row[f"{column}/{name}"] for name in ("chunk_index", "file_index")}
            return self._root / str(info[template].format(**place, **others))

        for file in sorted(self._root.glob("meta/episodes/*/*.parquet")):
            with self._reading(str(file.relative_to(self._root))):
                table = None if is_system_file(file.name) else ParquetTable(file)
                for row in table.rows([name for name in table.types if not name.startswith("stats/")]) if table else ():
                    videos = {
                        name: (
                            file_of("video_path", row, f"videos/{name}", video_key=name),
                            float(row[f"videos/{name}/from_timestamp"]),
                        )
                        for name in self._cameras
                    }
                    data = file_of("data_path", row, "data")
                    yield _Episode(int(row["episode_index"]), int(row["length"]), data, videos)

    def _read_tasks(self, is_shared: bool) -> list[str]:
        with self._reading("meta/tasks.parquet" if is_shared else "meta/tasks.jsonl") as path:
            rows = list((table := ParquetTable(path)).rows(list(table.types))) if is_shared else _lines(path)
            # The text is the index of a pandas table, whose column had no name at first.
            texts = {int(row["task_index"]): str(row.get("task", row.get("__index_level_0__"))) for row in rows}
            return [texts.get(number, "") for number in range(min(max(texts, default=-1) + 1, _MOST_TASKS))]

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = self._root / name
        try:
            yield path
        except OSError as error:
            raise SourceError(f"cannot read {path}: {error.strerror}. Copy or download the whole dataset") from None
        except (UsageError, SourceError):
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else describe_exception(error)
            raise SourceError(f"{path} is not as LeRobot writes it: {cause}. Copy or download it again") from None

    def _rows_of(self, episode: _Episode) -> Any:
        """The episode's rows, as an Arrow table."""
        try:
            groups = ParquetTable(episode.table).groups_with("episode_index", episode.number)
        except OSError as error:
            raise UsageError(f"cannot read {episode.table}: {error.strerror}") from None
        names = {name for name, kind in self._kinds.items() if kind != "video"}
        rows = _read_groups(episode.table, groups, frozenset({*names, "episode_index", "task_index", "timestamp"}))
        rows = rows.take(np.flatnonzero(_numbers(rows, "episode_index", np.dtype(np.int64), ()) == episode.number))
        if len(rows) != episode.length or not len(rows):
            raise UsageError(f"its length is given as {episode.length}, but it has {len(rows)} rows in {episode.table}")
        return rows

    def _value(self, name: str, episode: _Episode, rows: Any) -> Any:
        kind = self._kinds[name]
        field: Any = self.fields[name]
        if kind == "video":
            return self._video(*episode.videos[name], _numbers(rows, "timestamp", np.dtype(np.float64), ()))
        if kind == "array":
            return _numbers(rows, name, field.dtype, field.shape[1:])
        cells = _column(rows, name).to_pylist()
        if kind == "json":
            return json.loads(json.dumps(cells, default=str))
        if None in cells:
            raise UsageError(f"frame {cells.index(None)} has no image in '{name}'")
        files = [cell["bytes"] or read_file(str(self._root / cell["path"])) for cell in cells]
        if kind == "image":
            return files
        return np.stack([read_array(file, False).squeeze() for file in files], dtype=np.float32, casting="same_kind")

    def _video(self, path: Path, start: float, times: Array) -> _EpisodeVideo:
        """LeRobot finds each row's frame by its timestamp, which gives consecutive frames only if those are regular."""
        half = 0.5 / self._fps
        if not (is_regular := np.abs(times - times[0] - np.arange(len(times)) / self._fps) < half).all():
            row = int(is_regular.argmin())
            raise UsageError(f"row {row} has the timestamp {times[row]:g}, which does not fit {self._fps:g} fps")
        first, last = start + float(times[0]), start + float(times[-1])
        return _EpisodeVideo(VideoSpan(str(path), max(first - half, 0), last + half), len(times))


@functools.lru_cache(1)
def _read_groups(path: Path, groups: tuple[int, ...], names: frozenset[str]) -> Any:
    """The last rows are kept, since a thousand episodes may share one row group."""
    return ParquetTable(path).read_groups(groups, names)


def _column(rows: Any, name: str) -> Any:
    if name not in rows.column_names:
        raise UsageError(f"its table has no column '{name}'")
    return rows.column(name)


def _numbers(rows: Any, name: str, dtype: Any, shape: tuple[int, ...]) -> Array:
    values = _column(rows, name).combine_chunks()
    values, is_even = getattr(values, "storage", values), True
    while hasattr(values.type, "value_type") and not values.null_count:
        is_even &= len(set(values.value_lengths().to_pylist())) <= 1
        values = values.flatten()
    if values.null_count or not is_even or len(values) != len(rows) * math.prod(shape):
        raise UsageError(f"not every row of '{name}' has the shape {shape or (1,)} that meta/info.json gives it")
    return np.asarray(values.to_numpy(zero_copy_only=False), dtype).reshape(len(rows), *shape)


def _parse(text: bytes) -> Any:
    check_json_depth(text, "the dataset's metadata has")
    return json.loads(text, parse_constant=lambda constant: None)  # Statistics may be NaN, which JSON lacks.


def _lines(path: Path) -> list[Any]:
    return [_parse(line) for line in path.read_bytes().splitlines() if line.strip()]
