"""Leaks under Trainer, Lightning and accelerate. $BUG names the one to run."""

import os
import time
from typing import Any

import torch
from torch.utils.data import DataLoader

MIB = 1 << 18  # in floats


class Samples(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, caches: bool = False) -> None:
        self.caches = caches
        self.decoded: dict[int, Any] = {}

    def __len__(self) -> int:
        return 3000

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.caches:
            self.decoded[index] = torch.ones(MIB)
        time.sleep(0.02)
        return {"features": torch.randn(256)}


class Regressor(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(256, 1)

    def forward(self, features: Any) -> dict[str, Any]:
        return {"loss": self.layer(features).square().mean()}


def with_trainer(samples: Samples, workers: int = 0, callbacks: Any = None) -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "checkpoints",
        use_cpu=True,
        per_device_train_batch_size=1,
        dataloader_num_workers=workers,
        logging_steps=1,
        disable_tqdm=True,
    )
    Trainer(Regressor(), arguments, train_dataset=samples, callbacks=callbacks).train()


def trainer_cache() -> None:
    with_trainer(Samples(caches=True))


def trainer_cache_in_workers() -> None:
    with_trainer(Samples(caches=True), workers=1)


def trainer_callback() -> None:
    from transformers import TrainerCallback

    class Averaging(TrainerCallback):  # type: ignore[misc]
        def __init__(self) -> None:
            self.snapshots: list[Any] = []

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.snapshots.append({"weight": torch.ones(MIB), "bias": torch.ones(1)})

    with_trainer(Samples(), callbacks=[Averaging()])


def with_lightning(keeps_outputs: bool) -> None:
    import lightning
    from torchmetrics.regression import SpearmanCorrCoef

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network, self.spearman = Regressor(), SpearmanCorrCoef()
            self.step_outputs: list[Any] = []

        def training_step(self, batch: Any) -> Any:
            loss = self.network(**batch)["loss"]
            if keeps_outputs:
                self.step_outputs.append({"loss": loss.detach(), "logits": torch.ones(MIB)})
            else:
                self.spearman.update(torch.ones(MIB // 2), torch.ones(MIB // 2))
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.001)

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, enable_progress_bar=False)
    trainer.fit(Module(), DataLoader(Samples()))


def lightning_outputs() -> None:
    with_lightning(keeps_outputs=True)


def lightning_metric() -> None:
    with_lightning(keeps_outputs=False)


def accelerate_gather() -> None:
    from accelerate import Accelerator  # type: ignore[import-untyped]

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(Regressor(), DataLoader(Samples()))
    gathered = []
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        gathered.append(accelerator.gather(torch.ones(MIB)))


if __name__ == "__main__":
    globals()[os.environ["BUG"]]()
