"""Robot episodes in the layouts of LeRobot's versions 2.1 and 3.0, written without that package."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support import encode
from support.video import moving_frames
from support.video_files import encoded_video

FPS, LENGTHS, TASKS = 10, [7, 3, 9], ["pick the cube", "open the drawer"]
TOP, WRIST = "observation.images.top", "observation.images.wrist"


def episode(number):
    """Its cameras' frames, and its other features."""
    count, rng = LENGTHS[number], np.random.default_rng(number)
    return {
        TOP: moving_frames(count, 32, 48, number),
        WRIST: moving_frames(count, 16, 24, 5 + number),
        "action": rng.normal(size=(count, 3)).astype(np.float32),
        "grid": rng.integers(9, size=(count, 2, 2)),
        "next.done": np.arange(count) == count - 1,
        "timestamp": np.float32(np.arange(count) / FPS),
        "frame_index": np.arange(count),
        "episode_index": np.full(count, number),
        "index": sum(LENGTHS[:number]) + np.arange(count),
        "task_index": np.full(count, number % 2),
    }


def table_of(values):
    columns = {WRIST: pa.array([{"bytes": encode(frame, "PNG"), "path": "frame.png"} for frame in values[WRIST]])}
    for name, rows in values.items():
        if name not in (TOP, WRIST):
            columns[name] = pa.array(list(rows) if rows.ndim < 3 else rows.tolist())
    return pa.table(columns)


def write_lerobot(root, version, change=lambda number, values: values):
    """`change` may alter each episode's values before they are written."""
    episodes = [change(number, episode(number)) for number in range(len(LENGTHS))]
    features = {
        name: {"dtype": {TOP: "video", WRIST: "image"}.get(name, rows.dtype.name), "shape": rows.shape[1:] or [1]}
        for name, rows in episode(0).items()
    }
    info = {"codebase_version": version, "fps": FPS, "features": features, "chunks_size": 2, "total_episodes": 3}
    listed = [{"episode_index": number, "length": length} for number, length in enumerate(LENGTHS)]

    def path(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    if version == "v2.1":
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for number, values in enumerate(episodes):
            place = {"episode_chunk": number // 2, "episode_index": number, "video_key": TOP}
            pq.write_table(table_of(values), path(info["data_path"].format(**place)))
            path(info["video_path"].format(**place)).write_bytes(encoded_video(values[TOP], rate=FPS))
        tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
        for name, rows in (("episodes", listed), ("tasks", tasks)):
            path(f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        # Neither the row groups nor the keyframes fall where the episodes start.
        table = pa.concat_tables(map(table_of, episodes))
        pq.write_table(table, path("data/chunk-000/file-000.parquet"), row_group_size=6)
        for file, own in enumerate([episodes[:2], episodes[2:]]):
            frames = np.concatenate([values[TOP] for values in own])
            path(f"videos/{TOP}/chunk-000/file-00{file}.mp4").write_bytes(encoded_video(frames, rate=FPS, gop=4))
        for row, file, start in zip(listed, [0, 0, 1], [0, LENGTHS[0] / FPS, 0], strict=True):
            row |= {"data/chunk_index": 0, "data/file_index": 0, f"videos/{TOP}/chunk_index": 0}
            row |= {f"videos/{TOP}/file_index": file, f"videos/{TOP}/from_timestamp": float(start)}
        pq.write_table(pa.Table.from_pylist(listed), path("meta/episodes/chunk-000/file-000.parquet"))
        pq.write_table(pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}), path("meta/tasks.parquet"))
        path("meta/stats.json").write_text('{"action": {"mean": [0.5, NaN, 1]}}')
    path("meta/info.json").write_text(json.dumps(info))
    return root
