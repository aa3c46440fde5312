"""The benchmark harness's logic. Nothing here depends on a time."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

# The benchmarks are not installed. Appending keeps the repository's other folders from shadowing anything.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks import chart, publish, run, tables
from benchmarks.bench import Bench
from benchmarks.checks import EpochCheck, WrongOutputError
from benchmarks.corpus import find_photos
from benchmarks.process import ContenderError
from benchmarks.race import Entrant, race
from benchmarks.ratios import Spread, fastest_peer, ratio
from benchmarks.workload import MEAN, STD
from benchmarks.workloads import all_workloads

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the harness pauses processes with signals")

SMALL = dataclasses.replace(all_workloads()["small"], batch_size=64)
MISSING = {"status": "missing", "reason": "not installed", "rates": []}


def finished(*rates: float) -> dict[str, Any]:
    return {"status": "ok", "rates": list(rates)}


def results_of(races: dict[str, Any]) -> dict[str, Any]:
    return {
        "date": "2000-01-01",
        "machine": {"cores": 2, "processor": "A & B", "memory_gb": 8, "system": "Linux"},
        "versions": {},
        "photos": 10,
        "rounds": 3,
        "workloads": {name: {"description": "", "batch_size": 128} for name in races},
        "races": races,
        "measurements": {"memory": {"error": "failed: no room"}},
    }


@pytest.fixture
def bench(tmp_path: Path) -> Bench:
    """Reddish photos of many shades, with no peer installed."""
    (tmp_path / "photos").mkdir()
    for number in range(64):
        Image.new("RGB", (48, 40), (100 + 2 * number, 3 * number, 2 * number)).save(tmp_path / f"photos/{number}.png")
    photos, scale = find_photos(tmp_path / "photos"), 64 / SMALL.images.samples
    return Bench(photos, tmp_path / "work", tmp_path / "peers", [], 1, 2, scale, turn_seconds=0.001, tune=False)


def test_ratios_pair_the_turns_of_a_round() -> None:
    assert ratio(finished(400, 900, 600), finished(100, 300, 100)) == Spread(4.0, 3.0, 6.0)
    assert ratio(finished(400), MISSING) is None


def test_the_fastest_peer_has_the_best_median() -> None:
    outcomes = {"stoker": finished(9, 9, 9), "ffcv": finished(1, 8, 1), "dali": finished(2, 2, 2), "spdl": MISSING}
    assert fastest_peer(outcomes) == "dali"
    assert fastest_peer({"stoker": finished(9), "spdl": MISSING}) is None


def test_tables_and_chart_show_ratios_losses_and_missing_peers() -> None:
    results = results_of(
        {
            "train": {"stoker": finished(4000, 9000, 6000), "dali": finished(1000, 3000, 1000), "ffcv": MISSING},
            "raw": {"stoker": finished(1, 1, 1), "dali": finished(2, 2, 2), "ffcv": MISSING},
        }
    )
    text = tables.render(results)
    assert "| `train` | 6,000 | 1,000 | missing | 4.00 (3.00–6.00) |" in text
    assert "| FFCV | missing: not installed |" in text
    assert "Faster than Stoker: DALI, CPU on `raw`." in text
    assert "failed: no room" in text
    labels = set(ElementTree.fromstring(chart.draw(results)).itertext())
    assert {"train: 4.0× the fastest peer", "6,000", "missing"} <= labels


def test_publishing_replaces_only_what_is_between_the_markers() -> None:
    page = publish.PAGE.read_text("utf-8")
    twice = publish.between_markers(publish.between_markers(page, "old figures\n"), "new figures\n")
    assert twice == publish.between_markers(page, "new figures\n")
    assert twice.startswith(page.partition(publish.BEGIN)[0]) and twice.endswith(page.partition(publish.END)[2])
    with pytest.raises(ValueError, match="results: begin"):
        publish.between_markers("no markers", "")


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda images, labels: (images, labels), None),
        (lambda images, labels: (images.transpose(0, 2, 3, 1), labels), "a batch holds"),
        (lambda images, labels: (images.astype(np.float16), labels), "a batch holds"),
        (lambda images, labels: (images[1:], labels[1:]), "63 samples, not 64"),
        (lambda images, labels: (images, labels // 2), "repeats some samples"),
        (lambda images, labels: (images[labels.argsort()], np.sort(labels)), "not shuffled"),
        (lambda images, labels: (images * 255, labels), "pixels span"),
        (lambda images, labels: (images * np.nan, labels), "pixels span"),
        (lambda images, labels: (images[:, ::-1] * np.float32(0.8), labels), "mean colour"),
        (lambda images, labels: (images, np.roll(labels, 1)), "do not belong"),
    ],
)
def test_wrong_batches_are_refused(bench: Bench, spoil: Any, complaint: str | None) -> None:
    corpus, labels = bench.corpus(SMALL), np.random.default_rng(0).permutation(64)
    pixels = np.stack([corpus[label][0] for label in labels])
    images = ((pixels - MEAN) / STD).astype(np.float32).transpose(0, 3, 1, 2)

    def check_epoch() -> None:
        check = EpochCheck(SMALL, corpus)
        check.add(spoil(images, labels))
        check.finish()

    if complaint is None:
        check_epoch()
    else:
        with pytest.raises(WrongOutputError, match=complaint):
            check_epoch()


def test_batches_of_varying_size_are_checked(bench: Bench) -> None:
    images, masks = np.zeros((2, 3, 512, 600), np.float32), np.zeros((2, 512, 600), bool)
    masks[0, :480], masks[1, :, :480] = True, True
    images[:, 0], rest = masks, (np.zeros((2, 8, 4), np.float32), np.arange(2))
    check = EpochCheck(all_workloads()["detr"], bench.corpus(SMALL))
    check.add((images, masks, *rest))
    for wrong, complaint in (
        ((images + 1, masks), "padding is not zeros"),
        ((images, masks[:, 1:]), "a batch holds"),
        ((images[:, :, 5:], masks[:, 5:]), "the recipe cannot give"),
    ):
        with pytest.raises(WrongOutputError, match=complaint):
            check.add((*wrong, *rest))


def test_a_race_goes_on_without_missing_and_dead_peers(bench: Bench) -> None:
    dying = bench.peers_folder / "venv313" / "bin" / "python"
    dying.parent.mkdir(parents=True)
    dying.write_text("#!/bin/sh\nexit 7\n")
    dying.chmod(0o755)
    outcomes = race(bench, SMALL, {name: Entrant(name) for name in ("ffcv", "dataloader-rs", "torch")})
    assert (outcomes["ffcv"]["status"], outcomes["dataloader-rs"]["status"]) == ("missing", "failed")
    assert "setup_peers" in outcomes["ffcv"]["reason"] and "code 7" in outcomes["dataloader-rs"]["reason"]
    assert outcomes["torch"]["status"] == "ok" and len(outcomes["torch"]["rates"]) == bench.rounds


def test_photos_that_cannot_make_a_workload_give_the_reason(bench: Bench) -> None:
    with pytest.raises(ContenderError, match=r"made from \.jpg"), bench.start("torch", all_workloads()["original"]):
        pass


def test_a_folder_without_images_is_bad_usage(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit, match="2"):
        run.main(["--images", str(tmp_path)])
    assert "found no images" in capsys.readouterr().err
