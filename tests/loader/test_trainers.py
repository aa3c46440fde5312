"""Real multi-process jobs on gloo, and the examples for torchrun, Lightning and Accelerate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import write
from support.jobs import succeeded, torchrun
from support.numbered import ORDERS, augmented, numbered_file, seen

from stoker.dataset_format.common.threads import available_cores
from stoker.fields import ImageField, IntField

pytestmark = pytest.mark.integration

TESTS = Path(__file__).parents[1]
EXAMPLES = TESTS.parent / "examples"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder of a job that was killed on two ranks, and resumed on three with another batch size."""
    folder = tmp_path_factory.mktemp("job")
    list(augmented(numbered_file(folder, 101), order="random"))  # Compiles once, for all ranks.
    numbered_file(folder, 100, "other.stoker")
    status, output = torchrun(folder, 2, TESTS / "torchrun_job.py", folder, 4, 5)
    assert status != 0 and "SIGKILL" in output, output
    states, _ = json.loads((folder / "checkpoint.json").read_text())
    assert [state["position"] for state in states] == [24] * 3
    succeeded(folder, 3, TESTS / "torchrun_job.py", folder, 5)
    return folder


def test_a_killed_job_resumed_on_other_ranks_sees_each_sample_once_with_the_same_pixels(job):
    for order, trained in zip(ORDERS, json.loads((job / "trained.json").read_text()), strict=True):
        assert sorted(map(tuple, trained)) == sorted(seen(augmented(job / "numbered.stoker", order=order)))
        assert sorted(label for label, _ in trained) == list(range(101))


def test_every_rank_refuses_a_disagreement(job):
    for rank in range(3):
        report = json.loads((job / f"report{rank}.json").read_text())
        for term in ("seed", "dataset", "batch_size", "order", "sampler's own seed"):
            assert f"the ranks disagree on the {term}: rank 0 has" in report[term]
        assert "split it twice" in report["sharding sampler"]


def test_ranks_share_a_fresh_seed_a_random_sampler_and_the_cores(job):
    reports = [json.loads((job / f"report{rank}.json").read_text()) for rank in range(3)]
    assert len({report["fresh seed"] for report in reports}) == 1
    assert sorted(label for report in reports for label, _ in report["sampled"]) == list(range(9))
    assert [report["threads"] for report in reports] == [max(available_cores() // 3, 1)] * 3


@pytest.fixture(scope="module")
def train_file(tmp_path_factory):
    images = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), np.uint8)
    path, fields = tmp_path_factory.mktemp("train") / "train.stoker", {"image": ImageField(), "label": IntField()}
    return write(path, fields, [(image, index % 4) for index, image in enumerate(images)], classes=list("abcd"))


@pytest.mark.parametrize("example", ["train_ddp.py", "train_accelerate.py"])
def test_the_example_resumes_mid_epoch_on_fewer_ranks(example, train_file, tmp_path):
    command = [EXAMPLES / example, train_file, tmp_path / "checkpoint", "--save-every=3"]
    assert "epoch 0: 4 steps" in succeeded(tmp_path, 2, *command, "--epochs=1")
    assert "epoch 0: 2 steps\nepoch 1: 8 steps" in succeeded(tmp_path, 1, *command, "--epochs=2")


def test_the_lightning_example_splits_its_epochs_among_ranks(train_file, tmp_path):
    succeeded(tmp_path, 2, EXAMPLES / "train_lightning.py", train_file, tmp_path, "--devices=2", "--save-every=7")
    (state,) = torch.load(tmp_path / "latest.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    # Lightning spends the loader's epoch 0 on testing that it is iterable, so its second epoch is number 2.
    assert (state["epoch"], state["position"]) == (2, 3 * 2 * 8)


def test_the_hugging_face_example_splits_its_epochs_among_ranks_and_resumes(train_file, tmp_path):
    command = EXAMPLES / "train_hugging_face.py", train_file, tmp_path, "--save-every=3"
    succeeded(tmp_path, 2, *command)
    shutil.move(tmp_path / "checkpoint-8", tmp_path / "unbroken")
    succeeded(tmp_path, 2, *command)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("checkpoint-8", "unbroken")]
    torch.testing.assert_close(*weights)


def test_every_lightning_checkpoint_continues_the_unbroken_stream(train_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from lightning import Callback, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from train_lightning import Classifier

    def fit(*callbacks, checkpoint=None):
        stream = []

        class Recorder(Callback):
            def on_train_batch_start(self, trainer, module, batch, number):
                stream.append((trainer.current_epoch, seen([batch])))

        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        options = {"accelerator": "cpu", "max_epochs": 3, "default_root_dir": tmp_path, **quiet}
        Trainer(callbacks=[Recorder(), *callbacks], **options).fit(Classifier(train_file), ckpt_path=checkpoint)
        return stream

    by_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit(by_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert len(unbroken) == 24
    for name, steps in {"step=1": 1, "step=7": 7, "step=8": 8, "step=11": 11, "epoch=0": 8}.items():
        assert fit(checkpoint=tmp_path / f"{name}.ckpt") == unbroken[steps:], name
