"""Hugging Face's Trainer, for a launcher that starts each rank."""

from typing import Any

import bugs
import common
import torch
from transformers import Trainer, TrainingArguments


class Classifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.network = common.network()

    def forward(self, features: Any, labels: Any) -> dict[str, Any]:
        batch = {"features": features, "labels": labels}
        bugs.reach("step" if self.training else "evaluate", common.local_rank(), batch)
        return {"loss": common.loss_of(self.network, batch)}


def train(rank: int) -> None:
    options = common.options()
    arguments = TrainingArguments(
        output_dir="checkpoints",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_timeout=options.timeout,
        ddp_find_unused_parameters=False,
        num_train_epochs=1,
        per_device_train_batch_size=common.BATCH,
        dataloader_num_workers=1 if options.workers else 0,
        disable_tqdm=True,
    )
    samples = common.Samples(rank)
    trainer = Trainer(Classifier(), arguments, train_dataset=samples, eval_dataset=samples)
    trainer.train()
    trainer.evaluate()
    bugs.reach("save", rank)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    common.run(train, common.local_rank())
