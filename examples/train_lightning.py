"""Lightning, with checkpoints that resume at the very next sample, in mid-epoch or at an epoch's end.

python examples/train_lightning.py train.stoker checkpoints --devices 8
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from small_model import pipelines, small_model

from stoker import Dataset, Loader, OrderOption


class Classifier(lightning.LightningModule):
    def __init__(self, file):
        super().__init__()
        self.file, self.model = file, small_model(len(Dataset(file).classes))

    def train_dataloader(self):
        # Built here, since the ranks have met by now. Lightning's own sharding reaches only torch's DataLoader.
        distributed = self.trainer.world_size > 1
        return Loader(
            self.file, 8, order=OrderOption.RANDOM, distributed=distributed, seed=0, pipelines=pipelines(self.device)
        )

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.model(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    args = parser.parse_args()

    saver = ModelCheckpoint(args.folder, "latest", every_n_train_steps=args.save_every, enable_version_counter=False)
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=args.devices, max_epochs=args.epochs, callbacks=[saver], logger=False
    )
    latest = args.folder / "latest.ckpt"
    trainer.fit(Classifier(args.file), ckpt_path=latest if latest.exists() else None)
