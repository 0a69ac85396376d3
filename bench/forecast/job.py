"""A training job whose habits are drawn from a seed. Usage: job.py FRAMEWORK SEED [LEAKING_PART]

It loads a model, trains for some epochs, evaluates and saves, and may fill a cache that levels off.
"""

import math
import random
import sys
import time
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

FRAMEWORK, SEED, LEAK = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:])
MIB, BATCH, STEP_SECONDS = 1 << 18, 2, 0.2
draw = random.Random(SEED)
STEPS = draw.randint(150, 200)
EPOCHS = draw.choice([1, 1, 2, 3, 10, 15])
WORKERS = draw.choice([1, 2] if LEAK in ("helpers", "shared") else [0, 1, 2])
PERSISTENT = WORKERS > 0 and (LEAK == "helpers" or draw.random() < 0.5)
LOADED_MIB, LOADING_SECONDS = draw.randint(20, 400), draw.uniform(0, 12)
CACHED = draw.choice([0, draw.randint(10, 120)])  # samples of 1 MiB, met in random order
EVALUATION_MIB = draw.choice([0, 2, 10])  # for each of its 8 batches
LEAK_MIB, LEAK_FROM = draw.uniform(2, 5), draw.choice([0, 0, 0, STEPS // 5])
kept: list[Any] = []


class Samples(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, batches: int, trains: bool) -> None:
        self.batches, self.trains, self.read = batches, trains, 0
        self.cache: dict[int, Any] = {}

    def __len__(self) -> int:
        return self.batches * BATCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.read += 1
        if CACHED and self.trains:
            self.cache.setdefault(random.randrange(CACHED), np.ones(MIB, np.float32))
        if LEAK == "helpers" and self.trains and self.read * WORKERS > LEAK_FROM * BATCH:
            kept.append(np.ones(int(LEAK_MIB * MIB / BATCH), np.float32))
        return {"features": torch.ones(int(LEAK_MIB * MIB / BATCH)), "labels": torch.zeros(1)}


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.Linear(1024, 1))
        self.steps, self.frozen = 0, []
        for _ in range(20):
            self.frozen.append(torch.ones(LOADED_MIB * MIB // 20))
            time.sleep(LOADING_SECONDS / 20)

    def forward(self, features: Any, labels: Any) -> dict[str, Any]:
        self.steps += self.training
        if self.training and self.steps > LEAK_FROM and LEAK in ("own", "shared"):
            kept.append(features if LEAK == "shared" else features.clone())
        activations = torch.ones(random.randint(1, 12) * MIB)
        time.sleep(STEP_SECONDS if self.training else STEP_SECONDS / 2)
        loss = (self.layers(features[:, :512]) - labels).square().mean() * 1e-6
        size = 1 if self.training else EVALUATION_MIB * MIB // BATCH + 1
        return {"loss": loss * activations[0], "logits": torch.ones(BATCH, size)}


training, validation = Samples(math.ceil(STEPS / EPOCHS), True), Samples(8, False)


def loader(samples: Samples) -> Any:
    return DataLoader(samples, BATCH, num_workers=WORKERS, persistent_workers=PERSISTENT)


def plain() -> None:
    model = Network()
    optimizer, batches = torch.optim.Adam(model.parameters()), loader(training)
    for _ in range(EPOCHS):
        model.train()
        for batch in batches:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            torch.cat([model(**batch)["logits"] for batch in DataLoader(validation, BATCH)])
        torch.save([model.state_dict(), optimizer.state_dict()], "model.pt")


def trainer() -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        dataloader_num_workers=WORKERS,
        dataloader_persistent_workers=PERSISTENT,
        eval_strategy="epoch",
        save_steps=40,
        save_total_limit=1,
    )
    scored = {"compute_metrics": lambda outputs: {"rows": len(outputs.predictions)}}
    Trainer(Network(), arguments, None, training, validation, **scored).train()


def with_lightning() -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = Network()
            self.outputs: list[Any] = []

        def training_step(self, batch: Any) -> Any:
            return self.network(**batch)["loss"]

        def validation_step(self, batch: Any) -> None:
            self.outputs.append(self.network(**batch)["logits"])

        def on_validation_epoch_end(self) -> None:
            self.outputs.clear()

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    fitter = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS)
    fitter.fit(Module(), loader(training), loader(validation))


{"plain": plain, "trainer": trainer, "lightning": with_lightning}[FRAMEWORK]()
