"""A real job on a mixture from an S3 server is killed, and goes on with other ranks, weights and sources."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support.jobs import succeeded, torchrun
from support.mixtures import STRIDE, assert_no_repeats_or_skips, worst_stretch
from support.storage import write_numbers

sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.s3_server import BUCKET, CLIENT_ENVIRONMENT, find_weed, s3_server, storage_options

pytestmark = pytest.mark.integration
pytest.importorskip("s3fs")

JOB, LENGTHS = Path(__file__).parents[1] / "mix_job.py", [100, 20, 45]


@pytest.fixture
def urls(tmp_path, monkeypatch):
    if (weed := find_weed()) is None:
        pytest.skip("SeaweedFS's `weed` is neither on PATH nor in STOKER_WEED")
    for name, value in CLIENT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with s3_server(weed, tmp_path / "s3") as server:
        options = storage_options(server.port)
        monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint_url"])
        numbers = [range(number * STRIDE, number * STRIDE + length) for number, length in enumerate(LENGTHS)]
        yield [
            write_numbers(f"s3://{BUCKET}/{number}.stoker", own, 2000, storage_options=options)
            for number, own in enumerate(numbers)
        ]


def test_no_source_repeats_or_skips_a_sample(urls, tmp_path):
    before, after = [0.7, 0.3], [2, 5, 3]
    status, output = torchrun(
        tmp_path, 2, JOB, tmp_path, json.dumps(dict(zip(urls, before, strict=False))), 4, 13, "kill"
    )
    assert status != 0 and "SIGKILL" in output, output
    assert "the ranks disagree on the dataset" in (tmp_path / "refusal1.txt").read_text()
    states, _ = json.loads((tmp_path / "checkpoint.json").read_text())
    assert [(state["epoch"], state["position"]) for state in states] == [(1, 16)] * 3

    succeeded(tmp_path, 3, JOB, tmp_path, json.dumps(dict(zip(urls, after, strict=True))), 5, 20)
    for ids in json.loads((tmp_path / "checkpoint.json").read_text())[1]:
        sources = np.array(ids) // STRIDE
        assert len(ids) == 10 * 8 + 20 * 15
        assert worst_stretch(sources[:80], before) < 2 and worst_stretch(sources[80:], after) < 3
        # Every source has been used up, so a sample that was skipped would show as a repeat.
        assert (np.bincount(sources) > LENGTHS).all()
        assert_no_repeats_or_skips(ids, LENGTHS)
