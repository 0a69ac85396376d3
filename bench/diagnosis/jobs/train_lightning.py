"""Lightning. The first process is rank 0, and starts the others by running this script again."""

from datetime import timedelta
from typing import Any

import bugs
import common
import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy


class Classifier(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.network = common.network()

    def training_step(self, batch: Any) -> Any:
        bugs.reach("step", self.global_rank, batch)
        return common.loss_of(self.network, batch)

    def validation_step(self, batch: Any) -> None:
        bugs.reach("evaluate", self.global_rank, batch)
        self.log("loss", common.loss_of(self.network, batch), sync_dist=True)

    def on_save_checkpoint(self, checkpoint: Any) -> None:
        bugs.reach("save", self.global_rank)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def train(rank: int) -> None:
    options = common.options()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.ranks,
        strategy=DDPStrategy(timeout=timedelta(seconds=options.timeout)),
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    samples = common.Samples(rank)
    trainer.fit(Classifier(), common.loader(samples), common.loader(samples))


if __name__ == "__main__":
    common.run(train, common.local_rank())
