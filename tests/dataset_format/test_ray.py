"""Conversion on a real Ray instance, which listens on loopback only."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import encode, picture
from support.storage import epoch, fields, open_loader, payload, write_numbers

from stoker import CorruptDatasetError, Dataset, DatasetWriter, StokerError
from stoker.dataset_format.access.opening import open_storage
from stoker.fields import IntField, NDArrayField

COUNT = 120
PAYLOADS = [payload(number) for number in range(COUNT)]


class Numbers:
    """A dataset with one sample that fails on a worker for as long as `flag` exists."""

    def __init__(self, flag, failure, payloads):
        self.flag, self.failure, self.driver = flag, failure, os.getpid()
        self.payloads = payloads

    def __len__(self):
        return COUNT

    def __getitem__(self, number):
        if number == 100 and os.getpid() != self.driver and self.flag.exists():
            if self.failure == "raise":
                raise OSError("unreadable")
            self.flag.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.payloads[number], number


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the cloud providers' metadata addresses where it runs, even with reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On every system, this means loopback.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        module = pytest.importorskip("ray")
        assert not module._private.ray_constants.ENABLE_RAY_CLUSTER, (
            "Ray was imported before it was confined to loopback"
        )
        module.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20)
        module.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # So that no worker imports torch.
        yield module
        module.shutdown()


def writer(path, **options):
    return DatasetWriter(path, fields(), **{"ray": True, "shard_size": 4000, "progress": False, **options})


def digest(path):
    return open_storage(path).description.digest


@pytest.fixture
def local(tmp_path):
    return write_numbers(tmp_path / "local.stoker", range(COUNT))


@pytest.mark.integration
def test_a_conversion_with_a_worker_killed_gives_the_samples_of_a_local_one(ray, local, tmp_path):
    (tmp_path / "flag").touch()
    job = writer(tmp_path / "out.stoker")
    job.from_indexed_dataset(Numbers(tmp_path / "flag", "kill", PAYLOADS))
    assert not (tmp_path / "flag").exists() and len(job.paths) > 4
    assert epoch(open_loader(tmp_path / "out-*")) == list(range(COUNT)) and digest(job.paths) == digest(local)


@pytest.mark.integration
def test_a_failed_conversion_does_not_open_and_a_rerun_keeps_its_shards(ray, local, tmp_path):
    (tmp_path / "flag").touch()
    dataset, job = Numbers(tmp_path / "flag", "raise", PAYLOADS), writer(tmp_path / "out.stoker")
    with pytest.raises(ValueError, match=r"sample 100.*unreadable"):
        job.from_indexed_dataset(dataset)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out-*")}
    for source in (tmp_path / "out-*", tmp_path / "out.stoker", sorted(finished)):
        with pytest.raises(CorruptDatasetError, match="unfinished"):
            Dataset(source)
    (tmp_path / "flag").unlink()
    job.from_indexed_dataset(dataset)
    assert len(finished) > 2 and {path: path.stat().st_mtime_ns for path in finished} == finished
    assert digest(tmp_path / "out-*") == digest(local)


@pytest.mark.integration
def test_a_rerun_on_other_data_keeps_nothing(ray, local, tmp_path):
    writer(tmp_path / "out.stoker").from_indexed_dataset([(payload(n)[::-1], n) for n in range(COUNT)])
    (tmp_path / "out.stoker.unfinished").touch()
    writer(tmp_path / "out.stoker").from_indexed_dataset([(payload(n), n) for n in range(COUNT)])
    assert digest(tmp_path / "out.stoker") == digest(local)


@pytest.mark.integration
def test_a_stream_is_written_without_its_bad_samples(ray, local, tmp_path):
    samples = [(payload(number), number) for number in range(COUNT)]
    job = writer(tmp_path / "out.stoker", skip_bad=True)
    job.from_iterable(iter([*samples[:50], (b"", 1.5), *samples[50:]]))
    assert [error.index for error in job.skipped] == [50] and digest(job.paths) == digest(local)
    with pytest.raises(StokerError, match="pass allow_empty=True"):
        job.from_iterable([])
    assert digest(tmp_path / "out-*") == digest(local)
    writer(tmp_path / "out.stoker", allow_empty=True).from_iterable([])
    assert len(Dataset(tmp_path / "out-*")) == 0


@pytest.mark.integration
def test_an_older_set_outlives_a_conversion_whose_samples_are_all_bad(ray, local, tmp_path):
    good, bad = [(payload(number), number) for number in range(COUNT)], [(b"", 1.5)] * 200
    job = writer(tmp_path / "out.stoker", skip_bad=True)
    job.from_iterable(iter(bad + good))
    assert len(job.skipped) == len(bad) and digest(job.paths) == digest(local)
    with pytest.raises(StokerError, match="no sample could be written, of 200"):
        job.from_iterable(iter(bad))
    assert digest(tmp_path / "out-*") == digest(local)


@pytest.mark.integration
def test_a_ray_dataset_is_written_in_its_order(ray, tmp_path):
    rows = ray.data.range(COUNT, override_num_blocks=6).map(
        lambda row: {"id": row["id"], "grid": np.full((2, 3), row["id"], np.float32), "name": f"n{row['id']}"}
    )
    schema = {"grid": NDArrayField(np.dtype("float32"), (2, 3)), "id": IntField()}
    job = DatasetWriter(tmp_path / "out.stoker", schema, shard_size=1000, progress=False)
    job.from_ray_dataset(rows, key_column="name")
    dataset = Dataset(tmp_path / "out.stoker")
    assert len(job.paths) > 1 and dataset.keys == [f"n{number}" for number in range(COUNT)]
    assert [(float(grid.mean()), number) for grid, number in dataset] == [(n, n) for n in range(COUNT)]
    assert not rows.context.execution_options.preserve_order
    with pytest.raises(ValueError, match="no column 'path'"):
        job.from_ray_dataset(rows, key_column="path")


@pytest.mark.integration
def test_the_command_converts_a_folder_on_the_cluster(ray, tmp_path):
    for number in range(12):
        (tmp_path / "photos" / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / f"class{number % 3}" / f"{number}.png").write_bytes(encode(picture(9, 9, number), "PNG"))
    command = [sys.executable, "-m", "stoker.tools.write_dataset", "photos"]
    subprocess.run([*command, "local.stoker"], cwd=tmp_path, check=True)
    subprocess.run([*command, "out.stoker", "--ray", ray.get_runtime_context().gcs_address], cwd=tmp_path, check=True)
    assert digest(tmp_path / "out-*") == digest(tmp_path / "local.stoker")


def test_a_missing_extra_gives_its_install_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StokerError, match=r'pip install "stoker\[ray\]"'):
        writer(tmp_path / "out.stoker").from_iterable([])


def test_an_empty_stream_leaves_an_older_set_as_it_is(ray, tmp_path):
    writer = DatasetWriter(tmp_path / "a.stoker", {"n": IntField()}, ray=True, progress=False)
    writer.from_iterable([1, 2])
    with pytest.raises(StokerError, match="no samples"):
        writer.from_iterable([])
    assert list(Dataset(tmp_path / "a.stoker")) == [(1,), (2,)]
