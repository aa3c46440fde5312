"""Hugging Face's Trainer, with checkpoints that resume at the very next sample.

python examples/train_hugging_face.py train.stoker checkpoints
torchrun --nproc-per-node 8 examples/train_hugging_face.py train.stoker checkpoints
"""

import argparse
from pathlib import Path

import torch
from small_model import pipelines
from transformers import ResNetConfig, ResNetForImageClassification, TrainingArguments

from stoker import Loader, OrderOption, PipelineSpec
from stoker.trainers import HuggingFaceTrainer


def make_trainer(file, folder, epochs=2, save_every=500, **settings):
    arguments = TrainingArguments(
        folder,
        num_train_epochs=epochs,
        save_steps=save_every,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        **settings,
    )
    # The outputs are named after the model's arguments, and the fields' own outputs are dropped.
    outputs = {
        "pixel_values": PipelineSpec("image", transforms=pipelines(arguments.device)["image"]),
        "labels": PipelineSpec("label"),
        "image": None,
        "label": None,
    }
    distributed = arguments.world_size > 1
    loader = Loader(file, 8, order=OrderOption.RANDOM, distributed=distributed, pipelines=outputs, as_dict=True)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=len(loader.classes))
    return HuggingFaceTrainer(ResNetForImageClassification(config), arguments, train_dataset=loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    args = parser.parse_args()

    trainer = make_trainer(args.file, args.folder, args.epochs, args.save_every)
    trainer.train(resume_from_checkpoint=any(args.folder.glob("checkpoint-*")))
