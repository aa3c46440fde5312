"""`write_dataset` and `dump_dataset` on videos."""

import json
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import sources as source_support
from support import write
from support.sources import make_tar, make_zip, png, put
from support.video import TimedFrames, moving_frames, write_videos
from support.video_files import encoded_video, plain_frames

from stoker.fields import ImageField, NDArrayField, VideoField
from stoker.tools.dump_dataset import main as dump_dataset

convert = source_support.convert

NAMES = ["run/a.mp4", "run/b b.MKV", "walk/été.avi"]
FORMATS = [("h264", "mp4"), ("vp9", "matroska"), ("mpeg4", "avi")]


@pytest.fixture(scope="module")
def files():
    videos = (encoded_video(moving_frames(10 + seed, 32, 48, seed), *kinds) for seed, kinds in enumerate(FORMATS))
    return dict(zip(NAMES, videos, strict=True))


def types_of(outcome):
    return {name: field.type_name for name, field in outcome.dataset.fields.items()}


def holds(outcome, files, place=0):
    for video, data in zip(outcome.column(place), files.values(), strict=True):
        np.testing.assert_array_equal(video, plain_frames(data)[0])
    return True


@pytest.mark.parametrize("pack", [put, make_zip, make_tar, lambda path, files: make_tar(path, files, "gz")])
def test_class_folders(tmp_path, convert, files, pack):
    others = {"run/._a.mp4": b"x", "README.md": b"", "loose.mp4": files[NAMES[0]]}
    outcome = convert(pack(tmp_path / "videos", files | others))
    assert (types_of(outcome), outcome.keys) == ({"video": "video", "label": "int"}, NAMES)
    assert (outcome.column(1), outcome.dataset.classes) == ([0, 0, 1], ["run", "walk"])
    assert holds(outcome, files)
    assert "left-out videos outside class folders: 1, loose.mp4" in outcome.err
    for text in ("3 as kept packets; 33 frames, 1.3 s", "files that are not videos: 1", "system files: 1"):
        assert text in outcome.out


def test_files_that_are_named_one_by_one(tmp_path, convert, files):
    paths = [put(tmp_path / "v", files) / name for name in NAMES]
    outcome = convert(*paths)
    assert (types_of(outcome), outcome.keys) == ({"video": "video"}, NAMES)
    assert holds(outcome, files)
    assert "get no labels" in outcome.err
    assert convert(paths[0], "--overwrite", output=paths[1]).code == 2
    assert paths[1].read_bytes() == files[NAMES[1]]


@pytest.mark.parametrize(("name", "kinds"), [("a.wmv", ("wmv2", "asf")), ("a.MTS", ("h264", "mpegts"))])
def test_a_single_file_is_known_by_its_extension(tmp_path, convert, name, kinds):
    files = {name: encoded_video(moving_frames(3, 32, 48), *kinds)}
    assert holds(convert(put(tmp_path / "v", files) / name), files)


def test_animated_gifs_are_pointed_to_the_flag(tmp_path, convert):
    files = {f"a/{n}.gif": encoded_video(moving_frames(n, 16, 16), "gif", "gif", pix_fmt="rgb8") for n in (2, 3)}
    folder = put(tmp_path / "gifs", files)
    assert "only the first loads: 2, such as a/2.gif. For a folder of GIFs, --videos keeps all" in convert(folder).err
    assert holds(convert(folder, "--videos"), files)


def test_a_table_that_names_no_videos_says_so(tmp_path, convert):
    table = put(tmp_path / "k", {"train.csv": b"label,youtube_id,time_start\nyoga,-3B32lodo2M,59\n"}) / "train.csv"
    assert "a column of videos' paths is not in it" in convert(table, "--videos").err


def test_a_folder_with_images_stays_one_of_images_without_the_flag(tmp_path, convert, files):
    folder = put(tmp_path / "mixed", files | {"walk/cover.png": png(0), "run/a.png": png(1)})
    outcome = convert(folder)
    assert (outcome.keys, outcome.column(1)) == (["run/a.png", "walk/cover.png"], [0, 1])
    assert "videos that are not stored: 2, such as run/b b.MKV. --videos makes them the samples" in outcome.err
    assert "--sidecars stores them as a field. --videos makes them" in outcome.err
    outcome = convert(folder, "--videos")
    assert outcome.keys == NAMES
    assert "images that are not stored: 1, walk/cover.png" in outcome.err


def test_captions_and_tables_beside_videos(tmp_path, convert, files):
    table = "file_name,score\n" + "".join(f"{name},{number}.5\n" for number, name in enumerate(NAMES))
    folder = put(tmp_path / "v", files | {"run/a.txt": b"A runner\n", "metadata.csv": table.encode()})
    outcome = convert(folder, "--sidecars")
    assert (outcome.column(2), outcome.column(3)) == ([0.5, 1.5, 2.5], ["A runner", "", ""])
    (folder / "metadata.csv").rename(folder / "scores.csv")
    advice = convert(folder).err.partition("run: write_dataset ")[2].splitlines()[0]
    assert convert(*(word for word in shlex.split(advice) if word != "OUT.stoker")).column(1) == [0.5, 1.5, 2.5]


def test_codecs_and_repacking(tmp_path, convert, files):
    folder, flags = put(tmp_path / "v", files), ["--codec", "tiled-jpeg", "--max-resolution", 24, "--fps", "25/2"]
    direct, kept = convert(folder, *flags), convert(folder)
    assert [video.shape for video in direct.column(0)] == [(5, 16, 24, 3), (6, 16, 24, 3), (6, 16, 24, 3)]
    repacked = convert(kept.path, *flags, "--workers", 2)
    assert (repacked.keys, repacked.column(1), repacked.dataset.classes) == (NAMES, [0, 0, 1], ["run", "walk"])
    for ours, theirs in zip(repacked.column(0), direct.column(0), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert holds(convert(kept.path, "--codec", "tiled"), files)
    assert holds(convert(kept.path), files)


def test_repacking_warns_of_what_it_leaves_out_of_step(tmp_path, convert):
    fields = {"video": VideoField(), "image": ImageField(), "action": NDArrayField(np.int8, (None,))}
    path = write(tmp_path / "a.stoker", fields, [(moving_frames(4), png(0), [1, 2, 3, 4])])
    outcome = convert(path, "--codec", "tiled", "--fps", 15, "--max-resolution", 7)
    assert [value.shape for value in outcome.dataset[0]] == [(2, 5, 7, 3), (6, 8, 3), (4,)]
    assert "no rows of 'action'" in outcome.err
    assert "shrinks only the videos" in outcome.err


def test_flags_that_do_not_apply(tmp_path, convert, files):
    folder, images = put(tmp_path / "v", files), put(tmp_path / "i", {"a.png": png(0)})
    assert convert(folder, "--fps", 5).failed(2, "--fps needs --codec tiled-jpeg")
    assert convert(folder, "--max-resolution", 5).failed(2, "--max-resolution needs --codec tiled-jpeg")
    assert convert(folder, "--codec", "jpeg").failed(2, "is for images")
    assert convert(folder, "--mode", "L").failed(2, "--mode is for images")
    assert convert(folder, "--masks", images).failed(2, "--masks is for images")
    assert convert(images, "--fps", 5).failed(2, "--fps is for videos")
    assert convert(images, "--videos").failed(1, "holds no videos")
    assert convert(convert(images).path, "--codec", "tiled", "--fps", 5).failed(2, "without videos")
    assert convert(convert(folder).path, "--fps", 5).failed(2, "For videos, add --codec tiled-jpeg")


def test_a_bad_video_is_named_and_can_be_skipped(tmp_path, convert, files):
    folder = put(tmp_path / "v", files | {"run/cut.mp4": files[NAMES[0]][:900], "walk/empty.mp4": b""})
    assert convert(folder).failed(1, "run/cut.mp4", "--skip-bad")
    outcome = convert(folder, "--skip-bad")
    assert outcome.keys == NAMES
    assert "2 bad samples" in outcome.out


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("path,label\n", "{},{}\n"),
        ("\ufeffVideo;Label\r\n", "{};{}\r\n"),
        ("", "{} {}\n"),
        ("", '{{"clip": "{}", "label": {}}}\n'),
    ],
)
def test_manifests(tmp_path, convert, files, header, line):
    text = header + "".join(line.format(name, label) for name, label in zip(NAMES, [2, 0, 1], strict=True))
    outcome = convert(put(tmp_path, files | {"list.txt": text.encode()}) / "list.txt")
    assert (types_of(outcome), outcome.column(1)) == ({"video": "video", "label": "int"}, [2, 0, 1])
    assert holds(outcome, files)


def test_a_manifest_of_images_keeps_the_paths_of_videos_as_text_without_a_flag(tmp_path, convert, files):
    rows = "image,front,back\n" + "".join(f"a.png,{name},{name}\n" for name in NAMES)
    table = put(tmp_path, files | {"a.png": png(0), "list.csv": rows.encode()}) / "list.csv"
    outcome = convert(table)
    assert types_of(outcome) == {"image": "image", "front": "text", "back": "text"}
    assert "the videos in 'back' are stored as text. To load clips of them, pass --videos or --column" in outcome.err
    assert holds(convert(table, "--column", "back=video"), files, 2)
    assert types_of(convert(table, "--videos")) == {"video": "video", "image": "text", "back": "video"}


def test_a_manifest_may_leave_out_the_extensions(tmp_path, convert, files):
    table = put(tmp_path, files | {"list.csv": b"id,label\nrun/a,up\n"}) / "list.csv"
    assert convert(table, "--videos", "--image-column", "id").keys == ["run/a.mp4"]


def test_shards_keep_videos_as_bytes_without_a_flag(tmp_path, convert, files):
    files = dict.fromkeys("01", files[NAMES[0]])
    members = [pair for stem, data in files.items() for pair in ((f"{stem}.cls", b"3"), (f"{stem}.mp4", data))]
    shard = make_tar(tmp_path / "0.tar", members)
    as_bytes = convert(shard)
    assert (types_of(as_bytes), as_bytes.keys) == ({"label": "int", "mp4": "bytes"}, ["0", "1"])
    assert "the videos in 'mp4' are stored as bytes" in as_bytes.err
    outcome = convert(shard, "--videos")
    assert (types_of(outcome), outcome.keys) == ({"video": "video", "label": "int"}, ["0.mp4", "1.mp4"])
    assert holds(outcome, files)
    assert holds(convert(shard, "--column", "mp4=video"), files, 1)
    assert holds(convert(as_bytes.path, "--column", "mp4=video"), files, 1)
    assert convert(as_bytes.path, "--column", "label=video").failed(2, "fields of bytes", "'mp4'")


def test_parquet_keeps_videos_as_bytes_without_a_flag(tmp_path, convert, files):
    table = pa.table({"clip": [{"bytes": data, "path": None} for data in files.values()], "label": [1, 0, 1]})
    pq.write_table(table, path := tmp_path / "a.parquet")
    outcome = convert(path)
    assert types_of(outcome) == {"label": "int", "clip": "bytes"}
    assert "the videos in 'clip' are stored as bytes" in outcome.err
    assert holds(convert(path, "--videos"), files, 1)


def test_the_summary_a_sample_and_the_statistics(tmp_path, convert, files, capsys):
    path = str(convert(put(tmp_path / "v", files)).path)
    assert dump_dataset([path]) == dump_dataset([path, "--sample", "1", "--stats", "--verify"]) == 0
    out = capsys.readouterr().out
    assert "frames 10 to 12, fps 25.0, seconds 0.4 to 0.48; 3 as kept packets; in all 33 frames, 1.3 s" in out
    assert "shape (11, 32, 48, 3), 25 fps, 0.44 s" in out
    assert "3 samples checked, all intact" in out
    assert dump_dataset([path, "--stats", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["stats"]["video"]
    frames = np.concatenate([plain_frames(data)[0] for data in files.values()])
    assert report["mean"] == pytest.approx(frames.mean(axis=(0, 1, 2)), abs=1)
    assert report["spread"]["frames"]["median"] == 11


def test_verify_finds_a_damaged_frame(tmp_path, capsys):
    path = write_videos(tmp_path / "a.stoker", [moving_frames(9)] * 2)
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    path.write_bytes(data)
    assert dump_dataset([str(path), "--verify"]) == 1
    assert "sample 1, field 'video'" in capsys.readouterr().out


def test_a_preview_has_a_strip_for_each_video(tmp_path):
    levels = [np.arange(15) * 10, [200, 220]]
    path = write_videos(
        tmp_path / "a.stoker", [np.uint8(own).reshape(-1, 1, 1, 1).repeat(4, 1).repeat(4, 2) for own in levels]
    )
    assert dump_dataset([str(path), "--preview", str(tmp_path / "a.png")]) == 0
    sheet = np.asarray(Image.open(tmp_path / "a.png"))[..., 0]
    centres = sheet[80 :: len(sheet) // 2, 88::168]
    assert centres.tolist() == [[0, 20, 40, 60, 80, 100, 120, 140], [200, 220, *[255] * 6]]


def test_an_export_plays_and_converts_again(tmp_path, convert, files, capsys):
    first = convert(put(tmp_path / "v", files))
    assert dump_dataset([str(first.path), "--export", str(tmp_path / "out")]) == 0
    assert "encoded anew" in capsys.readouterr().err
    again = convert(tmp_path / "out")
    assert (again.keys, again.column(1)) == (["run/a.mp4", "run/b b.mp4", "walk/été.mp4"], [0, 0, 1])
    for ours, theirs in zip(again.column(0), first.column(0), strict=True):
        assert np.abs(np.asarray(ours, int) - theirs).mean() < 3
        assert ours.duration == pytest.approx(theirs.duration)


def test_an_export_keeps_odd_sizes_and_uneven_times(tmp_path):
    frames, times = moving_frames(5, 33, 47), [0, 0.1, 0.15, 1, 1.5]
    path = write_videos(tmp_path / "a.stoker", [TimedFrames(frames, times), frames[:1]])
    assert dump_dataset([str(path), "--export", str(tmp_path / "out")]) == 0
    played, played_times = plain_frames(tmp_path / "out" / "0.mp4")
    assert played_times == pytest.approx(times)
    assert np.abs(played.astype(int) - frames).mean() < 3
    assert len(plain_frames(tmp_path / "out" / "1.mp4")[0]) == 1
