"""Lightning and Hugging Face's Trainer resume exactly, in mid-epoch and at an epoch's end, without users' hooks."""

import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write

from stoker import AspectBucketOrder, Loader, Mix, UsageError
from stoker.fields import ImageField, IntField
from stoker.fields.decoders import BucketRGBImageDecoder, RandomResizedCropRGBImageDecoder

pytestmark = pytest.mark.integration

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    images = np.random.default_rng(0).integers(0, 256, (36, 32, 32, 3), np.uint8)
    path, fields = tmp_path_factory.mktemp("train") / "train.stoker", {"image": ImageField(), "label": IntField()}
    return write(path, fields, [(image, index % 4) for index, image in enumerate(images)], classes=list("abcd"))


def checksum(images):
    return zlib.crc32(np.ascontiguousarray(images))


def fit_lightning(path, folder, *callbacks, checkpoint=None, seed=0, validates=False, make=None, **settings):
    """The epoch and a checksum of each batch that the model is trained on."""
    import lightning

    stream = []

    def loader(**options):
        return Loader(path, 8, pipelines={"image": [RandomResizedCropRGBImageDecoder(8)]}, **options)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def train_dataloader(self):
            return make() if make else loader(order="random", seed=seed)

        def training_step(self, batch):
            stream.append((self.current_epoch, checksum(batch[0])))
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Validating(Model):
        def val_dataloader(self):
            return loader()

        def validation_step(self, batch):
            return None

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"accelerator": "cpu", "max_epochs": 3, "default_root_dir": folder, **quiet, **settings}
    lightning.Trainer(callbacks=list(callbacks), **options).fit(
        (Validating if validates else Model)(), ckpt_path=checkpoint
    )
    return stream


@pytest.mark.parametrize(
    "settings",
    [{}, {"validates": True}, {"reload_dataloaders_every_n_epochs": 1}, {"limit_train_batches": 3}],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_lightning_resumes_exactly_without_hooks(path, tmp_path, settings):
    from lightning.pytorch.callbacks import ModelCheckpoint

    by_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit_lightning(path, tmp_path, by_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), **settings)
    steps = len(unbroken) // 3
    assert len({pixels for _, pixels in unbroken}) == len(unbroken) >= 9
    checkpoints = {"epoch=0": steps, "epoch=1": 2 * steps, f"step={steps}": steps, f"step={steps + 2}": steps + 2}
    for name, done in checkpoints.items():
        assert fit_lightning(path, tmp_path, checkpoint=tmp_path / f"{name}.ckpt", **settings) == unbroken[done:], name


def test_lightning_resuming_without_a_seed_is_told_to_give_one(path, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    fit_lightning(path, tmp_path, ModelCheckpoint(tmp_path, "{epoch}"), seed=None, max_epochs=1)
    with pytest.warns(RuntimeWarning, match="Give the Loader a seed"):
        fit_lightning(path, tmp_path, checkpoint=tmp_path / "epoch=0.ckpt", seed=None)


@pytest.fixture
def make_trainer(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from train_hugging_face import make_trainer

    return make_trainer


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_hugging_face_example_resumes_exactly(path, tmp_path, make_trainer, accumulation):
    def train(checkpoint=None):
        trainer = make_trainer(path, tmp_path, 3, 1, gradient_accumulation_steps=accumulation, disable_tqdm=True)
        stream = []
        trainer.model.register_forward_pre_hook(
            lambda _, args, inputs: stream.append(checksum(inputs["pixel_values"].cpu())), with_kwargs=True
        )
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return stream, trainer.model.state_dict()

    unbroken, weights = train()
    assert len(set(unbroken)) == 15
    for checkpoint, done in ({2: 2, 5: 5, 9: 9} if accumulation == 1 else {1: 2, 3: 5, 5: 9}).items():
        stream, resumed_weights = train(checkpoint)
        assert stream == unbroken[done:]
        torch.testing.assert_close(resumed_weights, weights)


def test_the_hugging_face_trainer_evaluates_and_predicts_from_loaders(path, tmp_path, make_trainer):
    trainer = make_trainer(path, tmp_path, disable_tqdm=True)
    loader = trainer.train_dataset
    assert trainer.evaluate(loader)["eval_loss"] == trainer.evaluate(loader)["eval_loss"] > 0
    assert np.bincount(trainer.predict(loader).label_ids).tolist() == [9] * 4
    with pytest.raises(UsageError, match="as_dict=True"):
        trainer.evaluate(Loader(path))


@pytest.fixture(scope="module")
def bucketed_mix(tmp_path_factory):
    """Makes loaders whose epochs differ in their number of steps."""
    rng = np.random.default_rng(0)
    images = [(rng.integers(0, 256, (20 + 2 * number, 66 - 2 * number, 3), np.uint8),) for number in range(24)]
    path = write(tmp_path_factory.mktemp("mix") / "shapes.stoker", {"image": ImageField()}, images)
    order = AspectBucketOrder("image", sizes=[(16, 16), (16, 32), (32, 16), (16, 24)])

    def make(num_samples=14, **options):
        pipelines = {"image": [BucketRGBImageDecoder()]}
        return Loader(Mix({path: 1}, num_samples=num_samples), 4, order=order, seed=0, pipelines=pipelines, **options)

    return make


def test_the_hugging_face_trainer_takes_every_step_of_epochs_that_differ(bucketed_mix, tmp_path):
    from transformers import TrainingArguments

    from stoker.trainers import HuggingFaceTrainer

    class Model(torch.nn.Linear):
        def forward(self, image):
            stream.append(checksum(image))
            return {"loss": self.weight.sum()}

    def train(checkpoint=None):
        stream.clear()
        arguments = TrainingArguments(tmp_path, num_train_epochs=5, save_steps=3, use_cpu=True, disable_tqdm=True)
        HuggingFaceTrainer(Model(1, 1), arguments, train_dataset=bucketed_mix(as_dict=True)).train(checkpoint)
        return list(stream)

    stream, loader = [], bucketed_mix()
    epochs = [[checksum(images) for (images,) in loader] for _ in range(7)]
    assert len({len(epoch) for epoch in epochs[:4]}) > 1
    unbroken = train()
    assert unbroken == [batch for epoch in epochs for batch in epoch][: 5 * len(epochs[0])]
    for done in 6, 12, 15:
        assert train(str(tmp_path / f"checkpoint-{done}")) == unbroken[done:]


def test_lightning_is_warned_of_epochs_that_differ_and_resumes_one_long_one(bucketed_mix, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    with pytest.warns(RuntimeWarning, match="max_epochs=1"):
        fit_lightning(None, tmp_path, make=bucketed_mix)
    advised = {"make": lambda: bucketed_mix(42), "max_epochs": 1}
    by_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
    unbroken = fit_lightning(None, tmp_path, by_step, **advised)
    assert unbroken == [(0, checksum(images)) for (images,) in bucketed_mix(42)]
    assert fit_lightning(None, tmp_path, checkpoint=tmp_path / "step=5.ckpt", **advised) == unbroken[5:]
