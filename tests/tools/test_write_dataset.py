"""The command itself: flags, summary, bad files and exit codes."""

import io
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import encode, picture
from support import sources as source_support
from support.sources import make_tar, make_zip, pixels, png, put

from stoker import Dataset, DatasetWriter
from stoker.tools.console import printable
from stoker.tools.write_dataset import main

convert = source_support.convert

COMMAND = [sys.executable, "-m", "stoker.tools.write_dataset"]


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path / "pets", {f"{'cat' if n < 6 else 'dog'}/{n:02}.png": png(n) for n in range(12)})


@pytest.fixture
def mixed(tmp_path):
    photo = picture(100, 120)
    files = {"a/tiny.png": png(0), "a/fast.jpg": encode(photo), "b/slow.png": encode(photo, "PNG")}
    return put(tmp_path / "mixed", files | {"b/slow.jpg": encode(photo, progressive=True)})


def test_the_summary_counts_storage_kinds_and_advises_jpeg(convert, mixed):
    out = convert(mixed).out
    assert "4 samples" in out and "1 raw, 1 indexed JPEG, 2 decoded by Pillow" in out
    assert "--codec jpeg would load faster" in out
    out = convert(mixed, "--codec", "jpeg").out
    assert "4 indexed JPEG" in out and "--codec jpeg" not in out


def test_image_flags_reach_the_field(convert, mixed):
    result = convert(mixed, "--codec", "raw", "--mode", "L", "--max-resolution", 60)
    assert result.dataset[0][0].shape == (50, 60, 1) and "4 raw" in result.out
    low, high = (convert(mixed, "--codec", "jpeg", "--quality", quality).path for quality in (10, 95))
    assert low.stat().st_size < high.stat().st_size


def test_orientation_is_applied_unless_turned_off(convert, tmp_path):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(pixels(0)).save(file, "PNG", exif=exif)
    folder = put(tmp_path / "turned", {"a.png": file.getvalue()})
    assert np.array_equal(convert(folder).column(0)[0], np.rot90(pixels(0), -1))
    assert np.array_equal(convert(folder, "--no-orientation").column(0)[0], pixels(0))


def test_shuffling_follows_the_seed_and_keeps_samples_whole(convert, folder):
    plain, first, again, other = (
        convert(folder, *flags) for flags in ([], ["--shuffle"], ["--shuffle"], ["--shuffle", "--seed", 1])
    )
    assert first.keys == again.keys and sorted(first.keys) == plain.keys
    assert first.keys not in (plain.keys, other.keys)
    for key, (image, label) in zip(first.keys, first.dataset, strict=True):
        assert np.array_equal(image, pixels(int(key[4:6]))) and label == key.startswith("dog")


def test_workers_do_not_change_the_bytes(convert, folder):
    assert convert(folder).path.read_bytes() == convert(folder, "--workers", 3).path.read_bytes()


def test_spawned_workers_read_an_archive_with_masks(convert, tmp_path):
    archive = make_zip(tmp_path / "a.zip", {f"a/{number}.png": png(number) for number in range(4)})
    masks = put(tmp_path / "masks", {f"{number}.png": encode(pixels(number)[..., :1], "PNG") for number in range(4)})
    script = "import multiprocessing as m, sys, stoker.tools.write_dataset as w; m.set_start_method('spawn'); "
    arguments = [archive, tmp_path / "spawned.stoker", "--masks", masks, "--codec=raw", "--workers=2"]
    subprocess.run([sys.executable, "-c", script + "sys.exit(w.main())", *arguments], check=True)
    assert arguments[1].read_bytes() == convert(archive, "--masks", masks).path.read_bytes()


BAD_FILES = {
    "empty": (b"", "empty"),
    "cut": (encode(picture(120, 120))[:1500], "cut short"),
    "page": (b"<html>Not found</html>", "not an image"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_stops_the_conversion_with_its_path_and_cause(convert, folder, tmp_path, name):
    put(folder, {f"cat/{name}.jpg": BAD_FILES[name][0]})
    assert convert(folder).failed(1, f"cat/{name}.jpg", BAD_FILES[name][1], "--skip-bad")
    assert os.listdir(tmp_path) == ["pets"]


def test_skip_bad_lists_every_path_with_its_reason(convert, folder):
    put(folder, {f"cat/{name}.jpg": data for name, (data, _) in BAD_FILES.items()})
    result = convert(folder, "--skip-bad", "--workers", 2)
    assert len(result.dataset) == 12 and "3 bad" in result.out
    for name, (_, cause) in BAD_FILES.items():
        assert any(f"cat/{name}.jpg" in line and cause in line for line in result.err.splitlines())


def test_an_existing_file_is_replaced_only_on_request_and_only_on_success(convert, folder, tmp_path):
    output = tmp_path / "old.stoker"
    output.write_bytes(b"old")
    refused = convert(folder, output=output)
    assert refused.code == 2 and "--overwrite" in refused.err
    put(folder, {"dog/bad.png": b""})
    assert convert(folder, "--overwrite", output=output).code == 1
    assert output.read_bytes() == b"old"
    assert len(convert(folder, "--overwrite", "--skip-bad", output=output).dataset) == 12


def test_a_forgotten_output_does_not_destroy_the_last_source(convert, tmp_path):
    first, last = (make_tar(tmp_path / f"{n}.tar", {"1.png": png(n), "1.cls": b"0"}) for n in range(2))
    before = last.read_bytes()
    assert convert(first, "--overwrite", output=last).code == 2
    assert last.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--quality", 0], "--quality"),
        (["--workers", "many"], "--workers"),
        (["--codec", "jpeg", "--mode", "RGBA"], "alpha"),
        (["--decimal", ","], "does not apply to a folder"),
        (["--classes-from", "nowhere.txt"], "nowhere.txt"),
        (["--masks", "nowhere"], "nowhere"),
        (["--shard-size", "lots"], "--shard-size"),
        (["--storage-options", "secret"], "JSON object"),
    ],
)
def test_bad_usage_exits_with_2(convert, folder, flags, word):
    result = convert(folder, *flags)
    assert result.failed(2, word) and "secret" not in result.err


def test_wrong_sources_and_outputs_are_named(convert, folder, tmp_path):
    assert convert(tmp_path / "absent").failed(2, "absent", "does not exist")
    assert convert(folder, output=tmp_path / "no" / "x.stoker").failed(2, "does not exist")
    assert convert(folder / "cat" / "00.png").failed(1, "00.png", "give their folder")
    assert convert(folder, make_tar(tmp_path / "a.tar", {"a.png": png(0)})).failed(2, "two kinds")
    assert convert(folder, output=tmp_path).code == main([]) == 2
    assert main(["--help"]) == 0


def test_a_limit_is_named_and_adjustable_by_flag(convert, folder):
    assert convert(folder, "--max-image-pixels", 47).failed(1, "cat/00.png", "limit of 47")
    assert "STOKER_MAX_IMAGE_PIXELS" not in os.environ
    assert len(convert(folder, "--max-image-pixels", 48).dataset) == 12


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such names")
def test_names_never_reach_the_terminal_as_control_characters(convert, folder):
    put(folder, {"cat/a\x1b[2J\n\u202e.png": b"", "e\x1b]0;x\x07/": b""})
    for result in (convert(folder), convert(folder, "--skip-bad")):
        assert not set(result.out + result.err) & set("\x1b\x07\u202e")
        assert r"cat/a\x1b[2J\n\u202e.png" in result.err


def test_printable_keeps_ordinary_text():
    assert printable("é 猫 a\\b") == "é 猫 a\\b"
    assert printable("\x9b\t" + os.fsdecode(b"a")) == r"\x9b\ta"
    assert printable("caf\udce9") == r"caf\xe9"


def test_progress_shows_before_the_scan_ends_and_quiet_hides_it(convert, folder, monkeypatch, capsys):
    shown, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: shown.append(capsys.readouterr().err) or scandir(path))
    convert(folder)
    assert "scanning" in shown[0]
    monkeypatch.undo()
    assert convert(folder, "--quiet")[:3] == (0, "", "")


def test_stoker_files_are_merged_and_split(convert, folder, tmp_path):
    whole = convert(folder)
    merged = convert(whole.path, whole.path)
    assert merged.keys == 2 * whole.keys and merged.dataset.classes == ["cat", "dog"]
    assert convert(whole.path, "--codec", "raw").failed(2, "--codec", "copied as they are")
    sharded = convert(folder, "--shard-size", "1kB", output=tmp_path / "set.stoker")
    assert len(list(tmp_path.glob("set-*.stoker"))) > 1 and "shards" in sharded.out
    assert convert(folder, "--shard-size", "1kB", output=tmp_path / "set.stoker").code == 2
    assert convert(tmp_path / "set.stoker").path.read_bytes() == whole.path.read_bytes()


def test_urls_are_written_and_read(convert, folder):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    url, local = "memory://write-dataset/x.stoker", convert(folder)
    assert "12 samples" in convert(folder, "--storage-options", "{}", output=url).out
    assert convert(folder, output=url).code == 2
    assert convert(url).path.read_bytes() == local.path.read_bytes() == memory.cat("write-dataset/x.stoker")
    assert convert(folder, "--classes-from", url).dataset.classes == ["cat", "dog"]
    assert convert("memory://write-dataset/x.tar").failed(2, "Download")
    memory.rm("write-dataset", recursive=True)


@pytest.mark.parametrize(("flags", "expected"), [(["--ray"], True), (["--ray", "head:6379"], "head:6379")])
def test_the_ray_flag_reaches_the_writer(convert, folder, monkeypatch, flags, expected):
    given = []

    def local_writer(*arguments, ray, **options):
        given.append(ray)
        return DatasetWriter(*arguments, **options)

    monkeypatch.setattr("stoker.tools.write.destination.DatasetWriter", local_writer)
    assert convert(folder, *flags).code == 0 and given == [expected]


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_old_file_and_nothing_else(tmp_path, number):
    put(tmp_path / "in", {"a.png": encode(picture(900, 900), "PNG"), "list.csv": b"path\n" + b"a.png\n" * 5000})
    output = put(tmp_path / "out", {"x.stoker": b"old"}) / "x.stoker"
    flags = ["--overwrite", "--codec", "raw", "--max-resolution", "8", "--workers", "2"]
    with subprocess.Popen(
        [*COMMAND, tmp_path / "in/list.csv", output, *flags],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        # Once the bar has moved, the workers are running and the partial file is there.
        assert any(re.match(r"x\.stoker:.* [1-9]\d*/5000", line) for line in process.stderr)
        assert len(os.listdir(output.parent)) == 2
        os.killpg(process.pid, number)
        errors = process.stderr.read()  # It ends when the workers, which share it, have gone too.
    assert process.returncode == 130 and "interrupted" in errors and "Traceback" not in errors
    assert os.listdir(output.parent) == ["x.stoker"] and output.read_bytes() == b"old"


def test_real_photos_match_torchvision(convert, real_data):
    expected = pytest.importorskip("torchvision.datasets").ImageFolder(real_data / "imagenet")
    result = convert(real_data / "imagenet")
    assert result.keys == [os.path.relpath(path, expected.root) for path, _ in expected.samples]
    assert result.dataset.classes == expected.classes
    assert [Dataset(result.path)[index][1] for index in (0, 100, 249)] == [expected.targets[i] for i in (0, 100, 249)]


@pytest.mark.parametrize("command", ["write_dataset", "dump_dataset"])
def test_ctrl_c_during_the_first_imports_gives_no_traceback(command):
    script = f"""
import sys
class Interrupter:
    def find_spec(self, name, *_):
        if name == "numpy":
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupter())
from stoker.tools.{command} import main
sys.exit(main(["a", "b"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, f"{command}: interrupted\n")
